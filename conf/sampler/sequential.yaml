# The rows in their own order.
_target_: samestep.data.samplers.Sequential
