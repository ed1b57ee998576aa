# Language modelling on running text.
_target_: samestep.data.sources.lm_window.WindowSource
objective:
  _target_: samestep.tasks.lm.LanguageModel

path: null # a file, folder or glob; null for the built-in sample
train: null # the files of each split, relative to path if that is a folder
valid: null
test: null
valid_fraction: null # held out if valid has no files; null is 0.05, up to a million characters
test_fraction: null # likewise; 0 for none
seq_len: 128 # tokens in a window
windows: random # at random offsets, or "cover": every token once an epoch
text: null # the column of JSON Lines or Parquet, by name or position; null is "text"
encoding: utf-8 # any Python codec
vocab_size: null # for token ids that have no tokenizer
bin_dtype: uint16 # of the ids in a .bin file
