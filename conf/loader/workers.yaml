# Gather batches in other processes.
defaults: [default, _self_]
num_workers: 2
