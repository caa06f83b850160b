"""`paceline restart` after an edit, beside a new launch. Prints Markdown.

All but `local` need root, and `kubernetes` must run under tests/testbeds/with-kubernetes.sh.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import BIN, FRESH_STORE, WORKLOADS, Steps, launched, spread

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.clusters import IMAGE, TESTBEDS
from support.sandbox import wait_for
from support.ssh_hosts import SshHosts

WORKERS = 4
TWO_NODES = ["--nodes=2", f"--procs={WORKERS // 2}"]


class Place(NamedTuple):
    options: list[str]
    enter: list[str] = []  # noqa: RUF012
    env: dict[str, str] = {}  # noqa: RUF012


@contextlib.contextmanager
def local(folder: Path) -> Iterator[Place]:
    yield Place([f"--procs={WORKERS}"])


@contextlib.contextmanager
def ssh(folder: Path) -> Iterator[Place]:
    (folder / "site").mkdir()
    with contextlib.closing(SshHosts(folder / "site", 2)) as site:
        options = ["--on=ssh", "-o", "hosts=host0,host1", "-o", f"config={site.config}"]
        yield Place([*options, *TWO_NODES], site.laptop.enter)


@contextlib.contextmanager
def slurm(folder: Path) -> Iterator[Place]:
    (state := folder / "slurm").mkdir()
    subprocess.run([TESTBEDS / "slurm/up.sh", state], check=True, capture_output=True)
    try:
        env = {"SLURM_CONF": f"{state}/slurm.conf", "PATH": f"{state}/bin:{os.environ['PATH']}"}
        yield Place(["--on=slurm", *TWO_NODES], env=env)
    finally:
        subprocess.run([TESTBEDS / "slurm/down.sh", state], check=True, capture_output=True)


@contextlib.contextmanager
def kubernetes(folder: Path) -> Iterator[Place]:
    options = ["--on=kubernetes", f"--image={IMAGE}", f"--python={sys.executable}"]
    enter = [f"{os.environ['PACELINE_TEST_KUBERNETES']}/run"]
    yield Place([*options, f"--mount={folder}:{folder}", *TWO_NODES], enter)


class Project:
    """Each edit has the script log a new number, which tells the new code's steps."""

    def __init__(self, folder: Path, place: Place) -> None:
        self._folder, self._place, self._edits = folder, place, 0
        self._steps = Steps(folder / "steps")
        self._env = {**place.env, "PACELINE_HOME": str(folder / "home"), **FRESH_STORE}
        (folder / "code").mkdir()
        os.chdir(folder / "code")

    def measure(self, is_local: bool) -> dict[str, float]:
        times = {}
        if is_local:
            began, env = self._edit(), {**self._env, "STEP_LOG": str(self._steps.path)}
            command = [str(BIN / "torchrun"), f"--nproc-per-node={WORKERS}", "train.py"]
            with launched(command, env, self._folder / "output"):
                times["new"] = self._next_step() - began
        began = self._edit()
        options = [*self._place.options, "--hold=1h", f"--env=STEP_LOG={self._steps.path}"]
        id = self._paceline("run", "--detach", *options, "train.py").strip()
        try:
            times.setdefault("new", self._next_step() - began)
            self._next_step()
            times["live"] = self._restart()
            self._edit(typo=True)
            self._paceline("restart")
            wait_for(lambda: json.loads(self._paceline("status", "--json"))["state"] == "held")
            times["held"] = self._restart()
        finally:
            self._paceline("stop", "--now", id)
        return times

    def _restart(self) -> float:
        time.sleep(3)  # nobody edits faster
        began = self._edit()
        self._paceline("restart")
        return self._next_step() - began

    def _edit(self, typo: bool = False) -> float:
        self._edits += 1
        text = (WORKLOADS / "ddp.py").read_text()
        text = text.replace("{time.monotonic()}", f"{{time.monotonic()}} {self._edits}")
        Path("train.py").write_text(text.replace(".zero_grad", ".zerograd") if typo else text)
        return time.monotonic()

    def _next_step(self) -> float:
        """When every worker had made one with the last edit."""

        def moment() -> float | None:
            steps, ranks = self._steps, set()
            steps.refresh()
            for (rank, _, at), edit in zip(steps.seen, steps.numbers, strict=True):
                if edit == self._edits:
                    ranks.add(rank)
                    if len(ranks) == WORKERS:
                        return at
            return None

        return wait_for(moment, pause=0.25)

    def _paceline(self, *arguments: str) -> str:
        command = [*self._place.enter, str(BIN / "paceline"), *arguments]
        env = os.environ | self._env
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout


def main() -> None:
    places = {place.__name__: place for place in (local, ssh, slurm, kubernetes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("places", nargs="*", default=list(places))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| To the next step | New launch | Restart, held | Ratio | Restart, live | Ratio |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in arguments.places:
        folder = Path(tempfile.mkdtemp())
        with places[name](folder) as place:
            project = Project(folder, place)
            rounds = [project.measure(name == "local") for _ in range(arguments.rounds)]
        os.chdir("/")
        shutil.rmtree(folder)
        new = [times["new"] for times in rounds]
        cells = [name, spread(new, " s")]
        for ours in ([times[kind] for times in rounds] for kind in ("held", "live")):
            cells += [
                spread(ours, " s"),
                f"{statistics.median(new) / statistics.median(ours):.1f}x",
            ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
