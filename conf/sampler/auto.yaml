# The sampler that suits the data, or token_budget if loader.max_tokens is set.
_target_: null
