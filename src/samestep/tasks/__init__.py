"""The training objectives and their metrics."""
