"""Watches imports and what they change, for both the template and the workers."""
