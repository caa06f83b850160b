"""The Python API, `paceline.call` and the Flyte task type."""

import json
import signal
import sys
import venv

import pytest

import paceline
from support.clouds.service import GOLDEN, golden
from support.sandbox import BIN


@pytest.fixture
def inside(box, monkeypatch):
    monkeypatch.chdir(box.work)
    for name in ("PACELINE_HOME", "SANDBOX", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, box.env[name])


def test_a_job_is_submitted_followed_and_removed(box, inside):
    box.script(
        "import helpers, sys; print(sys.argv[1:]); helpers.until('go'); sys.exit(helpers.rank)"
    )
    run = paceline.submit(paceline.Job("train.py 'a b'", procs=2, env={"N": 2}, name="mine"))
    with pytest.raises(TimeoutError):
        run.wait(0)
    line = next(run.logs(follow=True, rank=1))
    assert line.items() >= {"rank": 1, "stream": "stdout", "text": "['a b']", "attempt": 0}.items()
    box.mark("go")
    assert run.wait()["exit_code"] == 1 and paceline.Run("mine").why()["rank"] == 1
    run.remove()
    with pytest.raises(paceline.UsageError, match="no runs"):
        paceline.Run()
    with pytest.raises(paceline.UsageError, match="Did you mean 'nodes'"):
        paceline.Job("train.py", node=2)


def test_call_returns_rank_0s_result_or_raises_the_cause(box, inside, capsys, monkeypatch):
    class Mine(Exception):
        pass

    def work(size, fail):
        import os

        rank, attempt = int(os.environ["RANK"]), int(os.environ["PACELINE_ATTEMPT"])
        print("at", attempt)
        if rank == 1 and attempt < fail:
            raise Mine(attempt, "bad batch")
        return attempt, bytes(size)

    venv.create(box.root / "bare")
    options = {"nodes": 2, "max_restarts": 1, "python": box.root / "bare/bin/python"}
    assert paceline.call(work, 1 << 20, 1, **options) == (1, bytes(1 << 20))
    assert "[1] at 1\n" in capsys.readouterr().out
    with pytest.raises(paceline.JobFailedError, match=r"rank 1 \(node 1\) raised Mine") as failed:
        paceline.call(work, 0, 2, **options)
    assert failed.value.cause["kind"] == "exception" and type(failed.value.__cause__) is Mine
    monkeypatch.setenv("HIDDEN", "bad batch")
    with pytest.raises(paceline.JobFailedError, match=r"\*\*\*") as failed:
        paceline.call(work, 0, 1, procs=2, secret="HIDDEN")
    assert failed.value.__cause__ is None
    with pytest.raises(paceline.JobFailedError, match="over 16 MiB"):
        paceline.call(work, 17 << 20, 0)
    with pytest.raises(paceline.UsageError, match="cannot be pickled"):
        paceline.call(work, (x for x in ()), 0)


def test_call_from_an_interactive_session_and_an_interrupt(box):
    box.write("lab/maths.py", "def double(x): return 2 * x")
    cells = """
import paceline, torch, lab.maths
def train(start):
    torch.distributed.init_process_group("gloo")
    total = torch.tensor(lab.maths.double(start))
    torch.distributed.all_reduce(total)
    torch.distributed.destroy_process_group()
    return total

print("got", repr(paceline.call(train, 3, procs=2)), paceline.Run().status()["warm"])
"""
    assert "got tensor(12) True" in box.execute(sys.executable, "-i", input=cells.encode()).out
    sleeper = "lambda: print('up') or __import__('time').sleep(300)"
    caller = box.background(sys.executable, "-uc", f"import paceline; paceline.call({sleeper})")
    caller.wait_for("up")
    caller.process.send_signal(signal.SIGINT)
    caller.finish(None)
    assert box.json("status")["state"] == "stopped"


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["slurm", "sagemaker"])
def test_call_on_a_platform(box, request, name):
    on = request.getfixturevalue(name).on
    pairs = list(zip(on[::2], on[1::2], strict=True))
    options = {key[2:]: value for key, value in pairs if key != "-o"}
    options["option"] = [value for key, value in pairs if key == "-o"]
    box.write("lab.py", "import os\ndef size(x): return x, os.environ['WORLD_SIZE']")
    call = f"import lab, paceline; print(paceline.call(lab.size, b'\\xff', nodes=2, **{options}))"
    assert box.execute(sys.executable, "-c", call).out == "(b'\\xff', '2')\n"


