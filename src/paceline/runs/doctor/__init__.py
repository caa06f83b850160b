"""`paceline doctor`: what stands in the way of a job, each with its remedy."""
