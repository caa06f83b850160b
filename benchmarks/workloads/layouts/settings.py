"""It sets up logging, warnings, variables and `sys.path` above its imports."""

import logging
import os
import sys
import warnings

logging.basicConfig(level=logging.INFO, handlers=[logging.StreamHandler(sys.stdout)])
warnings.filterwarnings("ignore", category=FutureWarning)
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), "src"))

import torch
from project.loop import train

logging.info("torch %s", torch.__version__)
train()
