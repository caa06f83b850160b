"""Steps a second under fast_ddp, beside PyTorch's DDP with its defaults. Prints Markdown."""

import os
import subprocess
import sys
import tempfile
import time

from harness import BIN, spread

WORKERS, ROUNDS, SECONDS = 2, 25, 0.3
MODELS = {"100 layers of 32 x 32": (100, 32, 32), "12 layers of 1024 x 1024": (12, 1024, 64)}


def rate(model, optimizer, inputs, steps: int) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return steps / (time.perf_counter() - began)


def work() -> None:
    """Both in the same workers, taking turns."""
    import torch

    from paceline.train import distribute

    for title, (depth, width, batch) in MODELS.items():
        plain = [
            torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth)))
            for _ in range(2)
        ]
        for layer in (layer for model in plain for layer in model):
            torch.nn.init.orthogonal_(layer.weight)  # vanishing gradients would be slow denormals
        ours = distribute(plain[0])
        pair = [torch.nn.parallel.DistributedDataParallel(plain[1]), ours]
        inputs = torch.randn(batch, width)
        trials = [(model, torch.optim.SGD(model.parameters(), 1e-5), inputs) for model in pair]
        steps = torch.tensor(max(3, int(min(rate(*trial, 5) for trial in trials) * SECONDS)))
        torch.distributed.broadcast(steps, 0)
        rounds = [[rate(*trial, int(steps)) for trial in trials] for _ in range(ROUNDS)]
        cells = [spread(list(rates), "") for rates in zip(*rounds, strict=True)]
        print(f"| {title} | {' | '.join(cells)} | {spread([b / a for a, b in rounds], 'x')} |")


def main() -> None:
    print("| Steps a second | DDP | `fast_ddp` | Ratio |\n| --- | --- | --- | --- |")
    options = [f"--procs={WORKERS}", "--strategy=fast_ddp", "--show-ranks=0"]
    with tempfile.TemporaryDirectory() as home:
        command = [BIN / "paceline", "run", *options, __file__, "work"]
        env = {**os.environ, "PACELINE_HOME": home}
        print(subprocess.check_output(command, env=env, text=True).replace("[0] ", ""), end="")


if __name__ == "__main__":
    work() if sys.argv[1:] else main()
