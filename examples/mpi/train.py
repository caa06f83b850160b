"""Learn handwritten digits with numpy and mpi4py. A plain mpirun script."""

import hashlib

import numpy as np
from mpi4py import MPI
from sklearn.datasets import load_digits

world = MPI.COMM_WORLD
images, digits = load_digits(return_X_y=True)
features = np.c_[images / 16, np.ones(len(digits))]
test = np.arange(len(digits)) % 5 == 0
inputs = features[~test][world.rank :: world.size]
targets = np.eye(10)[digits[~test]][world.rank :: world.size]

# Softmax regression, by gradient descent with momentum over all ranks' samples.
weights, velocity = np.zeros((2, features.shape[1], 10))
for step in range(1, 301):
    scores = inputs @ weights
    odds = np.exp(scores - scores.max(1, keepdims=True))
    gradient = inputs.T @ (odds / odds.sum(1, keepdims=True) - targets) / (~test).sum()
    world.Allreduce(MPI.IN_PLACE, gradient)
    velocity = 0.9 * velocity + gradient
    weights -= velocity
    if world.rank == 0 and step % 50 == 0:
        print(f"step {step} on {world.size} ranks, gradient norm {np.linalg.norm(gradient):.4f}")

if world.rank == 0:
    print(f"held-out accuracy {np.mean((features[test] @ weights).argmax(1) == digits[test]):.4f}")
print("weights", hashlib.sha256(weights.tobytes()).hexdigest()[:16])
