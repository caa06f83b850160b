"""Copies the pods' logs into the run's folder, with no line lost or doubled across breaks."""

from __future__ import annotations

import contextlib
import math
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from paceline.backends import retrying
from paceline.backends.kubernetes.api import Api, ApiRefusedError, is_a_break
from paceline.backends.mirror import Mirror
from paceline.backends.remote import UnreachableError
from paceline.backends.run_folder import RunFolder

_STAMPED = re.compile(rb"(\d{4}-\d\d-\d\dT[\d:]{8})\S* ")
_GONE = (400, 404)
_PAUSES = (0, 0, 0)
_SOON = 5.0


class LogSource(NamedTuple):
    """One life of a pod's container."""

    name: str
    """Of its mirror."""
    pod: str
    ended: bool
    previous: bool = False


class PodLogs:
    def __init__(self, api: Api, folder: RunFolder, container: str) -> None:
        self._api = api
        self._folder = folder
        self._container = container
        self._streams: dict[str, threading.Thread] = {}
        self._whole: set[str] = set()

    def update(self, sources: list[LogSource], follow: bool) -> dict[LogSource, UnreachableError]:
        """Return those that could not be read.

        A stream also gets a deleted pod's last lines, for which a later request is too late.
        """
        at_once = []
        for source in sources:
            stream = self._streams.get(source.name)
            if source.name in self._whole:
                continue
            if source.ended or not follow:
                at_once.append(source)
            elif not (stream and stream.is_alive()):
                stream = threading.Thread(target=self._follow, args=[source], daemon=True)
                self._streams[source.name] = stream
                stream.start()
        with ThreadPoolExecutor(8) as pool:
            errors = list(pool.map(self._copy, at_once))
        return {x: error for x, error in zip(at_once, errors, strict=True) if error}

    def finish(self) -> None:
        deadline = time.monotonic() + _SOON
        for stream in self._streams.values():
            stream.join(max(deadline - time.monotonic(), 0))

    def _follow(self, source: LogSource) -> None:
        with contextlib.suppress(OSError):  # the next update starts it again
            self._copy(source, follow=True)

    def _copy(self, source: LogSource, follow: bool = False) -> UnreachableError | None:
        mirror = Mirror(self._folder, source.name)
        with mirror.held(wait=source.ended) as ours:
            if ours and not mirror.cursor.get("whole"):
                try:
                    self._transfer_across_breaks(source, mirror, follow)
                except ApiRefusedError as error:
                    return None if error.status in _GONE else error
                except UnreachableError as error:
                    return error
        if source.ended:
            self._whole.add(source.name)
        return None

    def _transfer_across_breaks(self, source: LogSource, mirror: Mirror, follow: bool) -> None:
        """At once, since the pod may be gone by the next update."""
        patience = math.inf if follow else _SOON  # a dead machine makes every try slow
        retrying.call(lambda: self._transfer(source, mirror, follow), _PAUSES, is_a_break, patience)

    def _transfer(self, source: LogSource, mirror: Mirror, follow: bool) -> None:
        """The server resumes at a whole second, so the cursor counts the lines from its start."""
        cursor = mirror.cursor
        query = {"container": self._container, "timestamps": "true"}
        query |= {"follow": "true"} if follow else {}
        query |= {"previous": "true"} if source.previous else {}
        query |= {"sinceTime": cursor["second"] + "Z"} if "second" in cursor else {}
        known, rest = cursor.get("lines", 0), b""
        for data in self._api.stream(self._api.path("v1", "pod", f"{source.pod}/log"), query):
            *lines, rest = (rest + data).split(b"\n")
            fresh = []
            for line in lines:
                if not (stamp := _STAMPED.match(line)):
                    continue  # the kubelet's own complaint
                if (second := stamp[1].decode()) > cursor.get("second", ""):
                    cursor["second"], cursor["lines"], known = second, 0, 0
                if known:
                    known -= 1
                else:
                    cursor["lines"] += 1
                    fresh.append(line[stamp.end() :])
            mirror.append(fresh)
        cursor["whole"] = source.ended
        mirror.append([])
