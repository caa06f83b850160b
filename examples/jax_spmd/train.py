"""Classify small images with JAX: `pmap` over every device of every process, and `psum`.

The global batches are the same for any number of processes and devices.
"""

import argparse
import functools
import gzip
import hashlib
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="folder of MNIST-format files (default: digits)")
parser.add_argument("--epochs", type=int, help="default: 30, or 4 with --data")
parser.add_argument("--batch-size", type=int, default=128, help="over all devices")
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--cpu-devices", type=int, default=2, help="in each process, with no GPU")
parser.add_argument("--output", type=Path, default=os.environ.get("PACELINE_OUTPUT_DIR", "outputs"))
args = parser.parse_args()
epochs = args.epochs or (4 if args.data else 30)


def read(part):
    """Return the pixels as bytes, the labels, and the brightest value."""
    if args.data is None:
        pixels, labels = load_digits(return_X_y=True)
        chosen = (np.arange(len(labels)) % 5 == 0) == (part == "t10k")
        return pixels[chosen], labels[chosen], 16
    arrays = []
    for name, header in ((f"{part}-images-idx3-ubyte", 16), (f"{part}-labels-idx1-ubyte", 8)):
        path = next(args.data.glob(f"{name}*"), None) or parser.error(f"no {name} in {args.data}")
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            arrays.append(np.frombuffer(file.read(), "u1", offset=header))
    return arrays[0].reshape(len(arrays[1]), -1), arrays[1], 255


def predict(params, pixels):
    hidden = jax.nn.relu(pixels @ params["w1"] + params["b1"])
    return hidden @ params["w2"] + params["b2"]


def loss_share(params, pixels, labels):
    """This device's part of the global batch's mean loss."""
    scores = jax.nn.log_softmax(predict(params, pixels))
    return -jnp.take_along_axis(scores, labels[:, None], 1).sum() / args.batch_size


@functools.partial(jax.pmap, axis_name="batch", in_axes=(0, 0, 0, 0, None))
def step(params, velocity, pixels, labels, lr):
    loss, grads = jax.lax.psum(jax.value_and_grad(loss_share)(params, pixels, labels), "batch")
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, grads)
    return jax.tree.map(lambda p, v: p - lr * v, params, velocity), velocity, loss


def from_first_device(tree):
    return jax.tree.map(
        lambda array: np.asarray(array.addressable_data(0)).reshape(array.shape[1:]), tree
    )


jax.config.update("jax_num_cpu_devices", args.cpu_devices)
jax.distributed.initialize()
process, devices = jax.process_index(), jax.local_device_count()
if args.batch_size % jax.device_count():
    parser.error(f"--batch-size must be a multiple of the {jax.device_count()} devices")

# The samples form a table with a column for each place in a batch. A process keeps its columns.
pixels, labels, brightest = read("train")
steps, width = len(labels) // args.batch_size, args.batch_size // jax.process_count()
table = np.arange(steps * args.batch_size).reshape(steps, -1)
mine = slice(process * width, (process + 1) * width)
pixels, labels = np.float32(pixels[table[:, mine]]) / brightest, np.int32(labels[table[:, mine]])

start = np.random.default_rng(0)
params = {"b1": np.zeros(256, "f4"), "b2": np.zeros(10, "f4")}
for name, shape in (("w1", (pixels.shape[-1], 256)), ("w2", (256, 10))):
    params[name] = np.float32(start.normal(0, shape[0] ** -0.5, shape))
velocity, first_epoch = jax.tree.map(np.zeros_like, params), 0
checkpoint = args.output / "checkpoint.npz"
if checkpoint.exists():
    with np.load(checkpoint) as saved:
        params, velocity = ({name: saved[kind + name] for name in params} for kind in ("", "v"))
        first_epoch = int(saved["epochs"])
state = jax.tree.map(lambda array: np.stack([array] * devices), (params, velocity))
if process == 0:
    print(f"{jax.process_count()} processes, {jax.device_count()} devices, epoch {first_epoch}")
    args.output.mkdir(parents=True, exist_ok=True)

for epoch in range(first_epoch, epochs):
    shuffled = np.random.default_rng(epoch).permuted(table // args.batch_size, axis=0)
    for rows in shuffled[:, mine]:
        batch = (x[rows, range(width)].reshape(devices, -1, *x.shape[2:]) for x in (pixels, labels))
        *state, loss = step(*state, *batch, args.lr * (1 - epoch / epochs))
        loss.block_until_ready()  # on a few CPU cores, a long queue of collectives deadlocks
    params, velocity, loss = from_first_device((*state, loss))
    if process == 0:
        partial = args.output / "partial.npz"
        np.savez(partial, epochs=epoch + 1, **params, **{"v" + k: v for k, v in velocity.items()})
        partial.replace(checkpoint)
        print(f"epoch {epoch + 1}/{epochs} loss {loss:.4f}")

if process == 0:
    pixels, labels, brightest = read("t10k")
    guesses = predict(params, np.float32(pixels) / brightest).argmax(1)
    print(f"held-out accuracy {np.mean(guesses == labels):.4f}")
print("weights", hashlib.sha256(b"".join(map(bytes, jax.tree.leaves(params)))).hexdigest()[:16])
