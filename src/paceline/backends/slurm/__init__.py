"""Slurm: a batch job whose snapshot, orders and logs lie in the run's shared folder."""
