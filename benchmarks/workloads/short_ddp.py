import argparse

import torch

from paceline.train import distribute

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int)
width = parser.parse_args().width
model = distribute(torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4))))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(100):
    optimizer.zero_grad()
    model(torch.randn(32, width)).sum().backward()
    optimizer.step()
