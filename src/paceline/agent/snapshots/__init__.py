"""Snapshots of the training state. This runs inside a worker, once its script has loaded torch."""
