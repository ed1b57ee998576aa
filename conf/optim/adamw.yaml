# AdamW for all parameters. The keys mean what they do in muon.yaml.
kind: adamw
lr: 0.003
embedding_lr_ratio: 30
head_lr_ratio: 1
weight_decay: null
vocabulary_decay_ratio: 0.3
betas: [0.9, 0.99]
clip: 1.0
