"""What the checks for divergence and for drift add to a step of 100 ms. In Markdown."""

import json
import subprocess
import tempfile
from pathlib import Path

from harness import BIN, WORKLOADS


def main() -> None:
    print("| Parameters | Divergence | Drift | Share of a step |\n" + "| --- " * 4 + "|")
    for count in (148, 1000):
        with tempfile.TemporaryDirectory() as folder:
            line = [BIN / "paceline", "run", "--procs", "2", "--output-dir", folder]
            line += [WORKLOADS / "timed_checks.py", str(count), f"{folder}/figures"]
            subprocess.run(line, check=True, capture_output=True)
            x = json.loads(Path(folder, "figures").read_text())
        times = " | ".join(f"{x[name] * 1000:.3f} ms" for name in ("divergence", "drift"))
        print(f"| {count} | {times} | {sum(x.values()) / 0.1:.2%} |", flush=True)


if __name__ == "__main__":
    main()
