"""The data that each `data=` option trains on when no files are named."""
