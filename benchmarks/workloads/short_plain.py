import argparse

import numpy as np

from paceline.train import metric

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int)
width = parser.parse_args().width
values = np.random.default_rng(0).normal(size=(width, width))
for _ in range(300):
    values = np.tanh(values @ values.T)
    metric(mean=values.mean())
