"""What a kill costs under Paceline and its peers, at the same seeded moments. Prints Markdown."""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from harness import BIN, FRESH_STORE, WORKLOADS, Steps, family, kill_tree, launched, spread
from host_memory import HostMemory
from paceline.agent.system.network import free_port
from paceline.runs.restart_phases import PHASES

SAVE_EVERY = 10
TITLES = {
    "paceline": "Paceline",
    "torchrun": "torchrun, as people run it",
    "forking": "torchrun at its best",
    "nvidia": "NVIDIA's in-process restart",
}
NVIDIA_PACKAGES = Path(sys.prefix, "peers")
QUICK_RENDEZVOUS = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
SPARE_WARMS_UP = 8
"""Seconds."""


class Case(NamedTuple):
    ours: str
    """A workload and its arguments."""
    theirs: str
    imports: str
    """All that the workload imports, also lazily, for the torchrun that forks."""
    gap: int
    """The fewest steps between two kills."""


_MODELS = "torch._dynamo, transformers.models.gpt2.modeling_gpt2"
_MODELS += ", transformers.models.llama.modeling_llama, transformers.models.auto.modeling_auto"
_CHECKPOINT = "paceline.train._checkpoint"
# A workload, with a place for the model's name, and its other imports.
_LOOPS = {
    "trainer": (
        "lm_trainer.py {}",
        "transformers.trainer, deepspeed, torchdata.stateful_dataloader",
    ),
    "lightning": ("lm_lightning.py {}", "lightning"),
    "checkpoint": ("lm_checkpoint.py {}", _CHECKPOINT),
} | {
    kind: ("lm_checkpoint_sharded.py {} " + kind, f"deepspeed, {_CHECKPOINT}")
    for kind in ("zero2", "zero3", "fsdp")
}
CASES = {"mlp": Case("mlp_checkpoint.py", "mlp_saving.py", "torch._dynamo", 25)} | {
    f"{model}-{loop}": Case(*[workload.format(model)] * 2, f"{_MODELS}, {imports}", gap)
    for model, gap in {"gpt2": 6, "llama": 10, "mini": 15}.items()
    for loop, (workload, imports) in _LOOPS.items()
}


class Kill(NamedTuple):
    step: float
    """It comes after this many steps, so within the next."""
    rank: int


class Cost(NamedTuple):
    killed_at: float
    to_a_new_step: float
    delay: float
    """How much later that step ended than it would have."""
    steps_again: int
    """Whole steps, so not the one that was cut off."""


class Outcome(NamedTuple):
    costs: list[Cost]
    step_time: float
    training_memory: float
    restart_memory: float
    weights: list[str]


def schedules(options: argparse.Namespace, gap: int) -> list[list[Kill]]:
    """One for each round. The kills cover the time between two saves evenly, and every rank."""
    chance, count = random.Random(options.seed), options.rounds * options.kills
    phases = [(n + chance.random()) / count * SAVE_EVERY for n in range(count)]
    chance.shuffle(phases)
    ranks, found = itertools.cycle(reversed(range(options.workers))), []
    for _ in range(options.rounds):
        kills, earliest = [], float(max(gap, SAVE_EVERY))
        for _ in range(options.kills):
            kills.append(Kill(earliest + (phases.pop() - earliest) % SAVE_EVERY, next(ranks)))
            earliest = kills[-1].step + gap
        found.append(kills)
    return found


def command(launcher: str, case: Case, options: argparse.Namespace) -> list[str]:
    if launcher == "nvidia":
        script = str(WORKLOADS / "mlp_in_process.py")
        return [sys.executable, script, str(options.workers), str(options.kills)]
    flags = ["--max-restarts=99", "--standalone", f"--nproc-per-node={options.workers}"]
    if options.nodes:
        flags[1:] = [f"--nnodes={options.workers}", "--rdzv-backend=c10d"]
        flags += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
        flags += [] if launcher == "paceline" else [f"--rdzv-conf={QUICK_RENDEZVOUS}"]
    script, *arguments = (case.ours if launcher == "paceline" else case.theirs).split()
    rest = [*flags, str(WORKLOADS / script), *arguments]
    if launcher == "paceline":
        resume = [] if "checkpoint" in script else ["--resume"]
        return [str(BIN / "paceline"), "torchrun", *resume, *rest]
    if launcher == "torchrun":
        return [str(BIN / "torchrun"), *rest]
    main = f"import {case.imports}; from torch.distributed.run import main; main()"
    forking = ["--monitor-interval=0.01", "--start-method=fork", "--run-path"]
    return [sys.executable, "-c", main, *forking, *rest]


