"""What every back end does alike, also while its platform is unreliable."""

import json
import os
import shutil
import signal
import sys
import zipfile

import pytest

from support.clusters import AT_HOME
from support.sandbox import DIGITS, ROOT, accuracy, wait_for, weights

REMOTE = ("slurm", "kubernetes", "sagemaker", "oci", "kubeflow")
REMOTE = [pytest.param(name, marks=pytest.mark.cluster) for name in REMOTE]
SSH = pytest.param("ssh", marks=pytest.mark.cluster)
# These differ from the others only in how a job is reached and started.
VARIANTS = [pytest.param(x, marks=pytest.mark.cluster) for x in ("ssh_by_a_jump_host", "old_oci")]
PLUGIN = pytest.param("plugin", marks=pytest.mark.cluster)
ALL = ["local", "sagemaker_local", SSH, PLUGIN, *REMOTE]
WORDS = [
    "a b",
    "'\"",
    "two\nlines",
    "$HOME",
    "$(HOME)",
    "`id`",
    "",
    "é",
    "END_OF_ORDERS",
    "x" * 600,
]


@pytest.fixture(params=ALL)
def cluster(request):
    made = request.getfixturevalue(request.param)
    made.misbehave()
    return made


@pytest.mark.parametrize("cluster", [SSH, PLUGIN, *REMOTE[:4]], indirect=True)
def test_the_digits_example_on_two_nodes(box, cluster):
    result = cluster.run("--nodes", 2, "--code", ROOT / "examples", DIGITS)
    assert accuracy(result) >= 0.97 and weights(result, 2) and "warm start" in result.err
    assert list(box.root.rglob("model.pt"))


@pytest.mark.parametrize("cluster", [*ALL, *VARIANTS], indirect=True)
def test_a_job_gets_what_was_typed_and_rm_leaves_nothing(box, cluster):
    box.script(f"""{AT_HOME}
import json, shutil
from paceline.train import metric
print(json.dumps([sys.argv[1:], os.environ["PLAIN"], os.environ["HIDDEN"][::-1]]))
print("leak", os.environ["HIDDEN"], os.environ.get("PACELINE_TOKEN"))
sys.stdout.buffer.write(b"\\xe2 no text\\n" + b"y" * 50_000 + b"\\n")
metric(loss=0.5)
shutil.copy(os.path.join(sys.path[0], "made"), f"made{{helpers.rank}}")
""")
    box.env["HIDDEN"] = "s3cr3t-$(x)"
    options = ("--nodes", 2, "--name", "1.My_job" + "é" * 62, "--secret", "HIDDEN")
    options += ("--env", "PLAIN=$(A) {'b': \"c\"}", "--setup", "touch made")
    id = cluster.detach(*options, "train.py", *WORDS)
    if cluster.on:
        box.script("raise SystemExit('an edit reached the job')")
    assert box.json("wait", id)["state"] == "succeeded"
    logs = box.paceline("logs", id)
    for rank in (0, 1):
        seen, *rest = logs.lines(rank)
        assert json.loads(seen) == [WORDS, "$(A) {'b': \"c\"}", ")x($-t3rc3s"]
        assert rest == ["leak *** None", "\ufffd no text", "y" * 50_000]
        assert cluster.saved(f"made{rank}")
    status = box.json("status", id)
    assert (status["nodes"], status["attempts"], status["metrics"]) == (2, 1, {"loss": 0.5})
    assert [run["id"] for run in box.json("ls")] == [id] and box.json("why") is None
    assert not [p for p in box.home.rglob("*") if p.is_file() and b"s3cr3t" in p.read_bytes()]
    box.paceline("rm", "--force", id)
    assert not list(box.home.glob("runs/*"))
    wait_for(lambda: not cluster.leftovers(), "the platform to collect the rest", pause=0.2)


@pytest.mark.parametrize("cluster", [SSH, PLUGIN, *REMOTE[:4]], indirect=True)
def test_setup_installs_the_requirements(box, cluster):
    with zipfile.ZipFile(box.work / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "NAME = 'installed'")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    box.write("requirements.txt", "--no-index\n--find-links .\ntiny==1")
    box.script("import tiny\nprint(tiny.NAME)")
    # Not into the Python of the tests themselves, which stands in for the image's.
    apart = ("--env=PIP_TARGET=site", "--env=PYTHONPATH=site", "--env=PIP_CONFIG_FILE=/dev/null")
    setup = ("--setup", "python -m pip install -r requirements.txt")
    assert cluster.run(*apart, *setup, "train.py").lines() == ["installed"]


def test_a_failure_on_the_second_node_is_restarted_and_explained(box, cluster):
    box.script(f"""{AT_HOME}
import socket
print("on", socket.gethostname(), os.getppid())
helpers.meet()
if helpers.rank == 1:
    raise ValueError(f"bad batch {{helpers.attempt}}")
helpers.forever()
""")
    result = cluster.run("--nodes", 2, "--max-restarts", 1, "train.py", code=1)
    first, second = result.lines(1)
    assert first == second, "the same agent, in the same pod or allocation"
    why = box.json("why")
    assert (why["kind"], why["rank"], why["node"], why["attempt"]) == ("exception", 1, 1, 1)
    assert why["message"] == "ValueError: bad batch 1" and "train.py" in why["traceback"]
    assert result.err.count(" failed: ") == result.err.count(" failed in the same way: ") == 1
    assert (box.json("status")["state"], box.json("status")["attempts"]) == ("failed", 2)


