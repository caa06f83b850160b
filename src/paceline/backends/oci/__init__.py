"""OCI Data Science jobs: one multi-node run, or in the classic way a run for each node."""
