"""An agent whose launcher or guard is killed still puts its snapshots on disk."""

import os
import signal

import psutil
import pytest

from support.sandbox import is_alive, wait_for

STUBBORN = """
    import helpers, signal, torch
    from paceline.train import Checkpoint
    checkpoint = Checkpoint(model=torch.nn.Linear(1, 1))
    print("from", checkpoint.steps)
    if not checkpoint.steps:
        while checkpoint.steps < 5:
            checkpoint.step()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        helpers.mark("ready")
        helpers.forever()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "victim"), [("run", "guard"), ("run", "launcher"), ("node", "launcher")]
)
def test_the_next_run_goes_on_from_its_snapshot(box, command, victim):
    box.script(STUBBORN)
    line = (command, "--max-restarts", 3, "--output-dir", "out", "train.py")
    launcher = box.start(*line[1:]) if command == "run" else box.node(*line[1:])
    worker = box.marked("ready")
    guard = psutil.Process(launcher.pid).children()[0]
    os.kill(guard.pid if victim == "guard" else launcher.pid, signal.SIGKILL)
    wait_for(lambda: not box.processes())
    assert not is_alive(worker) and list(box.work.glob("out/**/*.snapshot"))
    assert "from 0" not in box.paceline(*line).out
