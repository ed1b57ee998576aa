# @package _global_
# Print where the time of a step goes, and leave a trace in the run folder.
trainer:
  profile: true
  max_steps: 15
  eval_every: 0
