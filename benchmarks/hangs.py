"""How long the analysis of a hang takes, and what the flight recorder costs. Prints Markdown."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import BIN, FRESH_STORE, WORKLOADS, Steps, launched, spread
from paceline.agent.decisions import blame, diagnosis
from paceline.agent.formats import codec, protocol
from paceline.runs import narration

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.layouts import FAULTS, Layout, simulate

LAYOUT = Layout(data=125, tensor=8, pipeline=10)
WORKERS = 2


def analyse(fault: str) -> str:
    programs = [LAYOUT.program(rank) for rank in range(LAYOUT.size)]
    programs[4321] = LAYOUT.faulty_program(4321, fault, at=6 if fault == "swap" else 9)
    evidence = simulate(LAYOUT, programs)
    sent = [
        codec.encode(protocol.InRound(1, protocol.Snapshots(1, [snapshot], last=True)))
        for snapshot in evidence.snapshots.values()
    ]
    began = time.perf_counter()
    for message in sent:
        protocol.parse_from_node(json.loads(message))
    parsed = time.perf_counter()
    cause = diagnosis.of_a_hang(evidence, 30)
    text = narration.block(blame.describe(cause, 0, evidence.reports.values(), LAYOUT.size))
    ended = time.perf_counter()
    print(text, file=sys.stderr)
    rows = sum(-(-len(line) // 100) for line in text.split("\n"))
    found = "named" if cause.rank == 4321 else f"{len(cause.suspects)} suspects"
    return f"| {fault} | {parsed - began:.2f} s | {ended - parsed:.2f} s | {rows} | {found} |"


def rate(command: list[str], env: dict[str, str], folder: Path, seconds: float) -> float:
    steps = Steps(folder / "steps")
    with launched(command, {**env, "STEP_LOG": str(steps.path)}, folder / "output"):
        steps.first_by_new_workers(WORKERS)
        time.sleep(2)
        return steps.rate(seconds)


def compare(rounds: int, seconds: float) -> None:
    shared = ["--nproc-per-node", str(WORKERS), str(WORKLOADS / "ddp.py")]
    torchrun = [str(BIN / "torchrun"), *shared]
    with tempfile.TemporaryDirectory() as folder:
        launches = {
            "Paceline": ([str(BIN / "paceline"), "run", *shared], {"PACELINE_HOME": folder}),
            "torchrun": (torchrun, FRESH_STORE),
            "torchrun, recorder off": (
                torchrun,
                {**FRESH_STORE, "TORCH_FR_BUFFER_SIZE": "0"},
            ),
        }
        rates: dict[str, list[float]] = {name: [] for name in launches}
        for round in range(rounds):
            for name in list(launches)[:: 1 if round % 2 else -1]:
                rates[name].append(rate(*launches[name], Path(folder), seconds))
    print("\n| | Steps a second | Paceline's, as a share |\n| --- | --- | --- |")
    for name, values in rates.items():
        ratio = statistics.median(rates["Paceline"]) / statistics.median(values)
        print(f"| {name} | {spread(values, '')} | {ratio:.3f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=6)
    arguments = parser.parse_args()
    print("| Fault | Reading the answers | Analysis | Rows of 100 columns | Result |")
    print("| --- | --- | --- | --- | --- |")
    for fault in FAULTS:
        print(analyse(fault), flush=True)
    if arguments.rounds:
        compare(arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()
