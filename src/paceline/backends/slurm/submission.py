"""Queues a run's job once, although sbatch cannot always tell whether it has."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from paceline.backends.remote import UnreachableError
from paceline.backends.run_folder import RunFolder
from paceline.backends.slurm import commands
from paceline.job.errors import UsageError

OWNER = "job-id"
"""A link in the run's folder to the id of its job. Any other job of that run ends as it starts."""


class Queued(NamedTuple):
    id: str
    cluster: str
    """Empty for the login node's own."""


class BatchSubmission(NamedTuple):
    folder: RunFolder
    name: str
    script: str
    withheld: Collection[str]
    """Variables that sbatch must not see."""
    clusters: str
    """Those that sbatch may choose from, with commas between."""

    def send(self, note_sent: Callable[[bool], None]) -> Queued:
        """`note_sent` is told whether Slurm may have a job, whenever that changes."""
        is_in_doubt = False

        def try_once() -> Queued:
            nonlocal is_in_doubt
            if is_in_doubt and (found := self._find()):
                return found[0]
            note_sent(True)
            try:
                return self._sbatch()
            except UnreachableError as error:
                if isinstance(error, commands.BusyError) and error.may_have_arrived:
                    is_in_doubt = True
                note_sent(is_in_doubt)
                raise

        job = commands.with_retries(try_once, commands.PATIENT)
        return self._keep_one(job, self._find_if_possible() if is_in_doubt else [])

    def _sbatch(self) -> Queued:
        answer = commands.run_once("sbatch", "--parsable", input=self.script, without=self.withheld)
        if named := re.search(r"(?m)^(\d+)(?:;(.*))?$", answer):
            return Queued(named[1], named[2] or "")
        if found := self._find_if_possible():  # as after --quiet, or a site's own wrapper
            return found[0]
        raise UsageError(
            f"sbatch named no job, but said {answer[:200]!r}.",
            remedy="Ask your cluster's administrators.",
        )

    def _find(self) -> list[Queued]:
        found = []
        # squeue's %i does not tell the cluster, so each is asked by itself.
        for cluster in self.clusters.split(","):
            query = ("-h", "--all", "--states=all", *commands.ours(self.name), "-o%i")
            ids = commands.run("squeue", *commands.on(cluster), *query).split()
            found += [Queued(id, cluster) for id in sorted(filter(str.isdigit, ids), key=int)]
        return found

    def _find_if_possible(self) -> list[Queued]:
        try:
            return self._find()
        except UnreachableError:
            return []

    def _keep_one(self, job: Queued, twins: list[Queued]) -> Queued:
        """A request that timed out may be carried out after we have looked, and sent another."""
        with contextlib.suppress(OSError):
            os.symlink(job.id, self.folder.path / OWNER)
        with contextlib.suppress(OSError):
            owner = os.readlink(self.folder.path / OWNER)
            if owner != job.id:
                twins = [*twins, job]
                job = next((x for x in twins if x.id == owner), job._replace(id=owner))
        for twin in set(twins):
            if twin.id != job.id:
                with contextlib.suppress(UnreachableError):
                    commands.run("scancel", *commands.on(twin.cluster), twin.id)
        return job
