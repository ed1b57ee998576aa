seed: 0
run_dir: format_4_gpt2_muon
init_from: null
cache_dir: null
code_dir: null
data:
  _target_: samestep.data.sources.lm_window.WindowSource
  objective:
    _target_: samestep.tasks.lm.LanguageModel
  path: text.txt
  train: null
  valid: null
  test: null
  valid_fraction: null
  test_fraction: null
  seq_len: 16
  windows: random
  text: null
  encoding: utf-8
  vocab_size: null
  bin_dtype: uint16
tokenizer:
  kind: pretrained
  name: gpt2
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
  _target_: samestep.models.pretrained.Pretrained
  name: gpt2
  dropout: 0
  config: '{"activation_function": "gelu_new", "add_cross_attention": false, "architectures":
    ["GPT2LMHeadModel"], "attn_pdrop": 0.1, "bos_token_id": 50256, "dtype": "float32",
    "embd_pdrop": 0.1, "eos_token_id": 0, "initializer_range": 0.3, "intermediate_size":
    32, "layer_norm_epsilon": 1e-05, "model_type": "gpt2", "n_embd": 8, "n_head":
    2, "n_inner": 16, "n_layer": 2, "n_positions": 40, "pad_token_id": null, "reorder_and_upcast_attn":
    false, "resid_pdrop": 0.1, "scale_attn_by_inverse_layer_idx": false, "scale_attn_weights":
    true, "summary_activation": null, "summary_first_dropout": 0.1, "summary_proj_to_labels":
    true, "summary_type": "cls_index", "summary_use_proj": true, "tie_word_embeddings":
    true, "transformers_version": "5.27.1", "use_cache": true, "vocab_size": 320}'
optim:
  kind: muon
  lr: 0.0047
  embedding_lr_ratio: 1.7677669529663684
  head_lr_ratio: 1.7677669529663684
  weight_decay: 0.017677669529663684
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
