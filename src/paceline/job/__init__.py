"""What to run: the validated spec, job files and targets. Private."""
