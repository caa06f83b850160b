"""One run: its record, its state and its output."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from paceline import backends
from paceline.agent.formats.agent_config import SECRET_PLACE, with_arguments
from paceline.agent.formats.events import FINAL_STATES, Event, JobEnded, StacksTaken
from paceline.agent.formats.records import Decoder, NewerFormatError, Output
from paceline.agent.logs.masking import MASK
from paceline.agent.system import revisions
from paceline.backends.base import Backend, Logs, NoExecError
from paceline.backends.run_folder import RunFolder
from paceline.job.errors import UsageError, quote
from paceline.job.files import write_json
from paceline.runs import endings, outline
from paceline.runs.history import History
from paceline.runs.interleaving import Interleaved

FORMAT = 1

_STACKS_TIMEOUT = 15.0
_SUBMISSION = 10.0  # a run this young may still be being submitted by another process


class Run:
    """A run whose record is damaged still opens: its folder and its events say the rest."""

    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)
        self.id = self.folder.id
        record = self.folder.read_record()

        def field(name: str, kind: type, otherwise: Any) -> Any:
            return record[name] if isinstance(record.get(name), kind) else otherwise

        self.format: int = field("format", int, FORMAT)
        self.name: str = field("name", str, "(damaged record)")
        self.backend_name: str = field("backend", str, "local")
        self.job: dict[str, Any] = field("job", dict, {})
        self.given: list[str] = field("given", list, [])
        """The keys of `job` that the user has set. An earlier release's record has none."""
        self.output_dir: str | None = field("output_dir", str, None)
        self.workdir: str | None = field("folder", str, None)
        self.continues: list[str] = field("continues", list, [])
        self.created: float = field("created", float, 0.0)
        if not 0 < self.created < 1e11:
            self.created = 0.0
            with contextlib.suppress(OSError):
                self.created = path.stat().st_mtime

    @cached_property
    def backend(self) -> Backend:
        if self.format > FORMAT:
            raise self._too_new()
        if self.backend_name not in backends.NAMES:
            problem = (
                f"run {self.id} needs the back end {quote(self.backend_name)}, which is missing."
            )
            raise UsageError(
                problem, remedy="Install the package that has it, or upgrade Paceline."
            )
        return backends.open_backend(self.backend_name, self.folder)

    def command(self) -> list[str] | None:
        """With the arguments of the last `paceline restart` that gave any. Secrets are masked."""
        command = self.job.get("command")
        arguments = revisions.read(str(self.folder.revision)).arguments
        if arguments is None or not (command and isinstance(command, list)):
            return command
        return with_arguments(command, [SECRET_PLACE.sub(MASK, word) for word in arguments])

    def events(self) -> list[Event]:
        """Of all nodes, in the order of their times."""
        return sorted(self.unsorted_events(), key=lambda event: event.time)

    def unsorted_events(self) -> Iterator[Event]:
        return (item for item in self.records(events_only=True) if isinstance(item, Event))

    def history(self) -> History:
        return self.story()[0]

    def story(self) -> tuple[History, list[Event]]:
        """With the events that it is told from, of whose samples only the latest are left."""
        history = History()
        active = self._active()  # first: once it is over, every event has been written
        chunks = itertools.chain.from_iterable(iter(self.backend.logs(events_only=True).read, []))
        decoders: defaultdict[str, Decoder] = defaultdict(Decoder)
        fed = (decoders[x.log].feed(x.data) for x in outline.skip_old_samples(chunks))
        items = self._as_one_story(itertools.chain.from_iterable(fed))
        events = outline.fold_samples(item for item in items if isinstance(item, Event))
        for event in events:
            history.add(event)
        if not active:
            history.close()
            self._keep_summary(history)
        return history, events

    def summary(self) -> dict[str, Any]:
        """Cheap for a run that has ended."""
        return {**self.identity(), **(self._stored_summary() or self.history().summary())}

    def _stored_summary(self) -> dict[str, Any]:
        state = self.folder.read_summary()
        return state if state.pop("format", None) == FORMAT and _is_summary(state) else {}

    def _keep_summary(self, history: History) -> None:
        """Of a run that has ended, so that `ls` need not read its events."""
        stored, ours = self._stored_summary(), history.summary()
        agrees = all(stored.get(key) == ours[key] for key in ("state", "exit_code", "attempts"))
        if history.ended and not agrees:
            with contextlib.suppress(OSError):
                write_json(self.folder.summary, {"format": FORMAT, **ours})

    def identity(self) -> dict[str, Any]:
        names = {"id": self.id, "name": self.name, "backend": self.backend_name}
        return {**names, "created": self.created}

    def records(
        self, follow: bool = False, events_only: bool = False, logs: Logs | None = None
    ) -> Iterator[Output | Event | None]:
        """All that the agents have logged, by time. When following, None marks each pause.

        `logs`: the back end's, if a part of them has been passed over.
        """
        reading = Interleaved(logs or self.backend.logs(events_only), is_whole=logs is None)
        return self._as_one_story(self._rounds(reading, follow))

    def _rounds(self, reading: Interleaved, follow: bool) -> Iterator[Output | Event | None]:
        last_round, began = not follow, time.monotonic()
        while True:
            if items := reading.next_round():
                yield from items
                continue
            if last_round:
                break
            yield None
            last_round = not self._active()
            if not last_round:
                reading.logs.wait(_pause(time.monotonic() - began))
        yield from reading.warnings()

    def _as_one_story(
        self, items: Iterable[Output | Event | None]
    ) -> Iterator[Output | Event | None]:
        """Each event once, though every node has a copy of it, and with the run's ending."""
        keys: set[str] = set()
        has_verdict = False
        try:
            for item in items:
                if isinstance(item, Event):
                    has_verdict = has_verdict or isinstance(item, JobEnded)
                    if item.key in keys:
                        continue
                    if item.key:
                        keys.add(item.key)
                yield item
        except NewerFormatError:
            raise self._too_new() from None
        if not has_verdict and not self._active():
            yield from self._endings_stored_elsewhere()

    def _endings_stored_elsewhere(self) -> list[Event]:
        found = list(endings.stored_in(self.folder))
        summary = self._stored_summary()
        # Failing with 1 is what a run with no ending at all is summed up as.
        if not found and summary and (summary["state"], summary["exit_code"]) != ("failed", 1):
            fields = {name: summary[name] for name in ("state", "exit_code", "reason")}
            found.append(JobEnded(**fields, time=summary["ended"]))
        return found

    def stacks(self) -> StacksTaken | None:
        """Where every rank is now. Or at the last stall; None if the run ends or is silent."""
        try:
            return self._ask_for_stacks()
        except NoExecError as error:
            if stalls := [event for event in self.story()[1] if isinstance(event, StacksTaken)]:
                return stalls[-1]
            raise UsageError(
                f"{error} Stacks are taken at a stall, and this run has had none."
            ) from None

    def scale(self, nodes: int) -> None:
        if self.wait(0):
            raise UsageError(f"run {self.id} has ended, so it cannot be scaled.")
        self.backend.scale(nodes)

    def _ask_for_stacks(self) -> StacksTaken | None:
        asked = 0.0
        for item in self.records(follow=True, events_only=True):
            if item is None and not asked:
                asked = time.monotonic()
                self.backend.ask_for_stacks()
            elif asked and isinstance(item, StacksTaken):
                return item
            elif asked and time.monotonic() - asked > _STACKS_TIMEOUT:
                break
        return None

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether the run has ended."""
        began = time.monotonic()
        while self._active():
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                return False
            time.sleep(_pause(waited))
        return True

    def holds(self, path: str | None) -> bool:
        """Also in its folder on a host."""
        return path is not None and self.id in Path(path).parts

    def remove(self) -> None:
        """Also if it is still going."""
        try:
            self.backend.stop(at_once=True)
            self.wait()
            self.backend.discard()
        except UsageError as error:
            if self.backend.is_local:
                raise
            raise UsageError(
                f"{error} Its job may still be there. To forget it, delete {self.folder}"
            ) from None
        try:
            shutil.rmtree(self.folder.path)
            self._remove_shared_outputs()
        except OSError as error:
            raise UsageError(f"cannot remove {error.filename}: {error.strerror}.") from None

    def _remove_shared_outputs(self) -> None:
        """The nodes of a job share their default folder, so it goes with the last of their runs."""
        if self.output_dir and Path(self.output_dir).parent == self.folder.shared_outputs:
            others = (Run(path) for path in self.folder.path.parent.iterdir())
            if all(other.output_dir != self.output_dir for other in others):
                shutil.rmtree(self.output_dir, ignore_errors=True)

    def _active(self) -> bool:
        if self.backend.active():
            return True
        submitting = self.folder.submitting
        return time.time() - self.created < _SUBMISSION and (
            submitting.exists() or self.backend.active()
        )

    def _too_new(self) -> UsageError:
        return UsageError(f"run {self.id} was made by a later release. Upgrade Paceline.")


def _is_summary(state: dict[str, Any]) -> bool:
    return (
        state.keys() == History().summary().keys()
        and state["state"] in FINAL_STATES
        and isinstance(state["ended"], float)
        and isinstance(state["exit_code"], int)
    )


def _pause(waited: float) -> float:
    """A short run is seen to end at once, and a long one costs little to watch."""
    return min(0.03 + waited / 100, 0.2)
