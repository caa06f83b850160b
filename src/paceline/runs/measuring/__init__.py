"""Runs as measurements: `compare` and `check`."""
