"""Warm start: workers are forked from a template that has imported their libraries.

In the agent: `warmer` (the life cycle); `scan`, `plan`, `learning` and `profile` (what to preload);
`account` (what the user is told).
In the template: `template`; `prediction` and `evaluation` (the plan of a first launch); `observer`,
with `spies`, `vitals`, `identity`, `cuda`, `deferred` and `own_packages` (what each import did).
In a worker: `preloaded` (is this import still the one that a cold worker would make?).
"""
