# Language modelling on shards that are tokenised as they are read. It needs a limit of steps or time.
_target_: samestep.data.sources.lm_stream.StreamSource
objective:
  _target_: samestep.tasks.lm.LanguageModel

path: null # a file, folder, glob or URL; null for the built-in sample
train: null # the files of each split, relative to path if that is a folder
valid: null
test: null
valid_fraction: null # if valid has no files, this share of a sample of the shards; null is 0.05
test_fraction: null # likewise; 0 for none
seq_len: 128 # tokens in a window
shuffle_buffer: 2000000 # tokens whose windows are shuffled together; 0 keeps the reading order
text: null # the column of JSON Lines or Parquet, by name or position; null is "text"
encoding: utf-8 # any Python codec
