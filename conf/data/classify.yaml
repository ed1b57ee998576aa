# Classes or scores for the texts of a table.
_target_: samestep.data.sources.classify.TableSource
objective:
  _target_: samestep.tasks.classify.Classify

path: null # a CSV, TSV, JSON Lines or Parquet file, a folder or a glob; null for the built-in sample
train: null # the files of each split, relative to path if that is a folder
valid: null
test: null # may have no labels
text: null # a column, by name or position; null is "text"
text_pair: null # a second text, if there is one
label: null # null is "label"
header: null # whether a CSV or TSV file has one; null is true for names, false for positions
encoding: utf-8 # any Python codec
regression: null # whether the labels are scores; by the data
labels: null # the classes, in order; by the data
valid_fraction: null # held out if valid has no files; null is 0.05, up to 5,000 rows
test_fraction: null # likewise; 0 for none
max_length: 512 # tokens in a row; of two texts, the longer is cut first
padding: longest # of a batch, or max_length
