"""Fails in all attempts but the last, which prints: flood.py MEGABYTES LONGEST_LINE ATTEMPTS."""

import os
import sys

from paceline.train import metric

megabytes, line, attempts = map(int, sys.argv[1:])
attempt = int(os.environ["PACELINE_ATTEMPT"])
for _ in range(3):
    metric(loss=1 / (attempt + 1))
if attempt + 1 < attempts:
    raise ValueError(f"bad batch {attempt}")
for _ in range(megabytes - line):
    sys.stdout.buffer.write((b"x" * 99 + b"\n") * 10_000)
for _ in range(line):
    sys.stdout.buffer.write(b"y" * 1_000_000)
print()