def environment(launcher: str, home: Path) -> dict[str, str]:
    own = {
        "paceline": {"PACELINE_HOME": str(home), "SAVE_EVERY": "0"},
        "forking": {"PYTHONPATH": str(WORKLOADS)},
        "nvidia": {"PYTHONPATH": str(NVIDIA_PACKAGES), "TORCH_CPP_LOG_LEVEL": "error"},
    }
    common = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "SAVE_EVERY": str(SAVE_EVERY)}
    return FRESH_STORE | common | own.get(launcher, {})


class Job:
    """One launch, on one node or on a node for each worker."""

    def __init__(self, steps: Steps, start_a_node: Callable[[], psutil.Popen]) -> None:
        self.steps = steps
        self.nodes: list[psutil.Popen] = []
        self._start_a_node = start_a_node

    def add_a_node(self) -> None:
        self.nodes.append(self._start_a_node())

    def step_time(self) -> float:
        moments = [moment for rank, _, moment in self.steps.seen if rank == 0]
        return statistics.median(b - a for a, b in itertools.pairwise(moments))

    def wait_until(self, step: float) -> None:
        """From two steps before, since the log is read only now and then."""
        earlier = int(step) - 2
        due = self.steps.wait_for(earlier) + (step - earlier) * self.step_time()
        time.sleep(max(due - time.monotonic(), 0))
        self.steps.refresh()

    def kill_a_worker(self, rank: int) -> float:
        pid = next(pid for own, pid, _ in reversed(self.steps.seen) if own == rank)
        killed_at = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        return killed_at

    def kill_a_node(self) -> float:
        """Never the first, which torchrun cannot lose."""
        workers = {pid for _, pid, _ in self.steps.seen}
        node = next(x for x in self.nodes[1:] if workers & {y.pid for y in family(x)})
        self.nodes.remove(node)
        killed_at = time.monotonic()
        kill_tree(node)
        return killed_at

    def final_weights(self, workers: int) -> list[str]:
        path, deadline = self.steps.path.with_name("weights"), time.monotonic() + 60
        while not path.exists() or path.read_text().count("\n") < workers:
            if time.monotonic() > deadline:
                raise TimeoutError(path.with_name("output").read_text()[-3000:])
            time.sleep(0.05)
        return sorted(path.read_text().splitlines())


@contextlib.contextmanager
def job_of(line: list[str], env: dict[str, str], nodes: int, length: int) -> Iterator[Job]:
    # /tmp may be in memory, where checkpoints would count as the job's memory.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(name))
        steps = Steps(Path(name, "steps"))
        env = env | {"STEP_LOG": str(steps.path), "STEPS": str(length)}
        job = Job(steps, lambda: stack.enter_context(launched(line, env, Path(name, "output"))))
        job.add_a_node()
        for _ in range(nodes - 1):
            wait_for_the_rendezvous(line)
            job.add_a_node()
        yield job


