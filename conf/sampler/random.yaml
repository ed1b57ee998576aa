# An independent shuffle for each seed and epoch.
_target_: samestep.data.samplers.Random
