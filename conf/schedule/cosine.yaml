# Warm up, then follow half a cosine down to a tenth.
defaults: [linear, _self_]
shape: cosine
decay: 1.0
final: 0.1
