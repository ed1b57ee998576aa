"""The optimizer, gradient scaling and learning rate schedules."""
