# Translation, and any other task that writes one text from another.
_target_: samestep.data.sources.seq2seq.PairSource
objective:
  _target_: samestep.tasks.seq2seq.Seq2Seq
  label_smoothing: 0.1 # in training; the held-out loss has none
  tie_embeddings: true # one matrix for the decoder's input and output, and a joint source
  beam_size: 5 # 1 is greedy
  length_penalty: 1.0 # an output's log-probability is divided by its length to this power
  bleu_tokenizer: null # 13a, zh, char, intl or none; null follows the target's script

path: null # a table, a folder, or what two aligned files begin with; null for the built-in sample
train: null # the table or prefix of each split, relative to path if that is a folder
valid: null
test: null # may have sources only
source: null # a file suffix such as de, or a column by name or position; null is "source"
target: null # likewise; null is "target"
prefix: null # put before each source, as T5 expects
header: null # whether a CSV or TSV file has one; null is true for names, false for positions
encoding: utf-8 # any Python codec
valid_fraction: null # held out if valid has no files; null is 0.05, up to 2,000 pairs
test_fraction: null # likewise; 0 for none
max_length: 256 # tokens a side; a longer pair is left out of training, and cut elsewhere
vocabulary: joint # or separate: a tokenizer for each side
source_tokenizer: null # as tokenizer.name, for the source alone
ids: null # true reads text such as "5 17 3" as token ids; lists of integers always are
vocab_size: null # for token ids that have no tokenizer
