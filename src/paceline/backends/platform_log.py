"""What a platform says of a run, kept as events beside the agents' own."""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from paceline.agent.formats import codec, events, records
from paceline.agent.formats.events import Event
from paceline.backends.run_folder import RunFolder


def events_in(path: Path) -> list[Event]:
    with contextlib.suppress(OSError):
        return [x for x in records.Decoder().feed(path.read_bytes()) if isinstance(x, Event)]
    return []


def _stands_in(event: Event) -> bool:
    return isinstance(event, events.JobEnded) or event.key == events.PLATFORMS_ENDING


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Yield whether we hold it. Several commands may be looking at one run."""
    with path.open("a") as file:
        held = True
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            held = False
        except OSError:  # a shared disk may have no locks, and a repeated line does no harm
            pass
        yield held


class PlatformLog:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._own = folder.platform_events
        self._decoders: dict[Path, tuple[records.Decoder, int]] = {}
        self._verdict: events.JobEnded | None = None
        self._attempt = 0
        self._saving_until = 0.0
        self._dropped: dict[str, set[str]] = {}

    @property
    def verdict(self) -> events.JobEnded | None:
        self._catch_up()
        return self._verdict

    @property
    def attempt(self) -> int:
        self._catch_up()
        return self._attempt

    @property
    def saving_until(self) -> float:
        """By `time.monotonic`. Till then, a node may be writing its last state."""
        self._catch_up()
        return self._saving_until

    @property
    def dropped(self) -> dict[str, set[str]]:
        """The names of the nodes that were dropped, by their machines."""
        self._catch_up()
        return self._dropped

    def note(self, text: str) -> None:
        self.add(events.Note(level="info", text=text))

    def warn(self, text: str, key: str = "") -> None:
        self.add(events.Note(level="warning", text=text, key=key))

    def add(self, event: Event) -> None:
        """Unless it repeats the last of its type, or the key of any."""
        with contextlib.suppress(OSError), locked(self._own):
            earlier = events_in(self._own)
            alike = [x for x in earlier if type(x) is type(event)]
            event.time = alike[-1].time if alike else 0.0
            if alike[-1:] == [event] or (event.key and any(x.key == event.key for x in alike)):
                return
            event.time = round(time.time(), 4)
            for path in (self._own, self._own.with_suffix(".log")):
                with path.open("ab") as file:
                    file.write(records.encode_event(len(earlier), codec.to_json(event)))

    def withdraw_its_ending(self) -> None:
        """If an agent's verdict has arrived since the platform's word was taken for one."""
        others = (path for path in self._folder.files(".events") if path != self._own)
        if not any(isinstance(x, events.JobEnded) for path in others for x in events_in(path)):
            return
        with contextlib.suppress(OSError), locked(self._own):
            kept = [codec.to_json(x) for x in events_in(self._own) if not _stands_in(x)]
            data = b"".join(records.encode_event(*numbered) for numbered in enumerate(kept))
            for path in (self._own, self._own.with_suffix(".log")):
                path.write_bytes(data)  # in place, since the file is also the lock
        self._decoders, self._verdict = {}, None

    def _catch_up(self) -> None:
        for path in self._folder.files(".events"):
            decoder, offset = self._decoders.get(path, (records.Decoder(), 0))
            with contextlib.suppress(OSError, records.NewerFormatError), path.open("rb") as file:
                file.seek(offset)
                for event in decoder.feed(file.read()):
                    if isinstance(event, events.JobEnded):
                        self._verdict = self._verdict or event
                    elif isinstance(event, events.AttemptBegan):
                        self._attempt = max(self._attempt, event.attempt)
                    elif isinstance(event, events.NodeDropped):
                        self._dropped.setdefault(event.machine, set()).add(event.name)
                    elif isinstance(event, events.SaveUnderWay):
                        until = time.monotonic() + event.seconds
                        self._saving_until = max(self._saving_until, until)
                self._decoders[path] = (decoder, file.tell())
