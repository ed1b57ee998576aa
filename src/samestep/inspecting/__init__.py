"""What `samestep inspect` finds out."""
