"""What the tests share: a sandbox, clusters, and stand-ins for the clouds."""
