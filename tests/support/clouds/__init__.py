"""Strict stand-ins for OCI and SageMaker, on loopback. They start real node processes."""