TASKS = """
    import os
    from flytekit import task, workflow
    from flytekit.exceptions.user import FlyteRecoverableException
    from paceline.flyte import Distributed

    class Flaky(FlyteRecoverableException):
        pass

    def body(n):
        if n < 0 and os.environ["RANK"] == "1":
            raise (Flaky if n == -1 else ValueError)("bad luck")
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(n)
        dist.all_reduce(total)
        dist.destroy_process_group()
        return int(total)

    @task(task_config=Distributed(procs=2))
    def elastic_one_node(n: int) -> int:
        return body(n)

    @task(task_config=Distributed(nodes=2))
    def non_elastic(n: int) -> int:
        return body(n)

    @task(task_config=Distributed(nodes="2:4", procs=8, max_restarts=3))
    def elastic_range(n: int) -> int:
        return body(n)

    @task(task_config=Distributed(nodes="2:3", procs=2))
    def small_range(n: int) -> int:
        return body(n)

    @workflow
    def flow(n: int) -> int:
        return elastic_one_node(n=n)
"""
SERIALISE = """
import collections, json, demo
from flytekit.configuration import ImageConfig, SerializationSettings
from flytekit.tools.translator import get_serializable
from google.protobuf.json_format import MessageToDict
image = ImageConfig.auto(img_name="example.invalid/train:1")
settings = SerializationSettings(image, "p", "d", "v1")
print(json.dumps({
    name: MessageToDict(get_serializable(collections.OrderedDict(), settings, getattr(demo, name))
                        .template.to_flyte_idl())
    for name in ("elastic_one_node", "non_elastic", "elastic_range")}))
"""


@pytest.fixture
def flyte(box):
    box.write("demo.py", TASKS)
    box.env.update(HOME=str(box.root), DO_NOT_TRACK="1", AWS_EC2_METADATA_DISABLED="true")


@pytest.mark.slow
def test_the_tasks_serialised_forms_and_a_local_workflow(box, need, flyte):
    need(GOLDEN.exists(), f"flytekit's recordings in {GOLDEN}")
    found = json.loads(box.execute(sys.executable, "-c", SERIALISE).out)
    for name, ours in found.items():
        theirs = golden("flytekit_tasks")[name]
        custom = {
            key: value for key, value in theirs.get("custom", {}).items() if key != "runPolicy"
        }
        for part in custom.values():
            part.pop("resources", None)
        assert (ours["type"], ours["taskTypeVersion"]) == (theirs["type"], 1)
        assert ours.get("custom", {}) == custom
        assert ours["container"]["args"] == theirs["k8sPod"]["podSpec"]["containers"][0]["args"]
    assert box.execute(sys.executable, "-c", "import demo; print(demo.flow(n=4))").out == "8\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "n", "expected"),
    [
        ("small_range", 5, 20),
        ("non_elastic", 5, 10),
        ("non_elastic", -1, 1),
        ("non_elastic", -2, 0),
    ],
    ids=["range", "fixed", "recoverable", "final"],
)
def test_pyflyte_execute_on_each_node(box, flyte, name, n, expected):
    from flyteidl.core import errors_pb2, literals_pb2

    inputs = literals_pb2.LiteralMap()
    inputs.literals["n"].scalar.primitive.integer = n
    (box.root / "inputs.pb").write_bytes(inputs.SerializeToString())
    ids = ("EXECUTION_PROJECT", "EXECUTION_DOMAIN", "EXECUTION_ID", "TASK_PROJECT", "TASK_DOMAIN")
    box.env |= {f"FLYTE_INTERNAL_{key}": "x" for key in (*ids, "TASK_NAME", "TASK_VERSION")}
    nodes = []
    for rank in (0, 1):
        env = {"PET_NNODES": "2:3", "PET_RDZV_ENDPOINT": f"127.0.0.1:{box.port}"}
        if name == "non_elastic":
            env = {"PET_NNODES": "2", "PET_NODE_RANK": str(rank), "RANK": str(rank)}
            env |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(box.port)}
        paths = ("--inputs", box.root / "inputs.pb", "--output-prefix", box.root / f"out{rank}")
        paths += ("--raw-output-data-prefix", box.root / "raw")
        resolver = ("--resolver", "flytekit.core.python_auto_container.default_task_resolver")
        task = ("--", "task-module", "demo", "task-name", name)
        nodes.append(box.background(BIN / "pyflyte-execute", *paths, *resolver, *task, env=env))
    results = [node.finish() for node in nodes]
    outputs, errors = (list(box.root.glob(f"out?/{x}.pb")) for x in ("outputs", "error"))
    if n > 0:
        assert len(outputs) == 1 and not errors, results
        literals = literals_pb2.LiteralMap.FromString(outputs[0].read_bytes()).literals
        assert literals["o0"].scalar.primitive.integer == expected
    else:
        found = [errors_pb2.ErrorDocument.FromString(path.read_bytes()).error for path in errors]
        assert [error.kind for error in found] == [expected] * 2 and not outputs
        assert all("bad luck" in error.message for error in found)
