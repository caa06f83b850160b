"""A worker's crash beside a pod's replacement. Run it under tests/testbeds/with-kubernetes.sh."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import BIN, WORKLOADS, Steps, spread

NODES = 2


def gap_until_training(steps: Steps, old: int) -> tuple[float, dict[int, int]]:
    """From the last step of rank 0's old worker to its new one's first. Pids repeat across pods."""
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        time.sleep(0.5)
        steps.refresh()
        pids = {rank: pid for rank, pid, _ in steps.seen}
        if pids[0] != old:
            last = max(at for rank, pid, at in steps.seen if (rank, pid) == (0, old))
            first = min(at for rank, _, at in steps.seen if rank == 0 and at > last)
            time.sleep(0.5)
            steps.refresh()
            return first - last, {rank: pid for rank, pid, _ in steps.seen}
    raise TimeoutError("training did not go on")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "PACELINE_HOME": folder}

        def call(*command: object) -> str:
            words = [Path(os.environ["PACELINE_TEST_KUBERNETES"], "run"), *map(str, command)]
            return subprocess.run(words, env=env, check=True, capture_output=True, text=True).stdout

        steps = Steps(Path(folder, "steps"))
        options = ["--on=kubernetes", "--image=localhost/host:1", f"--python={sys.executable}"]
        options += [f"--nodes={NODES}", "--max-restarts=99", f"--code={WORKLOADS}"]
        options += [f"--mount={folder}:{folder}", f"--env=STEP_LOG={steps.path}"]
        options += ["--env=OMP_NUM_THREADS=1", "--detach", str(WORKLOADS / "ddp.py")]
        id = call(BIN / "paceline", "run", *options).strip()
        times: dict[str, list[float]] = {"A worker is killed": [], "Its pod is deleted": []}
        try:
            pids = steps.first_by_new_workers(NODES)[1]
            for fault in [*times] * rounds:
                time.sleep(3)
                second = "batch.kubernetes.io/job-completion-index=1"
                listed = call("kubectl", "get", "pods", f"--selector={second}", "-ojson")
                (pod,) = (
                    p for p in json.loads(listed)["items"] if p["status"]["phase"] == "Running"
                )
                name = pod["metadata"]["name"]
                if "worker" in fault:
                    call("kubectl", "exec", name, "--", "sh", "-c", f"kill -9 {pids[1]}")
                else:
                    call("kubectl", "delete", "pod", name, "--wait=false")
                gap, pids = gap_until_training(steps, pids[0])
                times[fault].append(gap)
        finally:
            call(BIN / "paceline", "rm", "--force", id)
    print("| | Gap between steps |\n| --- | --- |")
    for fault, gaps in times.items():
        print(f"| {fault} | {spread(gaps, ' s')} |")


if __name__ == "__main__":
    main()
