"""What `import samestep` gives a script or a notebook."""
