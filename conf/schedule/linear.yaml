# Warm up, hold the peak rate, then fall in a straight line.
shape: linear
warmup: 0.02 # the share of the run that warms up
decay: 0.8 # the share that decays, at the end
final: 0.0 # the last rate, as a share of the peak
