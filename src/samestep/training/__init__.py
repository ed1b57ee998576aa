"""The trainer, its step, evaluation and logging."""
