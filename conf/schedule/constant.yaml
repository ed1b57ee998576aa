# Warm up, then hold the peak rate.
defaults: [linear, _self_]
decay: 0.0
