"""It notes the time above its imports, and imports a module that torch patches before torch."""

import inspect
import time

born = time.time()

import torch
from src.project.loop import train

print(inspect.signature(train), torch.__version__, time.time() - born)
train()
