# A key that is null and marked "by the data" is chosen once the data has been read.
# The run's config.yaml records the choice. What you type always wins.
defaults:
  - _self_
  - data: lm_window
  - tokenizer: bpe
  - sampler: auto
  - loader: default
  - model: auto
  - optim: auto
  - schedule: linear
  - trainer: default
  - hydra: default
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

seed: 0 # decides the weights, the order of the data and dropout
run_dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f} # with -m, the sweep's folder. A run in it is continued
resume: null # a run folder to continue, with its own configuration
init_from: null # a run folder or checkpoint file, whose model, weights and tokenizer to start from
trust_code: false # true lets resume and init_from run code that the folder names
cache_dir: null # for tokenised data; null is $SAMESTEP_CACHE, or else ~/.cache/samestep
code_dir: null # has the modules of your own _target_s; null is --config-dir or the present folder
