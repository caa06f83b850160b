"""`--framework`: what `auto` chooses, and what each choice gives the workers."""

import json
import socket
import sys
import urllib.error
import urllib.request
import venv
from contextlib import suppress

import pytest

from paceline.job import detection
from paceline.job.spec import Job

DDP = "import torch.distributed as dist\ndist.init_process_group()\n"
HOROVOD = "import horovod.torch as hvd\nhvd.init()\n"
EITHER = DDP + "if args.horovod:\n    import horovod.torch as hvd\n    hvd.init()\n"
JAX = "import jax\njax.distributed.initialize()\n"
CASES = {
    "nothing": ("print(1)", {}, "torch"),
    "horovod with torch": ("import torch\n" + HOROVOD, {}, "horovod"),
    "jax with torch's loader": ("from torch.utils.data import DataLoader\n" + JAX, {}, "jax"),
    "jax with tf.data": ("import tensorflow as tf\nimport jax.numpy as jnp", {}, "jax"),
    "torch that checks against jax": ("import jax\n" + DDP, {}, "torch"),
    "torch with summaries": ("import tensorflow as tf\nimport torch", {}, "torch"),
    "trainer beside jax": ("import jax\nfrom transformers import Trainer\nTrainer()", {}, "torch"),
    "strategy beside torch": (
        "import torch\nfrom tensorflow import distribute\ndistribute.MultiWorkerMirroredStrategy()",
        {},
        "tensorflow",
    ),
    "mpi4py": ("from mpi4py import MPI\nMPI.COMM_WORLD\n" + DDP, {}, "mpi"),
    "optional mpi4py": (
        DDP + "try:\n    from mpi4py import MPI\n    MPI.COMM_WORLD\nexcept ImportError:\n    pass",
        {},
        "torch",
    ),
    "optional horovod": (EITHER, {}, "torch"),
    "mpi4py in a function": ("def f():\n    from mpi4py import MPI\n    MPI.COMM_WORLD", {}, "mpi"),
    "only words": ("# import jax\ntext = 'import horovod'", {}, "torch"),
    "in a function": ("def main():\n    import jax\n    jax.distributed.initialize()", {}, "jax"),
    "own package": (
        "import torch\nfrom lab import loop",
        {"lab/__init__.py": "", "lab/loop.py": "from .deep import x", "lab/deep.py": HOROVOD},
        "horovod",
    ),
    "src layout, in a circle": (
        "import lab.a",
        {"src/lab/a.py": "from . import b", "src/lab/b.py": "from . import a\n" + JAX},
        "jax",
    ),
    "own module of that name": ("import jax", {"jax.py": ""}, "torch"),
    "newer syntax": ("import jax\ndef f[T](x: T) -> T: ...\n)", {}, "jax"),
    "marked and CRLF": ("\ufeff" + JAX.replace("\n", "\r\n"), {}, "jax"),
}


@pytest.fixture
def chosen(box, monkeypatch):
    monkeypatch.chdir(box.work)
    return lambda *command, **options: detection.settle(Job(command=command, **options), {})


@pytest.mark.parametrize("case", CASES)
def test_auto(box, chosen, case):
    script, files, framework = CASES[case]
    for name, text in {"train.py": script, **files}.items():
        box.write(name, text)
    assert chosen("train.py").framework == chosen("-m", "train").framework == framework


def test_auto_reads_arguments_and_wrappers(box, chosen):
    box.script(EITHER)
    assert chosen("train.py", "--use_horovod").framework == "horovod"
    assert chosen("train.py", "--no-horovod", "/data/horovod/x").framework == "torch"
    box.write("jobs/inner.py", HOROVOD)
    box.write("jobs/go.sh", 'python "$(dirname "$0")/inner.py"')
    assert chosen("jobs/go.sh", no_python=True).framework == "horovod"


def test_jax_keeps_its_preemption_service_only_for_a_script_that_uses_it(box, chosen):
    box.script(JAX)
    assert not chosen("train.py").variables
    box.script(JAX + "import orbax.checkpoint")
    assert chosen("train.py").variables == {"JAX_ENABLE_PREEMPTION_SERVICE": "true"}


def test_the_run_says_what_it_chose(box):
    box.install("jax")
    box.script("import jax")
    assert "framework jax: train.py imports jax\n" in box.run("train.py").err
    assert box.json("status")["framework"] == "jax"
    assert "framework" not in box.run("--framework", "torch", "train.py").err
    assert "Did you mean 'torch'?" in box.paceline("run", "--framework=pytorch", "x", code=2).err


