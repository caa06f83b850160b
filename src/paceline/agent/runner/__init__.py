"""What runs inside a Python worker, around the script. It imports as little as it can."""
