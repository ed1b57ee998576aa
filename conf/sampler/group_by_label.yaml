# Batches of at least two labels, with at least two rows of each.
_target_: samestep.data.samplers.GroupByLabel
