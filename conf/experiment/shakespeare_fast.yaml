# @package _global_
# Tiny Shakespeare to the loss of nanoGPT's CPU recipe (1.88), in seconds. Give data.path.
defaults:
  - override /tokenizer: char

data: { path: "", seq_len: 64, valid_fraction: 0.1, test_fraction: 0 }
model: { layers: 1, width: 64, heads: 2, rope_base: 100, dropout: 0 }
loader: { batch_size: 32 }
optim: { lr: 0.05, head_lr_ratio: 0.4, weight_decay: 0, momentum: 0.85, betas: [0.7, 0.95] }
schedule: { decay: 0.55 }
trainer: { max_steps: 300, eval_every: 0 }
