"""`--notify` and `--on-event`: tells the user what has happened to the job."""
