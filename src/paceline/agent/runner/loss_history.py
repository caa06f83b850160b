"""Since which step a rank's loss has not been finite."""

from __future__ import annotations

from typing import Callable

from ..formats.worker_messages import LossNotFinite, Tell
from ..libraries.torch.losses import LossReader

_LASTING = 10
"""Steps. A gradient scaler meets such a loss now and then, and training goes on."""


class LossHistory:
    """From the backward passes, or in a script that has none of torch's from what it logs."""

    def __init__(self, tell: Tell, step: Callable[[], int]) -> None:
        """`step` gives the one that is under way."""
        self.reader = LossReader(step, self._note_a_pass)
        self._tell = tell
        self._has_passes = False
        self._since: int | None = None
        self._last_bad = 0
        self._told: int | None = None

    def since(self, waits: bool) -> int | None:
        """None if it was finite in the last step that is known. `waits`: for the device."""
        self.reader.catch_up(waits)
        return self._since

    def forget(self) -> None:
        """Another training begins, or those steps do not count."""
        self.reader.catch_up(waits=True)
        self._since = None
        self._report()

    def logged(self, values: dict[str, float | None], step: int) -> None:
        if self._has_passes:
            return
        if losses := [value for name, value in values.items() if "loss" in name.lower()]:
            self._note(step, None not in losses)
            self._report()

    def close(self) -> None:
        """At the script's end."""
        self.reader.catch_up(waits=True)
        self._report()

    def _note_a_pass(self, step: int, is_finite: bool) -> None:
        self._has_passes = True
        self._note(step, is_finite)
        if self._since is None or step - self._since >= _LASTING:
            self._report()

    def _note(self, step: int, is_finite: bool) -> None:
        """One loss of a step is enough, since its gradients are added to the others'."""
        if not is_finite:
            self._since, self._last_bad = self._since or step, step
        elif step != self._last_bad:
            self._since = None

    def _report(self) -> None:
        if self._since != self._told:
            self._told = self._since
            self._tell(LossNotFinite(self._since))
