"""How a workload of kills.py learns its length, and tells of its steps and its final weights."""

import hashlib
import os
import time

STEPS = int(os.environ.get("STEPS", 10**6))
SAVE_EVERY = int(os.environ.get("SAVE_EVERY", 0))
FOLDER = os.path.dirname(os.environ["STEP_LOG"])


def log_step(number):
    with open(os.environ["STEP_LOG"], "a") as log:
        log.write(f"{os.environ['RANK']} {os.getpid()} {time.monotonic()} {number}\n")


def log_weights(tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().float().contiguous().numpy())
    with open(os.path.join(FOLDER, "weights"), "a") as file:
        file.write(f"{os.environ['RANK']} {digest.hexdigest()}\n")
