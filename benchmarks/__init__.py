"""Ratios against baselines measured in the same run. See docs/benchmarks.md."""
