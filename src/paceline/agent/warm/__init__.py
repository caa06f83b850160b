"""Warm start: workers are forked from a template that has imported their libraries.

In the agent: `warmer` (the life cycle), `scan`, `plan`, `learning` and `profile` (what to preload).
In the template: `template`, `observer`, `spies` and `vitals` (what each import did).
In a worker: `preloaded` (is this import still the one that a cold worker would make?).
"""
