# @package _global_
# A few logged steps, to see that a configuration runs.
trainer:
  max_steps: 5
  log_every: 1
