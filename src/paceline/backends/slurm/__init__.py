"""Slurm: a batch job whose snapshot, config and logs lie in the run's shared folder."""
