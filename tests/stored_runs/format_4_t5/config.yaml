seed: 0
run_dir: format_4_t5
init_from: null
cache_dir: null
code_dir: null
data:
  _target_: samestep.data.sources.seq2seq.PairSource
  objective:
    _target_: samestep.tasks.seq2seq.Seq2Seq
    label_smoothing: 0.1
    tie_embeddings: true
    beam_size: 2
    length_penalty: 1.0
    bleu_tokenizer: null
  path: rows.tsv
  train: null
  valid: null
  test: null
  source: null
  target: null
  prefix: null
  header: null
  encoding: utf-8
  valid_fraction: null
  test_fraction: null
  max_length: 32
  vocabulary: joint
  source_tokenizer: null
  ids: null
  vocab_size: null
tokenizer:
  kind: pretrained
  name: t5
sampler:
  _target_: samestep.data.samplers.TokenBudget
loader:
  batch_size: null
  max_tokens: 160
  micro_batches: null
  eval_batch_size: null
  drop_last: false
  overfit: null
  num_workers: 0
  pin_memory: false
  persistent_workers: true
  prefetch_factor: 2
model:
  _target_: samestep.models.pretrained.Pretrained
  name: t5
  dropout: 0
  config: '{"architectures": ["T5ForConditionalGeneration"], "classifier_dropout":
    0.0, "d_ff": 16, "d_kv": 4, "d_model": 8, "decoder_start_token_id": 0, "dense_act_fn":
    "gelu_new", "dropout_rate": 0.1, "dtype": "float32", "eos_token_id": 1, "feed_forward_proj":
    "gated-gelu", "initializer_factor": 1.0, "is_decoder": false, "is_encoder_decoder":
    true, "is_gated_act": true, "layer_norm_epsilon": 1e-06, "model_type": "t5", "num_decoder_layers":
    1, "num_heads": 2, "num_layers": 1, "pad_token_id": 0, "relative_attention_max_distance":
    128, "relative_attention_num_buckets": 32, "tie_word_embeddings": false, "transformers_version":
    "5.27.1", "use_cache": true, "vocab_size": 320}'
optim:
  kind: adamw
  lr: 0.003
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
  cuda_graphs: false
  profile: false
