# @package _global_
# Next-item recommendation. Give data.path.
defaults:
  - override /data: custom

data:
  path: ""
  dataset: { _target_: next_item.Histories, max_items: 50 }
  objective: { _target_: next_item.NextItem }
model: { layers: 2, width: 64, heads: 2, dropout: 0.3 }
loader: { batch_size: 64 }
optim: { lr: 0.005, weight_decay: 0.2 }
trainer: { max_epochs: 6 }
