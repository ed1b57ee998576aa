# @package _global_
# Tiny Shakespeare past the loss of nanoGPT's GPU recipe (1.4697), on two cores. Give data.path.
defaults:
  - override /tokenizer: char

data: { path: "", seq_len: 256, windows: cover, valid_fraction: 0.1, test_fraction: 0 }
model: { layers: 4, width: 128, heads: 2, feed_forward: 384, dropout: 0 }
loader: { batch_size: 8, drop_last: true }
optim: { weight_decay: 0.2 }
schedule: { decay: 0.9 }
trainer: { max_steps: 2220, eval_every: 0 }
