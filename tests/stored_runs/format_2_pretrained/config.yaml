seed: 0
run_dir: format_2_pretrained
init_from: null
cache_dir: null
data:
  _target_: samestep.data.sources.classify.TableSource
  objective:
    _target_: samestep.tasks.classify.Classify
  path: rows.tsv
  train: null
  valid: null
  test: null
  text: null
  text_pair: null
  label: null
  header: null
  encoding: utf-8
  regression: false
  labels:
  - drei
  - eins
  - vier
  - zwei
  valid_fraction: null
  test_fraction: null
  max_length: 32
  padding: longest
tokenizer:
  kind: pretrained
  name: bert
sampler:
  _target_: samestep.data.samplers.Bucketed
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
  _target_: samestep.models.pretrained.Pretrained
  name: bert
  dropout: 0
  config: '{"add_cross_attention": false, "architectures": ["BertForMaskedLM"], "attention_probs_dropout_prob":
    0.1, "bos_token_id": null, "classifier_dropout": null, "dtype": "float32", "eos_token_id":
    null, "hidden_act": "gelu", "hidden_dropout_prob": 0.1, "hidden_size": 8, "initializer_range":
    0.3, "intermediate_size": 8, "is_decoder": false, "layer_norm_eps": 1e-12, "max_position_embeddings":
    40, "model_type": "bert", "num_attention_heads": 2, "num_hidden_layers": 1, "pad_token_id":
    0, "tie_word_embeddings": true, "transformers_version": "5.27.1", "type_vocab_size":
    2, "use_cache": true, "vocab_size": 320}'
optim:
  kind: adamw
  lr: 0.0084
  embedding_lr_ratio: 1.0
  head_lr_ratio: 1.0
  weight_decay: 0.01
  vocabulary_decay_ratio: 0.3
  momentum: 0.9
  betas:
  - 0.9
  - 0.999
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
