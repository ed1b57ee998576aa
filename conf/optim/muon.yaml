# Muon for the hidden matrices, AdamW for the embedding and the head.
# Labelled texts and pretrained models bring their own rates, unless you type others.
kind: muon
lr: 0.015 # the peak rate of the hidden matrices
embedding_lr_ratio: 12 # the embedding's rate, as a multiple of lr
head_lr_ratio: 0.3 # the head's
weight_decay: null # each step shrinks the hidden matrices by this times the rate; by the data
vocabulary_decay_ratio: 0.3 # the embedding and the head shrink by this share of that
momentum: 0.9 # Muon's
betas: [0.8, 0.99] # AdamW's
clip: 1.0 # the largest gradient norm; null for no clipping
