"""DeepSpeed's hosts and their slots: the hostfile, and the filters on it."""

from __future__ import annotations

import re
from pathlib import Path

from paceline.cli.frontends.call import MOST_PROCS
from paceline.job import settings
from paceline.job.errors import UsageError, quote, suggest

Hosts = dict[str, list[int]]
"""Each host's slots, which are its devices' indices. The order is that of the node ranks."""


def read(path: Path) -> Hosts:
    hosts: Hosts = {}
    for number, line in enumerate(settings.read_text(path).split("\n"), 1):
        entry, where = line.strip(), f"{path}:{number}"
        if not entry or entry.startswith("#"):
            continue
        found = re.match(r"(\S+)\s+slots=([0-9]{1,4})\b", entry)
        if not found or int(found[2]) > MOST_PROCS:
            problem = f"got {quote(entry)}. Write HOST slots=N, with N up to {MOST_PROCS}."
            raise UsageError(problem, where)
        if found[1] in hosts:
            raise UsageError(f"{quote(found[1])} is listed twice. Remove one of them.", where)
        hosts[found[1]] = list(range(int(found[2])))
    if not any(hosts.values()):
        raise UsageError("this lists no slots. Write a line HOST slots=N for each.", f"{path}:1")
    return {host: slots for host, slots in hosts.items() if slots}


def include(hosts: Hosts, text: str) -> Hosts:
    named = _named(hosts, text)
    return {host: sorted(named[host]) for host in hosts if host in named}


def exclude(hosts: Hosts, text: str) -> Hosts:
    named = _named(hosts, text)
    left = {host: sorted(set(slots) - named.get(host, set())) for host, slots in hosts.items()}
    if not any(left.values()):
        raise ValueError("this leaves no slot. Exclude fewer.")
    return {host: slots for host, slots in left.items() if slots}


def _named(hosts: Hosts, text: str) -> dict[str, set[int]]:
    """Reads `HOST[:SLOT,...][@HOST...]`. Raises ValueError with the remedy."""
    named: dict[str, set[int]] = {}
    for part in text.split("@"):
        found = re.fullmatch(r"([^:]+)(?::([0-9]{1,9}(?:, ?[0-9]{1,9})*))?", part)
        if not found:
            raise ValueError(f"got {quote(part)}. Write HOST or HOST:0,1, with @ between hosts.")
        host = found[1]
        if host not in hosts:
            raise ValueError(f"there is no host {quote(host)}. {suggest(host, hosts, 'hosts')}")
        slots = set(map(int, found[2].split(",")) if found[2] else hosts[host])
        if absent := slots - set(hosts[host]):
            last = hosts[host][-1]
            raise ValueError(f"{host} has no slot {min(absent)}. Choose from 0 to {last}.")
        named.setdefault(host, set()).update(slots)
    return named
