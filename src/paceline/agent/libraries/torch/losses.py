"""Sees whether the losses of backward passes are finite, without waiting for a device.

It never imports torch itself, and does without if torch's private name is missing.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from typing import Any, Callable, NamedTuple

from ..wrapping import wrap

_BETWEEN_READINGS = 0.2
_MOST_HELD = 256


class _Reading(NamedTuple):
    steps: list[int]
    are_finite: Any
    """On its way to the host."""
    arrived: Any
    """An event of the device's, if it came from one."""


class LossReader:
    def __init__(self, step: Callable[[], int], note: Callable[[int, bool], None]) -> None:
        """`step` gives the one that is under way. `note` gets it, and whether a loss was finite."""
        self._step, self._note = step, note
        self._held: list[tuple[int, Any]] = []
        self._readings: deque[_Reading] = deque()
        self._read_at = 0.0

    def follow(self) -> None:
        torch = sys.modules["torch"]
        is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: True)

        def _engine_run_backward(
            real: Callable[..., Any], roots: Any, *args: Any, **kw: Any
        ) -> Any:
            if kw.get("accumulate_grad") and not is_compiling():
                with contextlib.suppress(Exception):  # no figure is worth the training
                    self._hold(torch, roots)
            return real(roots, *args, **kw)

        wrap(getattr(torch, "autograd", None), _engine_run_backward)

    def catch_up(self, waits: bool) -> None:
        """Note all that have arrived, or with `waits` all that there are."""
        torch = sys.modules.get("torch")
        with contextlib.suppress(RuntimeError):  # the script will meet a GPU's failure itself
            self._send_for(torch)
            while self._readings:
                steps, are_finite, arrived = self._readings[0]
                if arrived and waits:
                    arrived.synchronize()
                elif arrived and not arrived.query():
                    return
                self._readings.popleft()
                for step, is_finite in zip(steps, are_finite.tolist()):
                    self._note(step, is_finite)

    def _hold(self, torch: Any, roots: Any) -> None:
        for loss in roots:
            is_a_loss = type(loss) is torch.Tensor and loss.numel() == 1
            if not (is_a_loss and (loss.is_cpu or loss.is_cuda)):
                continue
            if loss.is_cuda and torch.cuda.is_current_stream_capturing():
                return
            if self._held and self._held[-1][1].device != loss.device:
                self._send_for(torch)
            # A copy, since the script or a CUDA graph may write to it again.
            self._held.append((self._step(), loss.detach().to(torch.float32, copy=True).view(())))
        is_due = time.monotonic() - self._read_at > _BETWEEN_READINGS
        if self._held and (is_due or len(self._held) >= _MOST_HELD):
            self.catch_up(waits=False)

    def _send_for(self, torch: Any) -> None:
        held, self._held, self._read_at = self._held, [], time.monotonic()
        if held:
            found = torch.stack([loss for _, loss in held]).isfinite()
            on_the_host = found.to("cpu", non_blocking=found.is_cuda)
            arrived = found.is_cuda and torch.cuda.current_stream(found.device).record_event()
            self._readings.append(_Reading([step for step, _ in held], on_the_host, arrived))
