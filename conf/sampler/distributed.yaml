# The order of torch's DistributedSampler, to reproduce a run that used it.
_target_: samestep.data.samplers.Distributed