@pytest.mark.parametrize("cluster", ["local", SSH, PLUGIN, *REMOTE[:2]], indirect=True)
def test_a_held_job_runs_the_edited_code_on_the_same_nodes(box, cluster):
    script = """import helpers, importlib.util, os, sys
import {}
print(sys.argv[1:], model.SIZE, bool(importlib.util.find_spec("gone")), os.getppid())
helpers.forever() if sys.argv[1] == "stay" else sys.exit(model.SIZE % 2)
"""
    box.script(script.format("model"))
    box.write("model.py", "SIZE = 1")
    box.write("gone/__init__.py", "")
    launcher = cluster.start("--nodes", 2, "--hold", "10m", "--max-restarts", 0, "train.py", "x")
    launcher.wait_for("held for 10m")
    status = box.json("status")
    assert status["state"] == "held" and status["held_until"] > status["created"] + 600

    box.script(script.format("added, model"))
    box.write("added.py", "")
    box.write("model.py", "SIZE = 3")
    shutil.rmtree(box.work / "gone")
    assert "restarted" in box.paceline("restart", "--", "stay", cwd=box.root).out
    launcher.wait_for("['stay'] 3 False", 2)
    assert box.json("status")["command"] == ["train.py", "stay"]

    box.write("model.py", "SIZE = 4")
    box.paceline("restart", "--", "end")
    result = launcher.finish()
    for rank in (0, 1):
        *_, second, third = result.lines(rank)
        assert third == f"['end'] 4 False {second.split()[-1]}", "under the same agent"
    assert box.json("status")["attempts"] == 3 and len(box.json("ls")) == 1


@pytest.mark.parametrize("cluster", ["sagemaker_local", *REMOTE[2:4]], indirect=True)
def test_a_platform_that_no_edit_can_reach_refuses_a_hold(box, cluster):
    box.script("")
    assert "--hold: " in box.refused("run", *cluster.options("--hold", "1h", "train.py"))
    assert not cluster.leftovers()


@pytest.mark.slow
def test_signals_stacks_and_a_stop_that_leaves_nothing(box, cluster):
    box.script(f"""{AT_HOME}
def save(*_):
    time.sleep(1)
    sys.exit(print("saved"))
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, lambda *_: print("poked"))
print("ready")
helpers.forever()
""")
    launcher = cluster.start("--nodes", 2, "train.py")
    launcher.wait_for("ready", 2)
    if cluster.is_cloud:
        assert "taken at a stall" in box.paceline("stacks", code=2).err
    else:
        os.kill(launcher.pid, signal.SIGUSR1)
        launcher.wait_for("poked", 2)
        (group,) = box.json("stacks")["groups"]
        assert group["ranks"] == [0, 1] and "in forever" in group["stack"]
    if "local" not in box.json("status")["backend"]:
        os.kill(launcher.pid, signal.SIGINT)
        assert "detached" in launcher.finish(130).err
    assert box.json("status")["state"] == "running"
    assert "still going" in box.paceline("rm", launcher.run_id, code=2).err
    assert "outside the run's" in box.paceline("scale", launcher.run_id, 3, code=2).err
    assert "stopped" in box.paceline("stop", launcher.run_id).out
    launcher.finish(None)
    assert box.paceline("logs").out.count("saved") == 2
    assert box.json("wait", code=143)["state"] == "stopped" and box.json("why") is None
    wait_for(lambda: not cluster.leftovers(), pause=0.2)


@pytest.mark.parametrize("cluster", [SSH, PLUGIN, *REMOTE[:4]], indirect=True)
def test_the_time_limit_and_a_program(box, cluster):
    program = ("--no-python", sys.executable, "-c", "import time; time.sleep(300)")
    result = cluster.run("--time", 2, "--code", "none", *program, code=143)
    assert "the time limit (--time) was reached" in result.err


@pytest.mark.parametrize("cluster", [SSH, *REMOTE[:2]], indirect=True)
def test_mpi_across_nodes(box, cluster):
    box.script("from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank))")
    mca = ("--env", "OMPI_MCA_pml=ob1", "--env", "OMPI_MCA_btl=self,vader,tcp")
    result = cluster.run("--nodes", 2, "--procs", 2, *mca, "train.py")
    assert [result.lines(rank) for rank in range(4)] == [["6"]] * 4


@pytest.mark.cluster
def test_a_plugin_runs_the_command_on_each_node_and_cancels_it(box, plugin):
    """Agents stop by themselves, so no other test needs `cancel`."""
    box.write("node.py", "import tempfile, time\ntempfile.mkdtemp(dir='up')\ntime.sleep(600)")
    (box.work / "up").mkdir()
    box.script("""
        import importlib.metadata, os, sys, time
        from paceline.plugin import Submission
        (point,) = importlib.metadata.entry_points(group="paceline.backends", name=sys.argv[1])
        scheduler, here = point.load(), os.getcwd()
        command = ["sh", "-c", 'cd "$0" && exec "$1" node.py', here, sys.executable]
        settings = dict(word.split("=", 1) for word in sys.argv[2:])
        name, log = f"contract-{os.getpid()}", f"{here}/log"
        job = Submission(name=name, command=command, nodes=2, log_file=log, settings=settings)
        id = scheduler().submit(scheduler().plan(job))
        while len(os.listdir("up")) < 2 or scheduler().state(id).state != "running":
            assert scheduler().state(id).state != "ended"
            time.sleep(0.2)
        scheduler().cancel(id)
        while scheduler().state(id).state != "ended":
            time.sleep(0.2)
        scheduler().cancel(id)
    """)
    box.execute(sys.executable, "train.py", plugin.name, *plugin.settings)
    assert len(os.listdir(box.work / "up")) == 2
    wait_for(lambda: not plugin.leftovers(), pause=0.2)
