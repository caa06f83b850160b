"""A launch with `--on ssh` beside `ssh HOST torchrun` on each host. Needs root. Prints Markdown."""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import BIN, FRESH_STORE, WORKLOADS, Steps, family, launched, spread

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.ssh_hosts import SshHosts

FEW, MANY = 2, 32


class Lab:
    def __init__(self, folder: Path) -> None:
        (folder / "site").mkdir()
        self.site = SshHosts(folder / "site", MANY)
        self.laptop_seconds: dict[int, list[float]] = {FEW: [], MANY: []}
        """Of CPU, for a launch of nothing.py with Paceline on that many hosts."""
        self._last_cpu = 0.0
        self._folder = folder
        self._log = folder / "steps"  # the one file that the hosts share, for the measurement
        self._env = {"PACELINE_HOME": str(folder / "site/laptop")}
        for host in self.site.hosts:
            shutil.copytree(WORKLOADS, host.home, dirs_exist_ok=True)

    def paceline(self, script: str, hosts: int, procs: int) -> float:
        """The hosts get the agent and the code each time, and remember nothing."""
        names = ",".join(host.name for host in self.site.hosts[:hosts])
        options = ["--on=ssh", "-o", f"hosts={names}", "-o", f"config={self.site.config}"]
        options += [f"--procs={procs}", f"--code={WORKLOADS}", f"--env=STEP_LOG={self._log}"]
        paceline = [*self.site.laptop.enter, str(BIN / "paceline")]
        try:
            command = [*paceline, "run", "--name=timed", *options, str(WORKLOADS / script)]
            with self._timed([command], hosts * procs) as seconds:
                if script == "nothing.py":
                    self.laptop_seconds[hosts].append(self._last_cpu)
                removal = [*paceline, "rm", "--force", "timed"]
                subprocess.run(removal, env=os.environ | self._env, check=True, capture_output=True)
                return seconds
        finally:
            self._clear(hosts)

    def torchrun(self, script: str, hosts: int, procs: int) -> float:
        """The code is on the hosts already, and the user knows their address and interface."""
        variables = [f"{name}={value}" for name, value in FRESH_STORE.items()]
        words = [*variables, "GLOO_SOCKET_IFNAME=fabric", str(BIN / "torchrun")]
        words += [f"--nnodes={hosts}", f"--nproc-per-node={procs}", "--master-addr=10.9.0.1"]
        return self._by_hand([[*words, f"--node-rank={n}", script] for n in range(hosts)], procs)

    def bare_ssh(self, script: str, hosts: int, procs: int) -> float:
        return self._by_hand([[f"RANK={n}", sys.executable, script] for n in range(hosts)], procs)

    def _by_hand(self, commands: list[list[str]], procs: int) -> float:
        ssh = [*self.site.laptop.enter, "ssh", "-F", str(self.site.config)]
        lines = [[*ssh, f"host{n}", f"STEP_LOG={self._log}", *x] for n, x in enumerate(commands)]
        try:
            with self._timed(lines, len(commands) * procs) as seconds:
                return seconds
        finally:
            self._clear(len(commands))

    @contextlib.contextmanager
    def _timed(self, commands: list[list[str]], workers: int) -> Iterator[float]:
        steps, began = Steps(self._log), time.monotonic()
        with contextlib.ExitStack() as stack:
            output = self._folder / "output"
            started = [stack.enter_context(launched(x, self._env, output)) for x in commands]
            seconds = steps.first_by_new_workers(workers)[0] - began
            self._last_cpu = sum(sum(x.cpu_times()[:2]) for x in family(started[0]))
            yield seconds

    def _clear(self, hosts: int) -> None:
        for host in self.site.hosts[:hosts]:
            host.power_off()
            host.boot()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        pairs = {
            f"ddp.py on {FEW} hosts: ssh and torchrun, then Paceline": [
                (launch, "ddp.py", FEW, 2) for launch in (lab.torchrun, lab.paceline)
            ],
            f"nothing.py with Paceline: {FEW} hosts, then {MANY}": [
                (lab.paceline, "nothing.py", hosts, 1) for hosts in (FEW, MANY)
            ],
            f"nothing.py with ssh alone: {FEW} hosts, then {MANY}": [
                (lab.bare_ssh, "nothing.py", hosts, 1) for hosts in (FEW, MANY)
            ],
        }
        print("| Command to first step | First | Second | Ratio |\n| --- | --- | --- | --- |")
        try:
            for title, pair in pairs.items():
                times = [[launch(*how) for launch, *how in pair] for _ in range(rounds)]
                first, second = map(list, zip(*times, strict=True))
                ratio = statistics.median(second) / statistics.median(first)
                cells = [title, spread(first, " s"), spread(second, " s"), f"{ratio:.2f}x"]
                print(f"| {' | '.join(cells)} |", flush=True)
        finally:
            lab.site.close()
        for hosts, spent in lab.laptop_seconds.items():
            print(f"\nCPU time of the submitting machine for {hosts} hosts: {spread(spent, ' s')}")


if __name__ == "__main__":
    main()
