"""One module for each `data=` option."""
