# Rows of like length, as many as fit loader.max_tokens once padded, in random order.
_target_: samestep.data.samplers.TokenBudget
