"""Logs in to all hosts at once, and finds the addresses by which they reach each other."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass

from paceline.backends.ssh.on_host import machine, reaching
from paceline.backends.ssh.on_host.machine import Facts
from paceline.backends.ssh.problems import HostError, explain
from paceline.backends.ssh.session import Session
from paceline.backends.ssh.site import SshSettings

_FOR_THE_SLOWER = 3.0
"""Once it is clear whether the job can start, the hosts that are silent get this long."""


class BlockedError(HostError):
    """The host answers us, but cannot reach another."""


@dataclass
class Visit:
    """To one host."""

    node: int
    session: Session
    facts: Facts | None = None
    error: HostError | None = None
    port: int = 0
    address: str = ""
    """By which the other hosts reach it."""

    @property
    def is_good(self) -> bool:
        return self.error is None

    def log_in(self, folders: Sequence[str]) -> None:
        self.session.open()
        self.facts = self.session.call(machine.examine, folders)

    def attempt(self, action: Callable[[Visit], object]) -> None:
        try:
            action(self)
        except HostError as error:
            self.error = self.error or error


def visits_to(site: SshSettings) -> list[Visit]:
    return [Visit(node, Session(site, host.name)) for node, host in enumerate(site.hosts)]


def on_each(visits: Iterable[Visit], action: Callable[[Visit], object]) -> None:
    """Of those that are good so far, all at once."""
    good = [visit for visit in visits if visit.is_good]
    with ThreadPoolExecutor(len(good) or 1) as pool:
        try:
            list(pool.map(lambda visit: visit.attempt(action), good))
        except BaseException:
            for visit in good:
                visit.session.abort()
            raise


def close(visits: Sequence[Visit]) -> None:
    with ThreadPoolExecutor(len(visits) or 1) as pool:
        list(pool.map(lambda visit: visit.session.close(), visits))


def log_in(site: SshSettings, visits: Sequence[Visit], folders: Sequence[str], least: int) -> None:
    """`least`: how many hosts the job needs."""
    with ThreadPoolExecutor(len(visits)) as pool:
        calls = {pool.submit(x.attempt, lambda visit: visit.log_in(folders)): x for x in visits}
        pending, deadline = set(calls), None
        try:
            while pending and (deadline is None or time.monotonic() < deadline):
                patience = None if deadline is None else deadline - time.monotonic()
                done, pending = wait(pending, patience, FIRST_COMPLETED)
                good = sum(calls[call].is_good for call in calls.keys() - pending)
                if good >= least or good + len(pending) < least:
                    deadline = time.monotonic() + _FOR_THE_SLOWER
                for call in done:
                    call.result()
        finally:
            for late in map(calls.__getitem__, pending):
                late.error = explain(site, late.session.name, "")
                late.session.abort()


def find_addresses(visits: Sequence[Visit], port: int) -> None:
    """The first good host coordinates. One that cannot talk to it, both ways, gets an error."""
    word = os.urandom(8).hex()

    def listen(visit: Visit) -> None:
        visit.port = visit.session.call(reaching.listen, port, f"{word}-{visit.node:03}")

    def dial(caller: Visit, called: Visit, addresses: Sequence[str]) -> list[reaching.CallResult]:
        return reach(caller.session, called, addresses, f"{word}-{called.node:03}")

    on_each(visits, listen)
    good = [visit for visit in visits if visit.is_good]
    if not good:
        return
    first, *others = good
    assert first.facts
    candidates = first.facts.addresses
    reached: dict[int, list[reaching.CallResult]] = {}
    on_each(others, lambda visit: reached.update({visit.node: dial(visit, first, candidates)}))
    votes = Counter(trial.address for trials in reached.values() for trial in trials)
    first.address = max(candidates, key=votes.__getitem__)

    def settle(visit: Visit) -> None:
        known = [trial for trial in reached[visit.node] if trial.address == first.address]
        visit.address = (known or dial(visit, first, [first.address]))[0].own_address

    on_each(others, settle)
    if others := [visit for visit in others if visit.is_good]:
        targets = [(x.address, x.port, f"{word}-{x.node:03}") for x in others]
        for other, trial in zip(
            others, first.session.call(reaching.dial_each, targets), strict=True
        ):
            if not trial.own_address:
                other.error = _blocked(first.session, other, [trial])


def reach(
    caller: Session, called: Visit, addresses: Sequence[str], word: str = ""
) -> list[reaching.CallResult]:
    """Return the trials that have succeeded, or raise HostError."""
    trials = caller.call(reaching.dial, addresses, called.port, word)
    if good := [trial for trial in trials if trial.own_address]:
        return good
    raise _blocked(caller, called, trials)


def _blocked(caller: Session, called: Visit, trials: Sequence[reaching.CallResult]) -> BlockedError:
    tried = "; ".join(f"{trial.address}: {trial.problem}" for trial in trials[:4])
    problem = f"{caller.name} cannot reach port {called.port} of {called.session.name} ({tried})."
    remedy = "Open all TCP ports between the hosts, since a framework picks its own at random."
    return BlockedError(problem, remedy, needs_the_user=False)


def failure(visits: Sequence[Visit]) -> HostError:
    """All their errors as one."""
    errors = [visit.error for visit in visits if visit.error]
    text = " ".join(str(error) for error in errors[:3])
    more = f"The same holds for {len(errors) - 3} more: see paceline doctor." if errors[3:] else ""
    return HostError(text, more)
