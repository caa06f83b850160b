"""What the user is told of all that stands in the way of a warm start."""

from __future__ import annotations

from ..formats.events import ImportDelay
from .cache import ImportCache

FRAMEWORKS = ("torch", "jax", "tensorflow")
"""A start without the one that the script uses saves little time."""

_WORTH_TELLING = 0.5  # seconds
_MOST_OFFENDERS = 20


def plain_name(module: str) -> str:
    return module.replace(":", ".")


def offenders(cache: ImportCache) -> dict[str, str]:
    """Those that cost the most modules first, each with its reason."""
    return {plain_name(name): cache.unsafe_modules[name].reason for name in _ranked(cache)}


def delay(cache: ImportCache) -> ImportDelay | None:
    causes = {name: name for name in (*_ranked(cache), *cache.passed_over)}
    causes.update({name: cache.left_out[name] for name in FRAMEWORKS if name in cache.left_out})
    module = next((name for name in FRAMEWORKS if name in causes), None)
    if module is None and cache.seconds >= _WORTH_TELLING:
        module = next(iter(causes), None)
    if module is None or not cache.seconds:
        return None
    offender = causes[module]
    unsafe = cache.unsafe_modules.get(offender) or cache.passed_over.get(offender)
    if unsafe is None:
        return None
    return ImportDelay(plain_name(module), plain_name(offender), *unsafe, round(cache.seconds, 2))


def describe(delay: ImportDelay) -> str:
    subject = "it" if delay.offender == delay.module else delay.offender
    return f"{delay.module} is left out, since {subject} {delay.reason}. {cost_and_remedy(delay)}"


def cost_and_remedy(delay: ImportDelay) -> str:
    cost = f"That costs {delay.seconds:.1f} s at each restart."
    return f"{cost} To fix it, import {delay.module} {delay.move_to}." if delay.move_to else cost


def nothing_to_preload(cache: ImportCache, own_module: str | None) -> str:
    found = delay(cache)
    if found:
        return f"{found.offender} {found.reason}"
    if reasons := offenders(cache):
        return " ".join(next(iter(reasons.items())))
    if own_module:
        return f"what your module {own_module} imports is not known yet"
    return cache.stop or "no installed package is known to be imported"


def _ranked(cache: ImportCache) -> list[str]:
    roots = list(cache.left_out.values())
    return sorted(cache.unsafe_modules, key=roots.count, reverse=True)[:_MOST_OFFENDERS]
