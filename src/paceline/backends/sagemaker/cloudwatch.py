"""Copies a job's lines from CloudWatch Logs, which has a stream for each life of each instance."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from paceline.backends import reassembly
from paceline.backends.mirror import Mirror
from paceline.backends.remote import UnreachableError
from paceline.backends.run_folder import RunFolder

_GROUP = "/aws/sagemaker/TrainingJobs"
_OVERLAP = 120_000  # ms: a late line takes its place among those that were read already

Event = dict[str, Any]
Search = Callable[..., dict[str, Any]]
"""FilterLogEvents."""


def copy(folder: RunFolder, job_name: str, search: Search) -> None:
    """What has been read is kept if a call fails, or a long log might never be read to its end."""
    place = Mirror(folder, "cloudwatch")
    with place.held(wait=True):
        before: dict[str, int] = place.cursor.get("streams", {})
        latest, messages, problem = dict(before), [], None
        try:
            for event in _new_events(job_name, before, search):
                stream = event["logStreamName"]
                latest[stream] = max(latest.get(stream, 0), event["timestamp"])
                messages.append((event["eventId"], event["message"]))
        except UnreachableError as error:
            problem = error
        if problem is None or latest != before:
            reassembly.add(folder, messages, final=False)
            place.cursor["streams"] = latest
            place.append([])
        if problem:
            raise problem


def _new_events(job_name: str, latest: dict[str, int], search: Search) -> Iterator[Event]:
    start = max(max(latest.values(), default=0) - _OVERLAP, 0)
    caught_up = set()
    for event in _listing(search, logStreamNamePrefix=f"{job_name}/", startTime=start):
        stream = event["logStreamName"]
        if stream not in caught_up and latest.get(stream, 0) < start:
            # It was quiet, or its lines are minutes behind those of the others.
            since = max(latest.get(stream, 0) - _OVERLAP, 0)
            yield from _listing(search, logStreamNames=[stream], startTime=since, endTime=start)
            caught_up.add(stream)
        yield event


def _listing(search: Search, **query: Any) -> Iterator[Event]:
    """Only a missing token ends it. An empty page does not."""
    while True:
        page = search(logGroupName=_GROUP, **query)
        yield from page.get("events", [])
        if not page.get("nextToken"):
            return
        query["nextToken"] = page["nextToken"]
