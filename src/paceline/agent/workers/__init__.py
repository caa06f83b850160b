"""One node's workers: starting, watching and stopping them."""
