"""What `samestep export` writes."""
