batch_size: null # rows a step, over all processes; by the data
max_tokens: null # for sampler=token_budget: a step's padded tokens, on all sides; by the data
micro_batches: null # parts of a batch, to save memory; results stay the same; null is one per process
eval_batch_size: null # null is four times batch_size or max_tokens
drop_last: false # leave out an epoch's short last batch; never in evaluation
overfit: null # true trains on the first batch at every step; see debug=overfit
num_workers: 0 # processes that gather batches; tokenised data needs none
pin_memory: false # for copies that overlap with work; only on CUDA
persistent_workers: true # keep workers between epochs
prefetch_factor: 2 # steps that each worker holds ready
