"""Submits the batch script, and follows the job."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from paceline.agent.formats.commands import Command
from paceline.backends import revising
from paceline.backends.base import Finding, Plan, PlanContext
from paceline.backends.remote import Observation, Remote, UnreachableError
from paceline.backends.slurm import commands
from paceline.backends.slurm.submission import BatchSubmission
from paceline.job.errors import UsageError

if TYPE_CHECKING:
    from paceline.job.spec import Job

_WAITING = (
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "SPECIAL_EXIT",
    "RESV_DEL_HOLD",
    "EXPEDITING",
)
_KINDS = {
    "NODE_FAIL": "node-lost",
    "PREEMPTED": "preempted",
    "OUT_OF_MEMORY": "out-of-memory",
    **dict.fromkeys(("COMPLETED", "FAILED", "TIMEOUT", "BOOT_FAIL", "DEADLINE"), "platform"),
}
# A requeue, a time limit and a lost node each end this line with a reason of their own. From 25.05
# a cancel ends it with the signal (slurmstepd/req.c).
_CANCELLED = r"JOB {id} ON \S+ CANCELLED AT \S+ (DUE to SIGNAL \w+ )?\*\*\*"
_LEAVING = 60.0
_REMEDIES = {
    "partition": "Choose one of `sinfo -s` with -o partition=NAME.",
    "account": "Give yours with -o account=NAME.",
    "qos": "Check -o qos, and its limits.",
    "time limit": "Give the longest allocation with -o sbatch.time=T: the job is requeued.",
    "option": "Check the -o sbatch.NAME settings.",
    "cluster": "Check -o sbatch.clusters against `sacctmgr show clusters`.",
    "": "Compare --nodes, --gpus, --cpus and --memory with `sinfo -o '%P %D %G %c %m'`.",
}


def _advised(error: commands.SlurmRefusedError | commands.BusyError) -> UsageError:
    if isinstance(error, commands.BusyError):
        return UsageError(str(error), remedy="Try again when Slurm is back.")
    remedy = next(text for word, text in _REMEDIES.items() if word in str(error).lower())
    return UsageError(str(error), remedy=remedy)


class Slurm(Remote):
    keeps_outputs = True
    shortest_pause, longest_pause = 1.0, 30.0

    def resolve_defaults(self, job: Job, context: PlanContext) -> Job:
        if not job.image or "container" in job.option:
            return job
        runtime = commands.container_runtime(context.origins["image"])
        return replace(job, option={**job.option, "container": runtime})

    def plan(self, job: Job, context: PlanContext) -> Plan:
        from paceline.backends.slurm.script import plan

        return plan(job, context, self.folder)

    def try_out(self, plan: Plan) -> Iterator[Finding]:
        try:
            script, withheld = plan.requests[0]["script"], plan.payload.withheld
            commands.run("sbatch", "--test-only", input=script, without=withheld)
        except (commands.SlurmRefusedError, commands.BusyError) as error:
            raise _advised(error) from None
        yield Finding("ok", "access", "sbatch would take this job")

    def create(self, plan: Plan) -> None:
        code, private, withheld = plan.payload
        revising.copy_to_the_shared_disk(code, self.folder)
        os.makedirs(plan.output_dir, exist_ok=True)
        self.folder.private.touch(0o600)
        self.folder.private.write_text(private)
        script = plan.requests[0]["script"]
        self.folder.batch_script.write_text(script, "utf-8", "surrogateescape")
        submission = BatchSubmission(
            self.folder, self.handle["name"], script, withheld, self.handle["clusters"]
        )
        try:
            job = submission.send(lambda sent: self.update_handle(sent=sent))
        except (commands.SlurmRefusedError, commands.BusyError) as error:
            raise _advised(error) from None
        self.update_handle(id=job.id, clusters=job.cluster)
        where = f" on cluster {job.cluster}" if job.cluster else ""
        self.platform_log.note(f"Slurm job {job.id}{where}")

    def observe(self) -> Observation:
        state, reason = self._ask()
        name = f"Slurm job {self.handle.get('id', self.handle['name'])}"
        if state in _WAITING:
            return Observation("pending", "" if reason == "None" else f"Slurm's reason: {reason}")
        if state and state != "CANCELLED" and state not in _KINDS:
            return Observation("running", "" if state in ("RUNNING", "COMPLETING") else state)
        self.folder.private.unlink(missing_ok=True)
        if state == "CANCELLED" or (not state and self._was_cancelled()):
            return Observation("stopped", f"{name} was cancelled")
        # Even COMPLETED is no success: an agent that succeeds leaves its verdict on the disk.
        text = f"{name} ended as {state}" if state else f"Slurm no longer knows {name}"
        return Observation(
            "failed",
            text,
            _KINDS.get(state, "platform"),
            self.last_lines_of(self.folder.slurm_output),
        )

    def cancel(self) -> None:
        if self._may_be_there():
            self._run("scancel", *commands.ours(self.handle["name"]), pauses=commands.PATIENT)

    def discard(self) -> None:
        self.cancel()
        deadline = time.monotonic() + _LEAVING  # until then, its agents write into the folder
        while self._may_be_there() and time.monotonic() < deadline:
            with contextlib.suppress(commands.BusyError):
                if self._ask()[0] in ("", "CANCELLED", *_KINDS):
                    break
            time.sleep(0.5)

    def _may_be_there(self) -> bool:
        return bool(self.handle.get("sent") and not self.folder.over.exists())

    def resize(self, nodes: int) -> None:
        """Slurm cannot add a node to a running job, so it goes through the queue again."""
        if "id" not in self.handle:
            raise UsageError("Slurm has not named the run's job.", remedy="See: paceline status")
        id, running = self.handle["id"], self._ask()[0] not in _WAITING
        if running and self._run("squeue", "-h", f"--jobs={id}", "-o%D").strip() == str(nodes):
            return
        if running:
            self.send_command(Command.RETIRING)
            try:
                self._run("scontrol", "requeue", id, pauses=commands.PATIENT)
            except commands.SlurmRefusedError as error:
                if "pending execution" not in str(error):  # else a try that timed out has worked
                    raise
        # Of a range that is set in this way, Slurm would give the minimum.
        # And unless the CPUs follow, a smaller job keeps the larger one's, and never starts.
        cpus = f"NumCPUs={nodes * self.handle['cpus']}"
        update = ("update", f"JobId={id}", cpus, f"NumNodes={nodes}-{nodes}")
        self._run("scontrol", *update, pauses=commands.PATIENT)

    def _run(self, program: str, *words: str, pauses: Sequence[float] = commands.BRIEF) -> str:
        """On the job's cluster, whichever this shell names."""
        cluster = commands.on(self.handle.get("clusters", ""))
        return commands.run(program, *cluster, *words, without=["SLURM_CLUSTERS"], pauses=pauses)

    def _ask(self) -> tuple[str, str]:
        """The state and its reason. The state is empty if Slurm has forgotten the job."""
        name = self.handle["name"]
        # With its number, slurmctld need not send the whole queue. Without, --all is for a job in
        # a hidden partition.
        id = self.handle.get("id")
        which = [f"--jobs={id}", f"--name={name}"] if id else ["--all", *commands.ours(name)]
        try:
            row = self._run("squeue", "-h", "--states=all", *which, "-o%T %r")
        except commands.SlurmRefusedError as error:
            if "Invalid job id" not in str(error):
                raise
            row = ""
        if not row.strip() and id:
            with contextlib.suppress(UnreachableError):  # many sites keep no accounts
                row = self._run("sacct", "-nXP", *which, "-ostate")
                row = row if row.partition(" ")[0].strip() in (*_KINDS, "CANCELLED") else ""
        state, _, reason = row.strip().partition("\n")[0].partition(" ")
        return state, reason

    def _was_cancelled(self) -> bool:
        line = _CANCELLED.format(id=self.handle.get("id", r"\d+"))
        return bool(re.search(line, self.last_lines_of(self.folder.slurm_output)))