@pytest.mark.parametrize("module", ["torch", "jax", "tensorflow", "horovod", "mpi4py"])
def test_a_missing_framework_gets_one_line(box, module):
    venv.create(box.root / "bare")
    box.script(f"import {module}")
    options = ("--python", box.root / "bare/bin/python", "--max-restarts", 2, "train.py")
    line = box.refused("run", *options)
    assert f"{module} is not installed" in line and line.endswith(f" {module}\n")
    # Only a worker can tell, once --setup has run.
    result = box.run("--setup", "true", "--framework", "torch", *options, code=1)
    assert line.removeprefix("paceline: ") in result.err
    assert "Traceback" not in result.err and "restart 1" not in result.err


def seen_by_ranks(box, framework, *options, env=None):
    program = (sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))")
    result = box.run("--framework", framework, *options, "--no-python", *program, env=env)
    return [json.loads(result.lines(rank)[0]) for rank in range(result.out.count("\n"))]


@pytest.mark.parametrize(
    ("procs", "positions", "ids"),
    [(1, ["0,1"], ["4,GPU-b"]), (2, ["0", "1"], ["4", "GPU-b"])],
)
def test_gpus_are_shared_out_also_inside_a_slurm_step(box, procs, positions, ids):
    env = {"CUDA_VISIBLE_DEVICES": "4,GPU-b", "SLURM_STEP_ID": "0", "SLURM_LOCALID": "0"}
    seen = seen_by_ranks(box, "jax", "--procs", procs, env=env)
    assert [worker["JAX_LOCAL_DEVICE_IDS"] for worker in seen] == positions
    seen = seen_by_ranks(box, "tensorflow", "--procs", procs, env=env)
    assert [worker["CUDA_VISIBLE_DEVICES"] for worker in seen] == ids


def test_the_agents_own_rank_under_srun_or_mpirun_reaches_no_worker(box):
    env = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "1", "PMI_SIZE": "1"}
    seen = seen_by_ranks(box, "torch", "--procs", 2, env=env)
    assert [(w["SLURM_PROCID"], w["SLURM_NTASKS"], w.get("PMI_SIZE")) for w in seen] == [
        ("0", "2", None),
        ("1", "2", None),
    ]


def test_tf_config_lists_every_worker_once(box):
    configs = [
        json.loads(worker["TF_CONFIG"])
        for worker in seen_by_ranks(box, "tensorflow", "--nodes", 2, "--procs", 2)
    ]
    assert [config["task"]["index"] for config in configs] == [0, 1, 2, 3]
    assert all(config["cluster"] == configs[0]["cluster"] for config in configs)
    assert len(set(configs[0]["cluster"]["worker"])) == 4


def test_nodes_that_disagree_on_the_framework_are_refused(box):
    box.script("")
    first = box.node("--nodes", 2, "--node-rank", 0, "train.py")
    second = box.node("--nodes", 2, "--node-rank", 1, "--framework", "jax", "train.py")
    assert "same --framework" in second.finish(2).err
    box.paceline("stop", first.run_id)
    first.finish(143)


def test_horovods_store_survives_strangers(box):
    report = 'echo "$HOROVOD_GLOO_RENDEZVOUS_PORT" > p; mv p port; sleep 300'
    launcher = box.start("--framework", "horovod", "--no-python", "sh", "-c", report)
    port = box.marked("port")
    for junk in (b"\x16\x03\x01\r\n\r\n", b"PUT /a HTTP/1.1\r\n" + b"x" * (2 << 20)):
        with socket.create_connection(("127.0.0.1", port)) as stranger, suppress(ConnectionError):
            stranger.sendall(junk)
            assert stranger.recv(1) == b""
    ask = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    url = f"http://127.0.0.1:{port}/global/0"
    ask(urllib.request.Request(url, b"\0\r\n\r\n\xff", method="PUT"))
    assert ask(url).read() == b"\0\r\n\r\n\xff"
    ask(urllib.request.Request(url, method="DELETE"))
    with pytest.raises(urllib.error.HTTPError, match="404"):
        ask(url)
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)


def test_an_mpi_that_cannot_work_is_refused_by_name(box):
    fake = box.write("bin/mpirun", "#!/bin/sh\necho 'mpirun (Open MPI) 3.1.6'", executable=True)
    call = ("--framework", "mpi", "--no-python", "/bin/true")
    assert "(Open MPI) 3.1.6, which" in box.refused("run", *call, env={"PATH": str(fake.parent)})
    assert "there is no mpirun" in box.refused("run", *call, env={"PATH": str(box.site)})
    nodes = ("node", "--nodes", 2, "--coordinator", "127.0.0.1")
    assert "PACELINE_TOKEN" in box.refused(*nodes, *call)
