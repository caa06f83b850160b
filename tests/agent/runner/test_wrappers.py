"""An exception is still the cause when a wrapper has turned it into an exit."""

import signal

import psutil
import pytest

from paceline.agent.decisions import printed_errors
from paceline.agent.formats.records import TRACEBACK_HEADING
from paceline.agent.formats.reports import FailureKind, FailureReport

TRAIN = """
import logging, sys
import torch, torch.distributed as dist

def train(*_):
    dist.init_process_group("gloo")
    try:
        for step in range(10):
            if step == 5 and dist.get_rank() == 1:
                raise ValueError("bad batch")
            dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()
"""


@pytest.mark.slow
def test_hydra(box):
    box.script(TRAIN + "import hydra\nhydra.main(version_base=None)(train)()")
    result = box.run("--procs", 2, "train.py", code=1)
    why = box.json("why")
    assert (why["kind"], why["rank"], why["message"]) == ("exception", 1, "ValueError: bad batch")
    assert 'train.py", line 9, in train' in why["traceback"]
    assert "rank 1 raised ValueError: bad batch" in result.err


@pytest.mark.slow
def test_a_main_that_logs_the_exception_and_returns_1(box):
    main = """
def main():
    try:
        train()
    except Exception:
        logging.exception("training failed")
        return 1
sys.exit(main())
"""
    box.script(TRAIN + main)
    box.run("--procs", 2, "train.py", code=1)
    why = box.json("why")
    assert (why["kind"], why["rank"]) == ("exit", 1)
    assert why["message"] == "exited with 1, just after it printed ValueError: bad batch"
    assert 'train.py", line 9, in train' in why["traceback"]


CLICK = "import click\n@click.command()\ndef main():\n    {}\nmain()"
ABSL = "from absl import app\ndef main(_):\n    raise app.UsageError('no data')\napp.run(main)"
HANDLER = "import sys\ntry:\n    raise KeyError('lr')\nexcept KeyError:\n    {}"


@pytest.mark.parametrize(
    ("source", "message", "code"),
    [
        (CLICK.format("raise click.UsageError('no data')"), "UsageError: no data", 2),
        (ABSL, "UsageError: no data", 1),
        (HANDLER.format("sys.exit(4)"), "KeyError: 'lr'", 4),
        (HANDLER.format("raise SystemExit('giving up') from None"), "KeyError: 'lr'", 1),
    ],
    ids=["click", "absl", "plain", "silenced"],
)
def test_other_wrappers_keep_their_exit_status(box, source, message, code):
    box.script(source)
    box.run("train.py", code=code)
    why = box.json("why")
    assert (why["kind"], why["message"]) == ("exception", message)
    assert 'train.py", line ' in why["traceback"] and "paceline" not in why["traceback"]


@pytest.mark.parametrize(
    "source",
    [
        HANDLER.format("import traceback; traceback.print_exc()\nsys.exit(3)"),
        HANDLER.format("from paceline.train import metric; metric(loss=1); sys.exit(3)"),
        CLICK.format("click.get_current_context().exit(3)"),
    ],
    ids=["after-the-block", "trained-in-the-block", "clicks-own-exit"],
)
def test_a_deliberate_exit_is_blamed_on_no_exception(box, source):
    box.script(source)
    box.run("train.py", code=3)
    why = box.json("why")
    assert (why["kind"], why["message"]) == ("exit", "exited with 3")


def test_sigterm_may_find_the_script_in_an_except_block(box):
    handler = "import helpers, signal\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(3))\n"
    box.script(handler + HANDLER.format("helpers.mark('waiting'); helpers.forever()"))
    launcher = box.start("train.py")
    psutil.Process(box.marked("waiting")).send_signal(signal.SIGTERM)
    launcher.finish(3)
    assert box.json("why")["message"] == "exited with 3"


def test_only_a_fresh_traceback_explains_an_exit():
    report = FailureReport(FailureKind.EXIT, message="exited with 1")
    error = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer"
    stderr = f'{TRACEBACK_HEADING}\n  File "train.py", line 1, in <module>\n{error}\n'
    assert printed_errors.explain(report, stderr, age=0.1).consequence
    assert printed_errors.explain(report, stderr, age=5) == report


@pytest.mark.slow
def test_a_data_loaders_own_fork_error_is_not_blamed_on_the_warm_start(box):
    box.script("""
        from torch.utils.data import DataLoader
        def collate(batch):
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        list(DataLoader([1], num_workers=1, collate_fn=collate))
    """)
    result = box.run("train.py", code=1)
    assert box.json("status")["warm"] and "redoing" not in result.err
    assert "Cannot re-initialize CUDA" in box.json("why")["message"]


def test_what_a_sigchld_handler_raises_in_a_finaliser_shows_no_frame_of_ours(box):
    """As torch's does, if a loader's process dies just then."""
    box.script("""
        import signal
        def handler(*_):
            raise RuntimeError("a loader has died")
        class Temporary:
            def __del__(self):
                signal.raise_signal(signal.SIGCHLD)
        signal.signal(signal.SIGCHLD, handler)
        Temporary()
    """)
    said = box.run("train.py").err
    assert "in handler" in said and "a loader has died" in said and "sigterm.py" not in said
