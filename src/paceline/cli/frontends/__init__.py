"""`paceline torchrun`, `accelerate` and `deepspeed`: other launchers' command lines."""
