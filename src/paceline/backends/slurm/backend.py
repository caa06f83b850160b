"""Submits the batch script, and follows the job."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from paceline.backends.base import Context, Finding, Plan
from paceline.backends.remote import Observation, Remote, UnreachableError
from paceline.backends.slurm import commands
from paceline.job.errors import UsageError

if TYPE_CHECKING:
    from paceline.job.spec import Job

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT")
_KINDS = {
    "NODE_FAIL": "node-lost",
    "PREEMPTED": "preempted",
    "OUT_OF_MEMORY": "out-of-memory",
    **dict.fromkeys(("COMPLETED", "FAILED", "TIMEOUT", "BOOT_FAIL", "DEADLINE"), "platform"),
}
# With no reason after it, as there is for a requeue, a time limit or a lost node.
_CANCELLED = re.compile(r"JOB \d+ ON \S+ CANCELLED AT \S+ \*\*\*")
_LEAVING = 60.0
_REMEDIES = {
    "partition": "Choose one of `sinfo -s` with -o partition=NAME.",
    "account": "Give yours with -o account=NAME.",
    "qos": "Check -o qos, and its limits.",
    "time limit": "Give the longest allocation with -o sbatch.time=T: the job is requeued.",
    "option": "Check the -o sbatch.NAME settings.",
    "contact": "Try again when Slurm is back.",
    "": "Compare --nodes, --gpus, --cpus and --memory with `sinfo -o '%P %D %G %c %m'`.",
}


def _advised(error: commands.RefusedError) -> UsageError:
    remedy = next(text for word, text in _REMEDIES.items() if word in str(error).lower())
    return UsageError(str(error), remedy=remedy)


class Slurm(Remote):
    shortest_pause, longest_pause = 1.0, 30.0

    def resolve_defaults(self, job: Job, context: Context) -> Job:
        if not job.image or "container" in job.option:
            return job
        runtime = commands.container_runtime(context.origins["image"])
        return job.model_copy(update={"option": {**job.option, "container": runtime}})

    def plan(self, job: Job, context: Context) -> Plan:
        from paceline.backends.slurm.script import plan

        return plan(job, context, self.folder)

    def try_out(self, plan: Plan) -> Iterator[Finding]:
        try:
            commands.run("sbatch", "--test-only", input=plan.requests[0]["script"])
        except commands.RefusedError as error:
            raise _advised(error) from None
        yield Finding("ok", "access", "sbatch would take this job")

    def create(self, plan: Plan) -> None:
        code, private, withheld = plan.payload
        code.copy_to(self.folder)
        os.makedirs(plan.output_dir, exist_ok=True)
        (self.folder / "private.json").touch(0o600)
        (self.folder / "private.json").write_text(private)
        script = plan.requests[0]["script"]
        (self.folder / "job.sbatch").write_text(script, "utf-8", "surrogateescape")
        self.update_handle(sent=True)
        try:
            answer = commands.run("sbatch", "--parsable", input=script, without=withheld)
        except UnreachableError as error:
            # After a timeout the job may have been queued all the same.
            self.update_handle(sent=bool(re.search("timed out|no answer", str(error))))
            if not isinstance(error, commands.RefusedError):
                raise
            raise _advised(error) from None
        if not (found := re.search(r"(?m)^(\d+)(;.*)?$", answer)):
            raise UsageError(
                f"sbatch named no job, but said {answer[:200]!r}.", remedy="Ask your site."
            )
        self.update_handle(id=found[1])
        self.journal.add("note", level="info", text=f"Slurm job {found[1]}")

    def observe(self) -> Observation:
        state, reason = self._ask()
        name = f"Slurm job {self.handle.get('id', self.handle['name'])}"
        if state in _WAITING:
            return Observation("pending", "" if reason == "None" else f"Slurm's reason: {reason}")
        if state and state != "CANCELLED" and state not in _KINDS:
            return Observation("running", "" if state in ("RUNNING", "COMPLETING") else state)
        (self.folder / "private.json").unlink(missing_ok=True)
        if state == "CANCELLED" or (not state and _CANCELLED.search(self._own_output())):
            return Observation("stopped", f"{name} was cancelled")
        # Even COMPLETED is no success: an agent that succeeds leaves its verdict on the disk.
        text = f"{name} ended as {state}" if state else f"Slurm no longer knows {name}"
        return Observation("failed", text, _KINDS.get(state, "platform"), self._own_output())

    def send_command(self, line: str, everyone: bool = False) -> None:
        with (self.folder / "control").open("a") as file:
            file.write(f"{line}\n")

    def cancel(self) -> None:
        if self._may_be_there():
            # By our name, which is unique: a job's number can be given out again.
            commands.run("scancel", f"--name={self.handle['name']}", f"--user={os.getuid()}")

    def discard(self) -> None:
        self.cancel()
        deadline = time.monotonic() + _LEAVING  # until then, its agents write into the folder
        while self._may_be_there() and time.monotonic() < deadline:
            if self._ask()[0] in ("", "CANCELLED", *_KINDS):
                break
            time.sleep(0.5)

    def _may_be_there(self) -> bool:
        return bool(self.handle.get("sent") and not (self.folder / "over").exists())

    def resize(self, nodes: int) -> None:
        """Slurm cannot add a node to a running job, so it goes through the queue again."""
        id, running = self.handle["id"], self._ask()[0] not in _WAITING
        if running and commands.run("squeue", "-h", f"--jobs={id}", "-o%D").strip() == str(nodes):
            return
        if running:
            self.send_command("retiring")
            commands.run("scontrol", "requeue", id)
        # Of a range that is set in this way, Slurm would give the minimum.
        # And unless the CPUs follow, a smaller job keeps the larger one's, and never starts.
        cpus = f"NumCPUs={nodes * self.handle['cpus']}"
        commands.run("scontrol", "update", f"JobId={id}", cpus, f"NumNodes={nodes}-{nodes}")

    def _ask(self) -> tuple[str, str]:
        """The state and its reason. The state is empty if Slurm has forgotten the job."""
        name = self.handle["name"]
        # With its number, slurmctld need not send the whole queue.
        which = [f"--jobs={self.handle['id']}"] if "id" in self.handle else []
        try:
            row = commands.run("squeue", "-h", "--states=all", *which, f"--name={name}", "-o%T %r")
        except commands.RefusedError as error:
            if "Invalid job id" not in str(error):
                raise
            row = ""
        if not row.strip() and which:
            with contextlib.suppress(UnreachableError):  # many sites keep no accounts
                row = commands.run("sacct", "-nXP", *which, f"--name={name}", "-ostate")
                row = row if row.partition(" ")[0].strip() in (*_KINDS, "CANCELLED") else ""
        state, _, reason = row.strip().partition("\n")[0].partition(" ")
        return state, reason

    def _own_output(self) -> str:
        try:
            with (self.folder / "slurm.out").open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 4000, 0))
                return "\n".join(file.read().decode(errors="replace").splitlines()[-15:])
        except OSError:
            return (
                f"The job wrote nothing. Is {self.folder} on a disk that the nodes share? If not, "
                "set PACELINE_HOME to a folder that is."
            )
