"""The readers of the wire, of events and of files, fed with damaged input."""

import contextlib
import enum
import json
import shutil
import socket
import tempfile
import typing
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import backends
from paceline.agent.decisions.coordinator import Coordinator
from paceline.agent.decisions.hangs import Timeouts
from paceline.agent.decisions.policy import RestartLimits
from paceline.agent.decisions.roster import Member
from paceline.agent.decisions.rules import Rules
from paceline.agent.formats import codec, protocol, records
from paceline.agent.formats.events import Event
from paceline.agent.formats.protocol import JobCounters
from paceline.agent.system import connection
from paceline.agent.system.loop import EventLoop
from paceline.cli.live import standing
from paceline.job.errors import UsageError
from paceline.job.load import load
from paceline.runs import metrics, narration
from paceline.runs.measuring import baseline
from paceline.runs.measuring.comparison import Comparison
from paceline.runs.report import of_comparison
from paceline.runs.report.of_run import RunReport
from paceline.runs.run import Run
from paceline.runs.views import full_status
from support.sandbox import ROOT

FIXTURES = ROOT / "tests/fixtures"
LOG = max(FIXTURES.glob("format-1/runs/*/node-0.log"), key=lambda path: path.stat().st_size)
ITEMS = list(records.Decoder().feed(LOG.read_bytes()))
EVENTS = [item for item in ITEMS if isinstance(item, Event)]
JOB = b"""# a job
command: [train.py, "--lr", 1e-4]
nodes: 1:3
time: 12:00:00
env: &base {A: 'x y', B: 2}
option:
  <<: *base
  sbatch: {qos: high}
setup: >
  pip install
  things
check: {quality: 0.9}
"""

NUMBERS = st.sampled_from([0, 1, -1, 2, 10**15, 10**400, 0.5, 1e-320, 1.7e308, -1.7e308, 1e999])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.sampled_from(["", "0", "x", "failed", "\ud800", "\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("0x"), inner),
    max_leaves=3,
)
PIECES = st.binary(max_size=3) | st.sampled_from(
    [*(bytes([x]) for x in b"\n[]{}:&*!'\"\\-\t"), b"[" * 999]
)


@st.composite
def mangled(draw, data):
    """Bytes cut out, put in, or repeated from elsewhere."""
    for _ in range(draw(st.integers(1, 4))):
        at, other = (draw(st.integers(0, len(data))) for _ in range(2))
        new = draw(PIECES | st.just(data[other : other + 40]))
        data = data[:at] + new + data[at + draw(st.integers(0, 12)) :]
    return data


@st.composite
def altered(draw, value):
    """Valid JSON, with one value somewhere in it replaced or gone."""
    if not (isinstance(value, dict | list) and value) or not draw(st.integers(0, 9)):
        return draw(NUMBERS if type(value) in (int, float) and draw(st.booleans()) else VALUES)
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    if draw(st.integers(0, 5)):
        copy[key] = draw(altered(copy[key]))
    else:
        del copy[key]
    return copy


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@given(mangled(LOG.read_bytes()), st.integers(1, 5000))
def test_a_damaged_log_gives_true_events_only_and_loses_few(data, size):
    decoder = records.Decoder()
    found = [x for piece in pieces(data, size) for x in decoder.feed(piece) if isinstance(x, Event)]
    assert all(event in EVENTS for event in found) and len(found) >= len(EVENTS) - 8


@settings(max_examples=400)
@given(altered(codec.to_json(EVENTS)).filter(lambda value: isinstance(value, list)))
def test_events_that_make_no_sense_break_no_reader(events):
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(LOG.with_name("run.json"), name)
        texts = (json.dumps(x, separators=(",", ":")).encode() for x in events)
        encoded = b"".join(records.encode_text(*pair) for pair in enumerate(texts))
        Path(name, "node-0.events").write_bytes(encoded)
        run, narrator = Run(Path(name)), narration.Narrator()
        history, read = run.story()
        for event in read:
            narrator.tell(event)
            assert standing(narrator.history, run.created)
        report = RunReport(run)
        told = (full_status(run, history), report.to_json(), metrics.measure(read), run.summary())
        assert json.dumps(told, allow_nan=False) and report.to_html().endswith(b"</html>\n")
        assert history.over and narration.outcome(history, run.created).text


def example(annotation):
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is list:
        return [example(inner[0])] * 2
    if origin is dict:
        return {"0": example(inner[1])}
    if origin is typing.Union:
        return example(inner[0])
    if issubclass(annotation, enum.Enum):
        return list(annotation)[1]
    if issubclass(annotation, tuple):
        return annotation(*map(example, annotation.__annotations__.values()))
    return annotation()


SENT = [protocol.InRound(1, example(kind)) for kind in typing.get_args(protocol.NodeNews)]
MESSAGES = codec.to_json(SENT)


def test_every_message_arrives_as_it_was_sent():
    received = [protocol.parse_from_node(json.loads(codec.encode(x))) for x in SENT]
    assert list(map(repr, received)) == list(map(repr, SENT))


@given(mangled(b"".join(map(codec.encode, SENT))), st.integers(1, 300))
def test_a_damaged_stream_is_read_up_to_the_damage_and_closed_with_a_reason(data, size):
    ours, theirs = socket.socketpair()
    heard, reasons = [], []
    stream = connection.Connection(
        EventLoop(), ours, protocol.parse_from_node, heard.append, reasons.append, limit=1500
    )
    with theirs, contextlib.suppress(OSError):
        for piece in pieces(data, size):
            theirs.sendall(piece)
            stream.drain()
    stream.drain()
    assert stream.closed and len(reasons) == 1
    assert codec.to_json(heard) == [json.loads(line) for line in data.split(b"\n")[: len(heard)]]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(MESSAGES).flatmap(lambda x: st.just(x) | altered(x)), max_size=8))
