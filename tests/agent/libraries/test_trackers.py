"""One run for one training: in MLflow's own server, TensorBoard's reader, and W&B offline."""

import itertools
import json
import sys
import urllib.request
from collections import defaultdict

import pytest

from paceline.agent.libraries.trackers.wandb import _last_records
from paceline.agent.system.network import free_port
from support.resuming import resumed_steps, settings
from support.sandbox import ROOT, Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]

SCRIPT = ROOT / "tests/fixtures/resume/with_trackers.py"
TRACKERS = ROOT / ".venv/trackers"
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": "http://127.0.0.1:1",
    "WANDB_ERROR_REPORTING": "false",
}
ALL = list(range(1, 31))


def ask(server, what, **fields):
    url, data = f"{server}/api/2.0/mlflow/{what}", json.dumps(fields).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request if fields else url) as answer:
        return json.load(answer)


@pytest.fixture
def server(box, need, monkeypatch, tmp_path_factory):
    need(TRACKERS.exists(), "make .venv/trackers.done")
    monkeypatch.syspath_prepend(TRACKERS)
    box.env["PYTHONPATH"] += f":{TRACKERS}"
    own, port = Sandbox(tmp_path_factory.mktemp("mlflow")), free_port()
    store = {"_MLFLOW_SERVER_FILE_STORE": "store", "_MLFLOW_SERVER_ARTIFACT_ROOT": "artifacts"}
    serve = ("-m", "flask", "--app", "mlflow.server:app", "run", "--port", port)
    own.env["PYTHONPATH"] = str(TRACKERS)
    own.background(sys.executable, *serve, env={**QUIET, **store}).wait_for("Running on")
    box.env.update(QUIET, MLFLOW_TRACKING_URI=f"http://127.0.0.1:{port}", HOME=str(box.root))
    yield box.env["MLFLOW_TRACKING_URI"]
    own.clean_up()


def in_mlflow(server):
    """Each run's state and steps, the oldest first."""
    experiments = ask(server, "experiments/search", max_results=9)["experiments"]
    ids = [x["experiment_id"] for x in experiments]
    found = []
    for run in ask(server, "runs/search", experiment_ids=ids)["runs"][::-1]:
        query = f"metrics/get-history?run_id={run['info']['run_id']}&metric_key=loss"
        steps = sorted(int(x.get("step", 0)) for x in ask(server, query).get("metrics", []))
        found.append((run["info"]["status"], steps))
    return found


def in_tensorboard(box):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = []
    for folder in sorted({x.parent for x in box.work.rglob("events.out.tfevents.*")}):
        reader = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
        (tag,) = {"loss", "train/loss"}.intersection(reader.Tags()["scalars"])
        found.append([x.step for x in reader.Scalars(tag)])
    return found


def in_wandb(box):
    """Each run's last exit code and steps. Its own steps must rise, or the server drops rows."""
    from wandb.proto.wandb_internal_pb2 import Record

    rows, codes = defaultdict(list), {}
    for path in sorted(box.work.glob("wandb/offline-*/*.wandb")):
        for record in map(Record.FromString, _last_records(str(path))):
            if record.HasField("exit"):
                codes[path.name] = record.exit.exit_code
            row = {x.key or ".".join(x.nested_key): x.value_json for x in record.history.item}
            if row.keys() & {"loss", "train/loss"}:
                (step,) = (int(x) for key, x in row.items() if key.endswith("global_step"))
                rows[path.name].append((record.history.step.num, step))
    assert all(a[0] < b[0] for x in rows.values() for a, b in itertools.pairwise(x))
    return [(codes.get(name), [step for _, step in x]) for name, x in rows.items()]


def train(box, case, faults, restarts=2, code=0):
    line = ("--resume", "--grace", 1, "--max-restarts", restarts, SCRIPT, case)
    return box.run(*line, env=settings("", faults, PAUSE="0.05"), code=code)


@pytest.mark.parametrize("case", ["loop", "trainer", "lightning"])
def test_after_two_kills_each_tracker_has_one_run_with_each_step_once(box, server, case):
    result = train(box, case, "kill:0:12 kill:0:24")
    steps = [x - (case == "lightning") for x in ALL]
    assert len(resumed_steps(result)) == 2, result
    assert in_mlflow(server) == [("FINISHED", steps)]
    assert in_tensorboard(box) == [steps]
    assert in_wandb(box) == [(0, steps)]
    assert len({x for x in result.lines() if x.startswith("id ")}) == 1


def test_each_training_keeps_its_run_and_the_last_ends_as_the_job_does(box, server):
    first = train(box, "folds", "kill:0:42 kill:0:50", restarts=1, code=137)
    assert in_mlflow(server) == [("FINISHED", ALL), ("FAILED", ALL[:20])]
    assert in_wandb(box) == [(0, ALL), (1, ALL[:20])]
    second = box.paceline("restart", env=settings("", PAUSE="0.05"))
    assert in_mlflow(server) == [("FINISHED", ALL)] * 2
    assert in_tensorboard(box) == [ALL] * 2 and in_wandb(box) == [(0, ALL)] * 2
    assert first.lines()[0] == second.lines()[0]


def test_an_attempt_that_starts_over_gets_a_new_run_unless_the_user_has_set_an_id(box, server):
    box.env["WANDB_RUN_ID"] = "mine"
    train(box, "forgetful", "kill:0:12")
    assert in_mlflow(server) == [("FAILED", ALL[:12]), ("FINISHED", ALL)]
    assert [x[:5] for x in in_tensorboard(box)] == [ALL[:5]] * 2
    assert {x.name for x in box.work.glob("wandb/offline-*/*.wandb")} == {"run-mine.wandb"}
