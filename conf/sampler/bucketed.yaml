# Batches of loader.batch_size rows of like length, in random order.
_target_: samestep.data.samplers.Bucketed
