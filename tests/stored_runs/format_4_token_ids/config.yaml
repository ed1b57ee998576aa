seed: 0
run_dir: format_4_token_ids
init_from: null
cache_dir: null
code_dir: null
data:
  _target_: samestep.data.sources.lm_window.WindowSource
  objective:
    _target_: samestep.tasks.lm.LanguageModel
  path: ids.npy
  train: null
  valid: null
  test: null
  valid_fraction: null
  test_fraction: null
  seq_len: 16
  windows: random
  text: null
  encoding: utf-8
  vocab_size: 32
  bin_dtype: uint16
tokenizer:
  kind: bpe
  vocab_size: null
sampler:
  _target_: samestep.data.samplers.Random
loader:
  batch_size: 8
  max_tokens: null
  micro_batches: null
  eval_batch_size: null
  drop_last: false
  overfit: null
  num_workers: 0
  pin_memory: false
  persistent_workers: true
  prefetch_factor: 2
model:
  _target_: samestep.models.architecture.Transformer
  layers: 1
  decoder_layers: null
  width: 16
  heads: 2
  feed_forward: null
  rope_base: 1000
  dropout: 0
optim:
  kind: muon
  lr: 0.015
  embedding_lr_ratio: 12
  head_lr_ratio: 0.3
  weight_decay: 0.25
  vocabulary_decay_ratio: 0.3
  momentum: 0.9
  betas:
  - 0.8
  - 0.99
  clip: 1.0
schedule:
  shape: linear
  warmup: 0.02
  decay: 0.8
  final: 0.0
trainer:
  max_steps: 40
  max_epochs: null
  max_minutes: null
  patience: null
  log_every: 5
  eval_every: 20
  checkpoint_every: null
  checkpoint_minutes: 5
  keep_checkpoints: 0
  device: auto
  precision: fp32
  compile: false
  cuda_graphs: false
  profile: false
