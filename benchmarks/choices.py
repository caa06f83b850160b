"""What `paceline compare` finds for the image and caption examples, and how long it takes itself.

Prints Markdown.
"""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from harness import BIN, WORKLOADS, spread

EXAMPLES = Path(__file__).parent.parent / "examples"
GRIDS = (["strategy=ddp,fast_ddp", "compile=false,true"], ["loader-workers=2,16"])
STEPS, TIMINGS = 100, 3


def compare(home: str, varied: list[str], *arguments: object) -> dict:
    command = [BIN / "paceline", "compare", "--json", *(f"--vary={x}" for x in varied), *arguments]
    env = {**os.environ, "PACELINE_HOME": home}
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, check=True)
    return json.loads(done.stdout)


def show(example: str, found: dict) -> None:
    keys = list(found["variants"][0]["settings"])
    print(
        f"\n| {example}: {', '.join(keys)} | Steps a second | 95% interval |\n| --- | --- | --- |"
    )
    for variant in found["variants"]:
        label = ", ".join(variant["settings"].values())
        if variant["failure"]:
            print(f"| {label} | {variant['failure']} | |")
            continue
        low, high = variant["interval"]
        mark = " (best)" * (variant["settings"] == found["best"])
        print(f"| {label} | {variant['mean']:.1f}{mark} | {low:.1f} to {high:.1f} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        print("| Script | Two variants, with the defaults |\n| --- | --- |")
        for script in ("short_plain.py", "short_ddp.py"):
            times = []
            for _ in range(TIMINGS):
                began = time.monotonic()
                compare(home, ["width=32,256"], "--procs=2", WORKLOADS / script)
                times.append(time.monotonic() - began)
            print(f"| {script} | {spread(times, ' s')} |", flush=True)
        for example in ("clip_roberta", "bridgetower"):
            job = ["-f", EXAMPLES / example / "job.yaml", EXAMPLES / example / "train.py"]
            for grid in GRIDS:
                show(example, compare(home, grid, *job, "--steps", STEPS))


if __name__ == "__main__":
    main()
