"""Choosing among a run's lines, the cap on a log's size, and reading a long run's outline."""

import json
import re
import socket
import time
import types

import pytest

from paceline.agent.formats import events, records
from paceline.agent.formats.reports import PaceReading
from paceline.agent.logs import files, writer
from paceline.agent.logs.masking import SecretMask
from paceline.agent.system.loop import EventLoop
from paceline.backends.base import Chunk
from paceline.runs import outline, tail, views
from paceline.runs.history import History
from paceline.runs.narration import Narrator
from paceline.runs.run import Run
from paceline.runs.selection import Selection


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

    assert f"0:{socket.gethostname()} 1:{socket.gethostname()}" in box.paceline("status").out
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


def open_log(folder, node=0):
    log = writer.Log(EventLoop(), str(folder / f"node-{node}"), None, SecretMask([]))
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


def write_logs(folder, monkeypatch, nodes, lines):
    """The nodes take turns to print a line, a tenth of a second apart."""
    clock = [1000.0]
    monkeypatch.setattr(writer, "time", types.SimpleNamespace(time=lambda: clock[0]))
    logs = [open_log(folder, node) for node in range(nodes)]
    for number in range(lines):
        clock[0] += 0.1
        logs[number % nodes].output(str(number % nodes), "", b"%d %s\n" % (number, b"x" * 2000))
    for log in logs:
        log.close(events.JobEnded(state="succeeded", exit_code=0, reason=""))


def numbers_in(items, selection):
    return [int(line["text"].split()[0]) for line in views.lines(items, selection)]


def test_the_nodes_lines_come_in_the_order_of_their_times(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_SIZE", 1 << 20)
    write_logs(tmp_path, monkeypatch, nodes=3, lines=4000)
    assert numbers_in(Run(tmp_path).records(), Selection()) == list(range(4000))


@pytest.mark.parametrize(("count", "ranks"), [(5, None), (200, None), (70, [1]), (9999, None)])
def test_a_tail_reads_little_more_than_it_shows(tmp_path, monkeypatch, count, ranks):
    monkeypatch.setattr(writer, "SEGMENT_SIZE", 3 << 20)
    write_logs(tmp_path, monkeypatch, nodes=2, lines=6400)
    wanted = numbers_in(Run(tmp_path).records(), Selection(ranks))[-count:]
    sizes, feed = [], records.Decoder.feed
    monkeypatch.setattr(
        records.Decoder, "feed", lambda x, data: sizes.append(len(data)) or feed(x, data)
    )
    selection = Selection(ranks)
    assert numbers_in(tail.records(Run(tmp_path), False, count, selection), selection) == wanted
    assert sum(sizes) < 40_000 * count + 300_000


def test_why_stays_short_after_a_thousand_failures(box):
    box.script("")
    (folder,) = (box.run("train.py") and box.home / "runs").iterdir()
    for suffix in ("log", "events", "ending"):
        (folder / f"node-0.{suffix}").unlink()
    log = open_log(folder)
    for number in range(1000):
        message = f"KeyError: {number}" if number % 10 else "OSError: disk"
        place = {"rank": number % 4, "node": 0, "attempt": number}
        log.event(events.Failure(kind="exception", message=message, traceback="a\nb", **place))
    log.close(events.JobEnded(state="failed", exit_code=1, reason=""))
    said = box.paceline("why").out
    assert said.count("\n") < 25 and "attempt 999 failed: rank 3 raised KeyError: 999" in said
    assert "897 like attempt 996" in said and "100 like attempt 990: rank 2 raised OSError" in said


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("kind", "message", "causes"),
    [("preempted", "node 0 got SIGTERM", 1), ("signal", "SIGKILL", 1), ("signal", "SIGSEGV", 2)],
)
def test_a_job_that_the_scheduler_kills_has_one_cause(order, kind, message, causes):
    seen = events.Failure(kind=kind, rank=None, node=0, attempt=0, message=message)
    told = events.Failure(
        kind="platform", rank=None, node=None, attempt=0, message="TIMEOUT", key="end"
    )
    narrator = Narrator()
    remarks = [remark.text for remark in map(narrator.tell, [seen, told][::order]) if remark]
    assert told in narrator.history.failures and len(narrator.history.failures) == causes
    assert sum("attempt 0 failed" in text for text in remarks) == causes


def test_a_kill_before_a_hold_is_not_put_down_to_the_scheduler():
    place, history = {"rank": None, "node": None, "attempt": 0}, History()
    history.add(events.Failure(kind="signal", message="SIGKILL", **place))
    history.add(events.JobHeld(attempt=0, seconds=600, reason=""))
    history.add(events.Failure(kind="platform", message="TIMEOUT", key="end", **place))
    assert [x.message for x in history.failures] == ["SIGKILL", "TIMEOUT"]


def test_a_tail_has_the_start_of_a_line_that_came_in_pieces():
    pieces = [("0", b"old\nloss: "), ("1", b"other\n"), ("0", b"0.2"), ("0", b"5\n")]
    items = [records.Output(rank, "", data, time) for time, (rank, data) in enumerate(pieces)]
    selection = Selection()
    selection.keep_the_last(1, items)
    assert [x["text"] for x in views.lines(items, selection)] == ["loss: 0.25"]
