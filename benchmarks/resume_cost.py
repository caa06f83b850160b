"""What it costs to make a resume right: the identity, the witnesses and the search. In Markdown."""

import json
import subprocess
import tempfile

from harness import BIN, WORKLOADS

MODELS = {
    "GPT-2's 148 tensors, 1 MiB": ("gpt2", 32),
    "GPT-2's 148 tensors, 83 MiB": ("gpt2", 384),
    "The first, with LoRA": ("lora", 32),
    "The second, with LoRA": ("lora", 384),
    "2,000 small tensors": ("small", 2000),
    "20,000 small tensors": ("small", 20000),
}


def measure(kind: str, size: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        line = [BIN / "paceline", "run", "--resume", "--max-restarts", "1", "--output-dir", folder]
        line += [WORKLOADS / "timed_parts.py", kind, str(size), f"{folder}/figures"]
        subprocess.run(line, check=True, capture_output=True)
        with open(f"{folder}/figures") as file:
            return {name: x for row in file for name, x in json.loads(row).items()}


def main() -> None:
    print(
        "| Model | Identity and first search, once | Search and witness, for each snapshot "
        "| Steps between snapshots | Share of a step | Resume |\n" + "| --- " * 6 + "|"
    )
    for title, arguments in MODELS.items():
        x = measure(*arguments)
        share = (x["snapshot"] / x["interval"] + x["step"]) / x["step_time"]
        print(
            f"| {title} | {x['once'] * 1000:.0f} ms | {x['snapshot'] * 1000:.2f} ms "
            f"| {x['interval']} | {share:.2%} | {x['resume']:.2f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
