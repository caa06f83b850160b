"""Choosing among a run's lines, the cap on a log's size, and reading a long run's outline."""

import json
import re
import time

import pytest

from paceline.agent.formats import events, records
from paceline.agent.formats.reports import PaceReading
from paceline.agent.logs import files, writer
from paceline.agent.logs.masking import SecretMask
from paceline.agent.system.loop import EventLoop
from paceline.backends.base import Chunk
from paceline.runs import outline
from paceline.runs.history import History
from paceline.runs.run import Run


@pytest.mark.slow
def test_tail_attempt_and_timestamps(box):
    box.script("""
        import helpers
        print("\\n".join(f"{helpers.attempt}.{number}" for number in range(5)))
        helpers.mark(f"{helpers.attempt}-{helpers.rank}")
        helpers.until(f"{helpers.attempt}-0", f"{helpers.attempt}-1")
        raise SystemExit(1 - helpers.attempt)
    """)
    began = time.time()
    box.run("--nodes", 2, "--max-restarts", 1, "train.py")

    def logs(*flags):
        return box.paceline("logs", *flags)

    assert logs("--tail", 2, "--rank", 0).out == "[0] 1.3\n[0] 1.4\n"
    last = logs("--tail", 10)
    assert last.lines(0) == last.lines(1) == [f"1.{number}" for number in range(5)]
    assert "failed" not in last.err and logs("--tail", 0).out == ""
    assert logs("--tail", 99).out == logs().out
    first = logs("--attempt", 0, "--rank", 1)
    assert first.out.split()[1::2] == [f"0.{number}" for number in range(5)]
    assert "attempt 0 failed" in first.err and "attempt 1" not in first.err
    assert re.fullmatch(
        r"[\d-]{10} [\d:]{8}\.\d \[0\] 1\.4\n", logs("--timestamps", "--tail=1", "--rank=0").out
    )
    line = json.loads(logs("--json", "--attempt=0", "--tail=1").out)
    assert (line["text"], line["attempt"]) == ("0.4", 0) and began < line["time"] < time.time()
    assert "had 2 attempts" in box.paceline("logs", "--attempt", 2, code=2).err


def open_log(folder):
    log = writer.Log(EventLoop(), str(folder / "node-0"), None, SecretMask([]))
    log.event(events.NodeStarted(name="a", hardware="b", recaps=True))
    log.event(events.AttemptBegan(attempt=0, restarts=0, max_restarts=0, nodes=1, world_size=1))
    return log


def test_a_long_log_keeps_its_start_and_its_end_and_says_what_was_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_SIZE", 1 << 20)
    log = open_log(tmp_path)
    for number in range(20 * 128):
        log.output("0", records.STDOUT, b"%08d" % number * 1024 + b"\n")
    log.close(events.JobEnded(state="succeeded", exit_code=0, reason=""))
    assert len(list(tmp_path.glob("node-0.log*"))) == files.LATEST_SEGMENTS + 1
    items = list(Run(tmp_path).records())
    text = b"".join(item.data for item in items if isinstance(item, records.Output))
    numbers = [int(line[:8]) for line in text.splitlines()]
    assert numbers == sorted(set(numbers)) and (numbers[0], numbers[-1]) == (0, 20 * 128 - 1)
    dropped = (20 * 128 - len(numbers)) / 128
    (note,) = (item.text for item in items if isinstance(item, events.Note))
    assert note.startswith(f"about {dropped:.0f} MiB of output were dropped")


def test_the_outline_tells_what_all_the_events_do(tmp_path):
    log = open_log(tmp_path)
    for step in range(1, 3000):
        pace = PaceReading(step, 1.0, 1.0 + step, 1.0, [])
        log.event(events.ProgressSample(attempt=0, node=0, memory={"0": 9}, pace=pace))
        values = {f"metric_{number}": float(step) for number in range(20)}
        log.event(
            events.MetricValues(values={**values, f"once_{step // 500}": float(step)}, step=step)
        )
        if step % 100 == 0:
            cause = {"kind": "exception", "rank": 0, "node": 0, "message": "m", "others": ""}
            log.event(events.Failure(attempt=step, traceback="t" * 9000, **cause))
    log.close(events.JobEnded(state="failed", exit_code=1, reason=""))
    whole, run = History(), Run(tmp_path)
    for event in run.events():
        whole.add(event)
    assert run.history() == whole and whole.metrics["once_0"] == 499 and len(whole.failures) == 29
    data = (tmp_path / "node-0.events").read_bytes()
    chunks = (Chunk("a", data[at : at + 5000]) for at in range(0, len(data), 5000))
    kept = b"".join(chunk.data for chunk in outline.skip_old_samples(chunks))
    assert len(kept) < len(data) / 3 and kept.count(b"t" * 3000) == data.count(b"t" * 3000)
