# The first limit reached ends the run. With none set, the data chooses the length.
max_steps: null
max_epochs: null
max_minutes: null
patience: null # stop after this many validations without a gain

log_every: 10 # steps
eval_every: null # steps; by the data; 0 validates only at the end
checkpoint_every: null # steps between saves of the last checkpoint; null follows eval_every
checkpoint_minutes: 5 # it is also saved when it gets this old; null for never
keep_checkpoints: 0 # keep this many of the newest saves by step, as step_N.safetensors

device: auto # cuda, mps or cpu; auto takes the first that is there
precision: auto # bf16, fp16 or fp32; auto takes bf16 where the hardware has it, and fp16 on a T4
compile: false # torch.compile each block; auto does if a CUDA run is long enough to repay it
cuda_graphs: false # capture steps; auto does for built-in tasks and models. Not yet run on a GPU
profile: false # record steps 6 to 15 of this launch; see debug=profile
