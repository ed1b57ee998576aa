# Each row once an epoch, and no text twice in a batch. For data=pairs.
_target_: samestep.data.samplers.NoDuplicates
