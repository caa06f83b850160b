"""Carries output and events into the node's log."""
