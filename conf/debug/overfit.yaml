# @package _global_
# Train on one batch. A sound model, loss and optimiser take its loss close to zero.
loader:
  overfit: true
trainer:
  max_steps: 200
  eval_every: 0
