"""For the tests of what earlier releases stored."""


def without_newer_keys(now, stored):
    if isinstance(now, dict) and isinstance(stored, dict):
        return {key: without_newer_keys(now[key], stored[key]) for key in now.keys() & stored}
    if isinstance(now, list) and isinstance(stored, list) and len(now) == len(stored):
        return list(map(without_newer_keys, now, stored))
    return now
