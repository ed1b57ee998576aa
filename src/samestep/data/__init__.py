"""Files to batches: sources, tokenizers, the token store, samplers and the loader."""