def wait_for_the_rendezvous(line: list[str]) -> None:
    """So that the node which was started first is the one that serves it."""
    port = int(next(x for x in line if x.startswith("--rdzv-endpoint")).rpartition(":")[2])
    deadline = time.monotonic() + 60
    while not any(x.laddr.port == port and x.status == "LISTEN" for x in psutil.net_connections()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing listens on port {port}")
        time.sleep(0.1)


def cost_of(steps: Steps, killed_at: float, step_time: float) -> Cost:
    """A worker that outlives the restart, as NVIDIA's do, belongs to both attempts."""
    rows = [(pid, moment, n) for (_, pid, moment), n in zip(steps.seen, steps.numbers, strict=True)]
    old = {pid for pid, moment, _ in rows if moment < killed_at}
    resumed_at, first = next((moment, n) for pid, moment, n in rows if pid not in old)
    gone = old - {pid for pid, moment, _ in rows if moment > resumed_at}
    reached = max(first - 1, *(n for pid, _, n in rows if pid in gone))
    last, new = (steps.wait_for(n) for n in (reached, reached + 1))
    return Cost(killed_at, new - killed_at, new - last - step_time, reached - first + 1)


def measure(
    launcher: str, case: Case, kills: list[Kill], length: int, options: argparse.Namespace
) -> Outcome:
    line, env = command(launcher, case, options), environment(launcher, options.home)
    nodes, moments = options.workers if options.nodes else 1, []
    with HostMemory() as memory, job_of(line, env, nodes, length) as job:
        began = job.steps.wait_for(1)
        for kill in kills:
            if options.nodes:
                job.add_a_node()
            job.wait_until(kill.step)
            moments.append(job.kill_a_node() if options.nodes else job.kill_a_worker(kill.rank))
            job.steps.wait_for(max(job.steps.numbers) + 2)
        ended = job.steps.wait_for(length)
        weights, step_time = job.final_weights(options.workers), job.step_time()
        costs = [cost_of(job.steps, moment, step_time) for moment in moments]
    restarts = [(x.killed_at, x.killed_at + x.to_a_new_step) for x in costs]
    edges = [began, *itertools.chain(*restarts), ended]
    trainings = list(zip(edges[::2], edges[1::2], strict=True))
    return Outcome(costs, step_time, memory.peak(trainings), memory.peak(restarts), weights)


def learn_the_imports(case: Case, options: argparse.Namespace) -> float:
    """As a job has that has run for a minute. Return the time of a step."""
    line, env = command("paceline", case, options), environment("paceline", options.home)
    with job_of(line, env, options.workers if options.nodes else 1, 3) as job:
        job.steps.wait_for(3)
        psutil.wait_procs(job.nodes, timeout=60)
        return job.step_time()


def print_table(outcomes: dict[str, list[Outcome]], unbroken: list[str] | None) -> None:
    print(
        "| | From a kill to the next new step | That step's delay | Steps taken again "
        "| Kills with none | A step | Peak memory in training, and in a restart | Same weights |"
    )
    print("| --- " * 8 + "|")
    for launcher, rounds in outcomes.items():
        costs = [cost for outcome in rounds for cost in outcome.costs]
        again = [cost.steps_again for cost in costs]
        is_exact = all(x.weights == unbroken for x in rounds)
        cells = [
            TITLES[launcher],
            spread([cost.to_a_new_step for cost in costs], " s"),
            spread([cost.delay for cost in costs], " s"),
            f"{statistics.median(again):g} ({min(again)}-{max(again)})",
            f"{again.count(0)} of {len(again)}",
            f"{statistics.median(x.step_time for x in rounds):.3f} s",
            f"{max(x.training_memory for x in rounds):,.0f} MB, "
            f"{max(x.restart_memory for x in rounds):,.0f} MB",
            "Not checked" if unbroken is None else "Yes" if is_exact else "No",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_phases(home: Path) -> None:
    """As Paceline's own reports have them."""

    def ask(*words: str) -> Any:
        env = os.environ | environment("paceline", home)
        return json.loads(subprocess.check_output([BIN / "paceline", *words, "--json"], env=env))

    restarts = [x for run in ask("ls") for x in ask("report", run["id"])["restart_phases"]]
    print("\n| Phase | Time |\n| --- | --- |")
    for name, words in PHASES.items():
        print(f"| {words} | {spread([x[name] for x in restarts if x[name] is not None], ' s')} |")


def compare(case: Case, launchers: list[str], options: argparse.Namespace) -> None:
    gap = options.gap or case.gap
    if "paceline" in launchers:
        step_time = learn_the_imports(case, options)
        gap += round(SPARE_WARMS_UP / step_time) if options.nodes and not options.gap else 0
    rounds = schedules(options, gap)
    length = int(max(kills[-1].step for kills in rounds)) + 4
    outcomes = defaultdict(list)
    for number, kills in enumerate(rounds):
        for launcher in launchers[:: -1 if number % 2 else 1]:
            outcomes[launcher].append(measure(launcher, case, kills, length, options))
            print(launcher, *outcomes[launcher][-1].costs, sep="\n  ", file=sys.stderr)
    unbroken = None
    if options.weights:
        plain = command("torchrun", case, options)
        env = environment("torchrun", options.home) | {"SAVE_EVERY": "0"}
        with job_of(plain, env, options.workers if options.nodes else 1, length) as job:
            job.steps.wait_for(length)
            unbroken = job.final_weights(options.workers)
    print_table(outcomes, unbroken)
    if "paceline" in launchers:
        print_phases(options.home)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--launchers", nargs="+", choices=TITLES, help="default: all that can")
    parser.add_argument("--rounds", type=int, default=1, help="launches of each launcher")
    parser.add_argument("--kills", type=int, default=4, help="in each launch")
    parser.add_argument("--gap", type=int, help="the fewest steps between two kills")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--nodes", action="store_true", help="kill a node, while a spare stands by")
    parser.add_argument(
        "--weights",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="compare the final weights with those of an unbroken run",
    )
    parser.add_argument("--seed", type=int, default=int(os.environ.get("SEED", 0)))
    options = parser.parse_args()
    able = [x for x in TITLES if x != "nvidia" or (options.case == "mlp" and not options.nodes)]
    launchers = options.launchers or able
    if "nvidia" in launchers and not ("nvidia" in able and NVIDIA_PACKAGES.exists()):
        parser.error("nvidia runs only mlp, on one node, and after `make .venv/peers.done`")
    with tempfile.TemporaryDirectory() as home:
        options.home = Path(home)
        compare(CASES[options.case], launchers, options)


if __name__ == "__main__":
    main()
