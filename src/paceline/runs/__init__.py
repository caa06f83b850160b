"""What happened: the run store, and what is told from a run's events. Private."""
