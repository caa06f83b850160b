"""PyTorch. The runner loads some of these modules before the script has imported it."""
