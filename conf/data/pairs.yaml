# Embeddings, from pairs, triplets, scored pairs or labelled texts.
_target_: samestep.data.sources.pairs.TupleSource
objective:
  _target_: samestep.tasks.embed.Embed
  scale: 20 # multiplies the cosines before a softmax

path: null # a CSV, TSV, JSON Lines or Parquet file, a folder or a glob; null for the built-in sample
train: null # the files of each split, relative to path if that is a folder
valid: null
test: null
text: null # a column, by name or position; null is "text"
text_pair: null # the text that goes with it; null is "text_pair", or none if only label is named
negative: null # a text that does not, if there is one
label: null # the score of a pair, or the label of a single text
where: null # keeps only some rows, as in judgment=entailment or score>=4
loss: null # in_batch, cosent, cosine or labels; null follows the columns
score_span: null # for cosine, the scores that stand for 0 and 1, as in [0,5]; by the data
header: null # whether a CSV or TSV file has one; null is true for names, false for positions
encoding: utf-8 # any Python codec
valid_fraction: null # held out if valid has no files; null is 0.05, up to 5,000 rows
test_fraction: null # likewise; 0 for none
max_length: 256 # tokens in a text