def test_no_message_that_is_let_in_breaks_the_coordinator(messages):
    core = Coordinator("a", Rules(2, 2, RestartLimits(1), Timeouts(hang=5)), 0)
    for id in "ab":
        core.join(0, Member(id, id, 1, None, "127.0.0.1", id == "a"), JobCounters())
        core.receive(0, id, protocol.InRound(0, protocol.Ready(1, [])))
    for now, sent in enumerate(messages, 1):
        with contextlib.suppress(codec.MalformedError):
            core.receive(now, "ab"[now % 2], protocol.parse_from_node(sent))
    for id in "ba":
        core.lose(10, id, "was lost")
    core.tick(1000)
    # One that has been told of electors who never answer may not speak for the job.
    assert core.has_resigned or core.verdict.state in ("succeeded", "failed", "stopped")


@contextlib.contextmanager
def file_with(data):
    """A refusal must be one line that names the file."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        try:
            yield Path(file.name)
        except UsageError as error:
            assert Path(file.name).stem in str(error) and str(error).endswith((".", "?"))


@settings(max_examples=400)
@given(mangled(JOB))
def test_a_damaged_job_file_is_refused_or_read_as_yaml_reads_it(data):
    from ruamel.yaml import YAML

    with file_with(data) as path:
        job = load({}, path, backends.NAMES)[0]
        with contextlib.suppress(UnicodeError):
            plain = YAML(typ="base").load(data.decode())
            if isinstance(plain.get("command"), list):
                assert list(job.command) == plain["command"]
            assert job.setup == (plain.get("setup") or None)


BASELINE = (FIXTURES / "baseline-format-1/job.baseline.json").read_bytes()
COMPARISON = next(FIXTURES.glob("format-1/comparisons/*")).read_bytes()


def damaged(data):
    return mangled(data) | altered(json.loads(data)).map(lambda value: json.dumps(value).encode())


@given(damaged(BASELINE))
def test_a_damaged_baseline_is_refused_or_read_as_it_stands(data):
    with file_with(data) as path:
        for name, entry in baseline.read(path).items():
            assert entry.metrics == json.loads(data)["hardware"][name]["metrics"]


@settings(max_examples=300)
@given(damaged(COMPARISON))
def test_a_damaged_comparison_is_refused_or_drawn(data):
    with file_with(data) as path:
        comparison = Comparison.read(path)
        assert json.dumps(comparison.to_json(), allow_nan=False)
        assert of_comparison.to_html(comparison).endswith(b"</html>\n")
