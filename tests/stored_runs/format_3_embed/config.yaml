seed: 0
run_dir: format_3_embed
init_from: null
cache_dir: null
data:
  _target_: samestep.data.sources.mix.MixSource
  objective:
    _target_: samestep.tasks.embed.Embed
    scale: 20
  sources:
    triplets:
      _target_: samestep.data.sources.pairs.TupleSource
      path: triplets.tsv
      train: null
      valid: null
      test: null
      text: null
      text_pair: null
      negative: negative
      label: null
      where: null
      loss: null
      score_span: null
      header: null
      encoding: utf-8
      valid_fraction: null
      test_fraction: null
      max_length: 256
      sampler: no_duplicates
    labels:
      _target_: samestep.data.sources.pairs.TupleSource
      path: labels.tsv
      train: null
      valid: null
      test: null
      text: null
      text_pair: null
      negative: null
      label: label
      where: null
      loss: null
      score_span: null
      header: null
      encoding: utf-8
      valid_fraction: 0.2
      test_fraction: null
      max_length: 256
      sampler: group_by_label
  path: data
  strategy: null
  temperature: null
tokenizer:
  kind: char
  vocab_size: null
sampler:
  _target_: samestep.data.samplers.NoDuplicates
loader:
  batch_size: 8
  max_tokens: null
  micro_batches: null
  eval_batch_size: null
  drop_last: false
  num_workers: 0
  pin_memory: false
  persistent_workers: true
  prefetch_factor: 2
model:
  _target_: samestep.models.architecture.Transformer
  layers: 1
  decoder_layers: null
  width: 8
  heads: null
  feed_forward: null
  rope_base: 1000
  dropout: 0
optim:
  kind: muon
  lr: 0.001
  embedding_lr_ratio: 30
  head_lr_ratio: 0.3
  weight_decay: 0.1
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
