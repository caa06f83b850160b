"""Classify small images with DistributedDataParallel.

A plain torchrun script. It saves after each epoch and resumes from its own checkpoint, and a
resumed run ends with the very weights of an uninterrupted one.
"""

import argparse
import gzip
import hashlib
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Split = tuple[Tensor, Tensor]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="folder of MNIST-format files (default: digits)")
    parser.add_argument("--epochs", type=int, help="default: 40, or 4 with --data")
    parser.add_argument("--batch-size", type=int, default=128, help="over all workers")
    parser.add_argument("--lr", type=float, default=0.005)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--output",
        type=Path,
        default=os.environ.get("PACELINE_OUTPUT_DIR", "outputs"),
        help="folder for checkpoint.pt and model.pt",
    )
    args = parser.parse_args()
    args.epochs = args.epochs or (4 if args.data else 40)
    return args


def read_idx(folder: Path, name: str) -> Tensor:
    """Read one MNIST-format array, gzipped or not."""
    if (folder / name).exists():
        raw = (folder / name).read_bytes()
    elif (folder / f"{name}.gz").exists():
        raw = gzip.decompress((folder / f"{name}.gz").read_bytes())
    else:
        raise SystemExit(f"{folder} has no {name} or {name}.gz")
    dimensions = raw[3]
    shape = np.frombuffer(raw, ">u4", count=dimensions, offset=4)
    return torch.tensor(np.frombuffer(raw, "u1", offset=4 + 4 * dimensions).reshape(shape))


def load_data(folder: Path | None) -> tuple[Split, Split]:
    """Return the training and the held-out (pixels, labels)."""
    if folder:
        train, test = (
            (
                read_idx(folder, f"{part}-images-idx3-ubyte").flatten(1) / 255,
                read_idx(folder, f"{part}-labels-idx1-ubyte").long(),
            )
            for part in ("train", "t10k")
        )
        return train, test
    digits = load_digits()
    pixels = torch.tensor(digits.data / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return (pixels[~held_out], labels[~held_out]), (pixels[held_out], labels[held_out])


def save(state: object, path: Path) -> None:
    """Write, then rename: a kill at any moment leaves the last whole file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    torch.save(state, partial)
    partial.replace(path)


def fingerprint(model: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]


def main() -> None:
    args = parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)

    (pixels, labels), (test_pixels, test_labels) = load_data(args.data)
    pixels, labels = pixels.to(device), labels.to(device)
    steps = len(labels) // args.batch_size

    torch.manual_seed(args.seed)
    model = nn.Sequential(
        nn.Linear(pixels.shape[1], 256),
        nn.ReLU(),
        nn.Linear(256, 128),
        nn.ReLU(),
        nn.Linear(128, int(labels.max()) + 1),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, args.lr, total_steps=args.epochs * steps
    )
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}

    # Only now: what the optimiser imports would keep the group alive for good, and a thread of
    # gloo's that is still at work as Python ends aborts the process.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

    checkpoint, first_epoch = args.output / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        first_epoch = state["epochs"]
        if rank == 0:
            print(f"resumed after epoch {first_epoch}")

    parallel = DistributedDataParallel(model)
    # DDP reorders its gradient buckets after the first backward pass, which changes the order
    # of the sums. A throwaway pass makes a resumed run round exactly as an unbroken one does.
    parallel(pixels[:1]).sum().backward()

    for epoch in range(first_epoch, args.epochs):
        shuffle = torch.Generator().manual_seed(args.seed * 100_003 + epoch)
        order = torch.randperm(len(labels), generator=shuffle)
        for batch in order.split(args.batch_size)[:steps]:
            mine = batch[rank::world]
            loss = nn.functional.cross_entropy(parallel(pixels[mine]), labels[mine])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        if rank == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            save({**state, "epochs": epoch + 1}, checkpoint)
            print(f"epoch {epoch + 1}/{args.epochs} loss {loss.item():.4f}")

    if rank == 0:
        with torch.no_grad():
            guesses = model(test_pixels.to(device)).argmax(1).cpu()
        save(model.state_dict(), args.output / "model.pt")
        print(f"held-out accuracy {(guesses == test_labels).float().mean():.4f}")
    print(f"weights {fingerprint(model)}")
    dist.barrier()
    # If DDP held the group's last reference, it would wait for gloo's threads with the GIL held.
    del parallel
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
