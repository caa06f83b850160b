"""What the copies of shards save after a death, and what they cost otherwise. Prints Markdown.

Two ranks train on two nodes, which copy to each other. The cost is that beside the same two ranks
on one node, which take snapshots but make no copies. Both jobs run at once, as in throughput.py.
"""

import argparse
import contextlib
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil

from harness import BIN, WORKLOADS, Steps, family, kill_tree, launched
from paceline.agent.system.network import free_port
from throughput import SETTLING, WARM_UP, pin, share_the_cores, steps_at

CASES = {"zero2": "ZeRO 2", "zero3": "ZeRO 3", "fsdp": "FSDP 2"}
_GAP = (8, 16)
"""Steps between two kills."""


class Job:
    def __init__(self, stack: contextlib.ExitStack, workload: list[str], nodes: int) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self.steps = Steps(Path(folder, "steps"))
        line = ["env", "-C", folder, str(BIN / "paceline"), "node", f"--nodes={nodes}"]
        line += [f"--procs={2 // nodes}", f"--coordinator=127.0.0.1:{free_port()}"]
        line += ["--max-restarts=99", "--output-dir=out"]
        env = {"STEP_LOG": str(self.steps.path), "PACELINE_HOME": folder, "OMP_NUM_THREADS": "1"}

        def start(node_rank: int) -> psutil.Popen:
            command = [*line, f"--node-rank={node_rank}", *workload]
            return stack.enter_context(launched(command, env, Path(folder, "output")))

        self.start_a_node = start
        self.nodes = [start(node_rank) for node_rank in range(nodes)]

    def memory(self) -> float:
        """That of its snapshots and copies, in MB. Every process of a node has the same file."""
        sizes = {}
        for process in (x for node in self.nodes for x in family(node)):
            with contextlib.suppress(OSError):
                for path in Path(f"/proc/{process.pid}/fd").iterdir():
                    if "paceline-snapshots" in os.readlink(path):
                        sizes[path.stat().st_ino] = path.stat().st_blocks * 512
        return sum(sizes.values()) / 1e6

    def steps_again(self, after: float, kills_the_node: bool) -> int:
        """`after`: that many further steps. The step that was cut off does not count."""
        steps = self.steps
        due = max(steps.numbers) + int(after)
        before, last = steps.wait_for(due - 1), steps.wait_for(due)
        time.sleep(max(last + after % 1 * (last - before) - time.monotonic(), 0))
        if kills_the_node:
            kill_tree(self.nodes[1])
            self.nodes[1] = self.start_a_node(1)
        else:
            os.kill(next(pid for rank, pid, _ in steps.seen[::-1] if rank == 1), signal.SIGKILL)
        new = steps.first_by_new_workers(2)[1].values()
        first = next(at for at, (_, pid, _) in enumerate(steps.seen) if pid in new)
        return max(steps.numbers[:first]) - steps.numbers[first] + 1


def costs(alone: Job, copying: Job, seconds: float) -> str:
    jobs = (alone, copying)
    for job in jobs:
        job.steps.wait_for(WARM_UP)
    share_the_cores([job.nodes for job in jobs], SETTLING)
    began = time.monotonic()
    share_the_cores([job.nodes for job in jobs], seconds)
    ended, rates = time.monotonic(), []
    for job in jobs:
        job.steps.refresh()
        job.steps.wait_for(job.steps.numbers[-1] + 2)
        rates.append(steps_at(job.steps, ended) - steps_at(job.steps, began))
    return f"{rates[1] / rates[0]:.3f}x | {alone.memory():.0f} MB | {copying.memory():.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--model", default="mini", help="of workloads/lm.py")
    parser.add_argument("--kills", type=int, default=5, help="of each kind")
    parser.add_argument("--seconds", type=float, default=60, help="for the throughput")
    options = parser.parse_args()
    print(
        "| | Steps again after a worker's death | After a node's | Throughput with copies "
        "| Snapshots | With copies |\n" + "| --- " * 6 + "|"
    )
    for case in options.cases:
        workload = [str(WORKLOADS / "lm_checkpoint_sharded.py"), options.model, case]
        chance = random.Random(0)
        with contextlib.ExitStack() as stack:
            copying = Job(stack, workload, nodes=2)
            with contextlib.ExitStack() as inner:
                cost = costs(Job(inner, workload, nodes=1), copying, options.seconds)
            pin([x for node in copying.nodes for x in family(node)], list(os.sched_getaffinity(0)))
            copying.steps.refresh()
            lost = [
                [copying.steps_again(chance.uniform(*_GAP), node) for _ in range(options.kills)]
                for node in (False, True)
            ]
        again = " | ".join(", ".join(map(str, counts)) for counts in lost)
        print(f"| {CASES[case]} | {again} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
