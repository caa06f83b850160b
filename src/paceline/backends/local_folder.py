"""Refuses a local run whose output folder another run is training into, before it has an agent."""

from __future__ import annotations

import contextlib
import random
import subprocess
import time
from collections.abc import Iterator, Sequence

from paceline.agent.formats.agent_config import AgentConfig
from paceline.agent.system import folder_lock, network
from paceline.agent.system.folder_claims import TOUCH_EVERY
from paceline.job.errors import UsageError

_TIME_TO_ANSWER = 2.5 * TOUCH_EVERY  # past it, the agent goes on watching a doubtful holder
_TIME_TO_START = 10.0


@contextlib.contextmanager
def reserved(first: AgentConfig, agents: Sequence[subprocess.Popen[bytes]]) -> Iterator[None]:
    """Around the start of the `agents`, of which the first then holds the folder."""
    lock, job = folder_lock.FolderLock(first), folder_lock.job_id(first)
    try:
        # A later node learns from its coordinator which job it belongs to, so its agent decides.
        if first.resume and first.coordinates is not False:
            _await_a_clear_answer(lock, job, first)
        yield
        deadline = time.monotonic() + _TIME_TO_START
        while lock.is_taken and not lock.is_handed_over():
            if agents[0].poll() is not None or time.monotonic() > deadline:
                break
            time.sleep(0.01)
    finally:
        lock.release()


def _await_a_clear_answer(lock: folder_lock.FolderLock, job: str, first: AgentConfig) -> None:
    deadline = time.monotonic() + _TIME_TO_ANSWER
    while time.monotonic() < deadline:
        outlook = lock.look(job, takes=bool(first.coordinates))
        if outlook.refusal and (first.coordinates or _would_be_first(first)):
            raise UsageError(outlook.refusal)
        if outlook.refusal or not outlook.has_rivals:
            return
        time.sleep(random.uniform(0.01, 0.1))


def _would_be_first(config: AgentConfig) -> bool:
    if network.is_ours(config.host):
        with contextlib.suppress(OSError), network.listen(config.host, config.port):
            return True
    return False
