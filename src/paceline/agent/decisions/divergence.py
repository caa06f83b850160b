"""What a job does about weights that are no longer finite, and how it says so. Pure.

Taking the same batches again tells two causes apart. A fault of the hardware passes, and one of the
data or of the training comes back at the same step.
"""

from __future__ import annotations

from typing import NamedTuple

from ..formats.divergence import SKIP, Divergence, Skip
from ..formats.memory import RestartHistory
from .blame import name_ranks

_MOST_TRIES = 3
_MOST_SKIPS, _WITHIN = 10, 100
"""So many skips within so many steps are no bad batches, but a training that has gone wrong."""
_REMEMBERED = 1000
FAULTS_OF_A_NODE = 2
"""As for any fault that the script could cause as well as a device."""


class Response(NamedTuple):
    goes_back: bool
    reason: str
    memory: RestartHistory


def came_back(found: Divergence, memory: RestartHistory) -> bool:
    earlier = memory.divergence
    if earlier is None or earlier.training != found.training:
        return False
    return earlier.earliest <= found.step <= earlier.step


def describe(found: Divergence, memory: RestartHistory) -> str:
    is_vague = found.earliest < found.step
    text = f"the weights stopped being finite {'by' if is_vague else 'at'} step {found.step}"
    if found.ranks:
        text += f", where the loss of {name_ranks(found.ranks)} was the first not to be"
    if came_back(found, memory):
        text += ". The same batches did that before, so the cause is the data or the training"
    return f"{text}. {found.samples}" if found.samples else text


def respond(found: Divergence, mode: str, memory: RestartHistory) -> Response:
    if not came_back(found, memory):
        passed = memory.last_passed
        is_no_further = (
            passed and passed.training == found.training and found.step <= passed.step + 1
        )
        earlier = memory.divergence or (passed if is_no_further else None)
        tries = earlier.tries + 1 if earlier else 1
        if tries > _MOST_TRIES:
            return Response(False, f"{tries} attempts in a row have diverged", memory)
        reason = f"step {found.step} is taken again, which uses up no restart"
        return Response(True, reason, memory._replace(divergence=found._replace(tries=tries)))
    if mode != SKIP:
        return Response(False, "to leave such a step out, give --on-divergence skip", memory)
    own = [x for x in memory.skips if x.training == found.training]
    if any(x.first <= found.step <= x.last for x in own):
        return Response(False, f"leaving out step {found.step} did not help", memory)
    if sum(found.step - x.last < _WITHIN for x in own) >= _MOST_SKIPS:
        reason = f"{_MOST_SKIPS} of the last {_WITHIN} steps have been left out already"
        return Response(False, reason, memory)
    skips = [*memory.skips, Skip(found.training, found.step, found.step)][-_REMEMBERED:]
    exact = found._replace(earliest=found.step, ranks=[], node="")
    reason = f"step {found.step} is left out, which uses up no restart"
    return Response(True, reason, memory._replace(divergence=exact, skips=skips))


def after_it_passed(memory: RestartHistory) -> tuple[str, RestartHistory]:
    """With the words for the user. They are empty if the step was left out."""
    found, memory = memory.divergence, memory._replace(divergence=None)
    if found is None or Skip(found.training, found.step, found.step) in memory.skips:
        return "", memory
    memory = memory._replace(last_passed=found)
    text = f"step {found.step} was finite when it was taken again, so the fault was a passing one"
    if not found.ranks:
        return text, memory
    text += f". The numbers of {name_ranks(found.ranks)} went wrong first"
    faults = [*memory.passing_faults, found.node][-_REMEMBERED:] if found.node else None
    return text, memory._replace(passing_faults=faults or memory.passing_faults)
