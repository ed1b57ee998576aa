# Keep batches ready in pinned memory.
defaults: [workers, _self_]
pin_memory: true
