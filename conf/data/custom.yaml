# Your own Dataset or IterableDataset, or a Hugging Face Dataset or DatasetDict.
_target_: samestep.data.sources.custom.CustomSource
objective:
  _target_: samestep.tasks.next_token.NextToken # or your own Task

dataset:
  _target_: null # a class or function. It gets the keys beside it, and split and tokenizer if it names them
path: null # it gets this too, as path or else as its first argument
collate_fn: null # a function or class, as module.name; null is each data set's own, or else padding
splits: { train: train, valid: valid, test: test } # what it calls each; null for none
valid_fraction: null # held out of data that comes whole; null is 0.05, up to 5,000 rows
test_fraction: null # likewise; 0 for none
tokenizer_text: null # a file, folder or glob of training text to fit the tokenizer on
encoding: utf-8 # of that text
vocab_size: null # for token ids that have no tokenizer
