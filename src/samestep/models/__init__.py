"""The models, their packed batches, and text generation."""
