# @package _global_
# Multi30k, German to English, in about two minutes on two cores. Give data.path.
defaults:
  - override /data: seq2seq

data:
  path: ""
  source: de
  target: en
  train: train
  valid: val
  test: test_2016_flickr
  vocabulary: separate # the softmax then spans English alone
model: { layers: 3, decoder_layers: 2, width: 128, heads: 4, feed_forward: 384, dropout: 0 }
loader: { max_tokens: 3072 }
optim: { lr: 0.025, weight_decay: 0.2 }
trainer: { max_epochs: 3, eval_every: 0 }
