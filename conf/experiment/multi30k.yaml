# @package _global_
# Multi30k, German to English, for the best BLEU in under half an hour on two cores. Give data.path.
defaults: [multi30k_fast, _self_]

model: { layers: 4, decoder_layers: 3, width: 192, feed_forward: 512, dropout: 0.2 }
loader: { max_tokens: 6144 }
optim: { lr: 0.02, vocabulary_decay_ratio: 1 }
trainer: { max_epochs: 17 }
