"""The agent's side of the warm start: what to preload, and keeping a template that has."""
