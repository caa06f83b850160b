"""JAX, Horovod, TensorFlow and MPI, with the real libraries."""

import os
import re
import signal
import sys
import textwrap

import numpy as np
import pytest

from support import frameworks
from support.sandbox import BIN, FASHION, ROOT, accuracy, weights

pytestmark = pytest.mark.slow

ENGINES = ["jax", "horovod", "tensorflow", *frameworks.MPIS]
IN_A_STEP_OF_ONE_TASK = {
    **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_NTASKS", "SLURM_NNODES"), "1"),
    **dict.fromkeys(("SLURM_STEP_ID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
    **dict.fromkeys(("SLURM_STEP_NODELIST", "SLURM_NODELIST"), "localhost"),
    "SLURM_JOB_NAME": "train",
}


def example(name):
    return ROOT / "examples" / name / "train.py"


@pytest.mark.parametrize(
    ("name", "engine"), [("horovod", "horovod"), ("tensorflow", "tensorflow"), ("mpi", "openmpi4")]
)
def test_the_example_learns(box, need, name, engine):
    frameworks.use(box, need, engine)
    result = box.run("--nodes", 2, example(name))
    assert accuracy(result) >= 0.95 and weights(result, 2)
    status = box.json("status")
    assert (status["framework"], status["warm"]) == (name, name != "mpi")
    if name == "tensorflow":
        assert weights(box.run("--nodes", 2, "--cold", example(name)), 2) == weights(result, 2)


def test_a_first_launch_under_horovod_preloads_what_the_optimiser_imports(box, need):
    prelude = frameworks.use(box, need, "horovod")
    box.script(f"""
import sys
{prelude}
print("torch._dynamo" in sys.modules)
torch.optim.AdamW(torch.nn.Linear(2, 1).parameters())
""")
    result = box.run("--procs", 2, "train.py")
    assert result.lines() == ["True"] and "redoing" not in result.err


def test_the_jax_example_matches_one_process_and_a_cold_start(box):
    def train(folder, *options, devices=2):
        script = (example("jax_spmd"), "--cpu-devices", devices)
        return box.run("--output-dir", folder, *options, *script)

    two = train("two", "--procs", 2)
    assert "2 processes, 4 devices" in two.out and accuracy(two) >= 0.95
    assert box.json("status")["warm"] and box.json("status")["left_out"] == {}
    assert weights(train("cold", "--procs", 2, "--cold"), 2) == weights(two, 2)
    assert "1 processes, 1 devices" in train("one", devices=1).out
    found, expected = (np.load(box.work / name / "checkpoint.npz") for name in ("two", "one"))
    for name in ("w1", "b1", "w2", "b2"):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)


@pytest.mark.soak
def test_the_jax_example_on_fashion_mnist(box, need):
    need(FASHION.exists(), "Debian's dataset-fashion-mnist")
    result = box.run("--procs", 2, example("jax_spmd"), "--data", FASHION)
    assert accuracy(result) >= 0.85 and weights(result, 2)


FAULTS = """
import helpers, os, signal, sys, time
def nap():
    time.sleep(300)
log = open(f"log{helpers.attempt}.{helpers.rank}", "w")
for step in range(20):
    assert total(1) == place[1]
    print("step", step)
    log.write(".")
    if step == 5:
        match helpers.attempt, helpers.rank:
            case (0, 1) | (1, 0): raise ValueError("bad batch")
            case (2, 1) | (3, 0): os.kill(os.getpid(), signal.SIGKILL)
            case (4, 1): nap()
            case (5, 1): sys.exit(0)
"""


@pytest.mark.parametrize("engine", ENGINES)
def test_each_fault_is_blamed_rightly_and_the_job_restarts(box, need, engine):
    box.script(frameworks.use(box, need, engine) + FAULTS + frameworks.SUM)
    options = ("--nodes", 2, "--max-restarts", 6, "--restart-delay", 0, "--hang-timeout", 8)
    result = box.run(*options, "train.py", env=IN_A_STEP_OF_ONE_TASK)
    causes = re.findall(r"attempt \d failed[a-z ]*: (?:no progress for \d+s: )?(.*)", result.err)
    assert [re.sub(r" \((node 1|train.py:\d+)\)|, while.*", "", cause) for cause in causes] == [
        "rank 1 raised ValueError: bad batch",
        "rank 0 raised ValueError: bad batch",
        "rank 1 was killed by SIGKILL",
        "rank 0 was killed by SIGKILL",
        "rank 1 is in nap",
        "rank 1 exited with 0 while other ranks still needed it",
    ]
    assert frameworks.sums(result) == ["0 2 3", "1 2 3"]
    assert (box.work / "log0.1").read_text() == "." * 6, "the culprit's files are flushed"
    assert "redoing" not in result.err


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.quick_exit
def test_on_hosts_with_troubled_names_and_unlike_interfaces(box, need, network, engine):
    box.script(frameworks.use(box, need, engine) + frameworks.SUM + "total(0)")
    hosts = [network.add("one", "198.51.100.1", "127.0.1.1 one")]
    hosts.append(network.add("two", "198.51.100.2"))
    hosts[1].run("ip link set fabric down name other; ip link set other up")

    def start():
        options = ("--nodes", 2, "--coordinator", "198.51.100.1")
        return [
            box.node(*options, "--procs", 2 - n, "train.py", host=hosts[n].enter) for n in (0, 1)
        ]

    if engine == "horovod":  # it alone cannot be helped
        for node in start():
            assert re.search(r"Put '198.51.100.(1 one|2 two)' in /etc/hosts", node.finish(1).err)
        for n, host in enumerate(hosts, 1):
            host.run(f"echo 198.51.100.{n} {host.name} > /etc/hosts")
    assert [frameworks.sums(node.finish()) for node in start()] == [["0 3 6", "1 3 6"], ["2 3 6"]]


def test_jax_with_kubeflows_variables_inside_a_slurm_step_stops_on_sigterm(box):
    box.script("""
        import helpers, jax, os, signal, sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        env = os.environ
        joined = env["COORDINATOR_ADDRESS"] + ":" + env["COORDINATOR_PORT"]
        assert env["JAX_COORDINATOR_ADDRESS"] == joined
        assert (env["JAX_NUM_PROCESSES"], env["JAX_PROCESS_ID"]) == ("2", env["PROCESS_ID"])
        jax.distributed.initialize(
            env["JAX_COORDINATOR_ADDRESS"], int(env["NUM_PROCESSES"]), int(env["PROCESS_ID"]))
        print("process", jax.process_index(), jax.process_count())
        helpers.forever()
    """)
    launcher = box.start("--procs", 2, "train.py", env=IN_A_STEP_OF_ONE_TASK)
    for rank in (0, 1):
        launcher.wait_for(f"[{rank}] process {rank} 2")
    os.kill(launcher.pid, signal.SIGINT)
    result = launcher.finish(130)
    assert result.out.count("saved") == 2 and "cut off" not in result.err


# The averaged gradient moves every rank's weight by the mean of 1..size.
LAYOUT = """
model = torch.nn.Linear(1, 1, bias=False).to(device)
torch.nn.init.constant_(model.weight, hvd.rank())
hvd.broadcast_parameters(model.state_dict(), 0)
optimizer = torch.optim.SGD(model.parameters(), 1)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
model(torch.tensor([hvd.rank() + 1.0], device=device)).backward()
optimizer.step()
print("sum", *place, hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size(),
      total(hvd.rank() + 1), round(model.weight.item(), 3))
"""


def horovod_expects(sizes):
    world, lines = sum(sizes), []
    for node, size in enumerate(sizes):
        for local in range(size):
            column = [at for at, other in enumerate(sizes) if other > local]
            place = (len(lines), world, local, size, column.index(node), len(column))
            lines.append(" ".join(map(str, (*place, world * (world + 1) // 2, -(world + 1) / 2))))
    return sorted(lines)


@pytest.mark.parametrize(("nodes", "procs"), [(1, 2), (2, 1), (2, 2), (5, 2)])
@pytest.mark.quick_exit
def test_horovods_layout(box, need, nodes, procs):
    box.script(frameworks.use(box, need, "horovod") + "device = 'cpu'" + LAYOUT)
    result = box.run("--nodes", nodes, "--procs", procs, "train.py", env=IN_A_STEP_OF_ONE_TASK)
    assert frameworks.sums(result) == horovod_expects([procs] * nodes)


@pytest.mark.quick_exit
def test_horovods_layout_on_uneven_nodes(box, need):
    box.script(frameworks.use(box, need, "horovod") + "device = 'cpu'" + LAYOUT)
    nodes = [box.node("--nodes", 2, "--node-rank", n, "--procs", 2 - n, "train.py") for n in (0, 1)]
    assert [x for node in nodes for x in frameworks.sums(node.finish())] == horovod_expects([2, 1])


@pytest.mark.gpu
def test_horovod_with_two_processes_on_local_gpus(box, need):
    del box.env["CUDA_VISIBLE_DEVICES"]
    device = "device = torch.device('cuda', hvd.local_rank() % torch.cuda.device_count())"
    box.script(frameworks.use(box, need, "horovod") + device + LAYOUT)
    assert frameworks.sums(box.run("--procs", 2, "train.py")) == horovod_expects([2])


@pytest.mark.quick_exit
def test_horovod_never_trains_alone(box, need):
    prelude = frameworks.use(box, need, "horovod")
    box.script(prelude + frameworks.SUM)
    wrong = ("--procs", 2, "--framework", "torch")
    assert "Use --framework horovod" in box.run(*wrong, "train.py", code=1).err
    unseen = box.run(*wrong, "--no-python", sys.executable, "train.py", code=None)
    assert unseen.code and not frameworks.sums(unseen)
    box.script(
        "import os; del os.environ['HOROVOD_CONTROLLER'], os.environ['HOROVOD_CPU_OPERATIONS']"
        + prelude
    )
    assert "Horovod sees 1 of 2 ranks" in box.run("--procs", 2, "train.py", code=1).err


def test_horovod_under_mpi(box, need):
    frameworks.use(box, need, "openmpi4")
    box.script(frameworks.use(box, need, "horovod") + frameworks.SUM)
    assert frameworks.sums(box.run("--nodes", 2, "--framework", "mpi", "train.py")) == [
        "0 2 3",
        "1 2 3",
    ]


PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    int rank, size, mine, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 2 && !atoi(getenv("PACELINE_ATTEMPT"))) MPI_Abort(MPI_COMM_WORLD, 7);
    mine = rank + 1;
    MPI_Allreduce(&mine, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("sum %d %d %d %s\n", rank, size, sum, argv[1]);
    return MPI_Finalize();
}
"""


@pytest.mark.parametrize(("engine", "other"), [("openmpi4", "mpich"), ("mpich", "openmpi4")])
def test_a_compiled_program_and_another_mpis_launcher(box, need, engine, other):
    frameworks.use(box, need, engine)
    box.execute(frameworks.compiler(engine), box.write("sum.c", PROGRAM), "-o", "sum")
    box.env["TMPDIR"] = str(box.site)
    call = ("--nodes", 2, "--procs", 2, "--max-restarts", 1, "--no-python", "./sum", "a $b : -n")
    assert frameworks.sums(box.run(*call)) == [f"{rank} 4 10 a $b : -n" for rank in range(4)]
    why = box.json("why")
    assert (why["rank"], why["message"]) == (2, "exited with 7")
    assert not list(box.site.iterdir())

    # Two lone processes of Open MPI 4 would race to make one session folder.
    apart = "import os, tempfile\nos.environ['TMPDIR'] = tempfile.mkdtemp()\n"
    box.script(apart + textwrap.dedent(frameworks.PRELUDES["mpi"]))
    library = {"MPI4PY_LIBMPI": box.env["MPI4PY_LIBMPI"]}
    frameworks.use(box, need, other)
    assert "was built with" in box.run(*call, code=2).err
    assert box.run("--procs", 2, "train.py", env=library, code=None).code
    assert "sees 1 of 2 ranks" in box.json("why")["message"]


def test_an_mpirun_that_fails_is_quoted(box, need):
    box.script(frameworks.use(box, need, "openmpi4"))
    result = box.run("--procs", 2, "--env", "OMPI_MCA_oob=absent", "train.py", code=1)
    assert "before it had started the ranks" in result.err and "absent" in result.err


LIBRARIES = {
    "accelerate": """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 2))
        for batch in loader:
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
        report(accelerator.num_processes, len(loader), model)
        accelerator.end_training()
    """,
    "trainer": """
        from transformers import Trainer, TrainingArguments
        class Model(torch.nn.Linear):
            def forward(self, x):
                return (super().forward(x).square().mean(),)
        model = Model(4, 1)
        args = TrainingArguments("out", use_cpu=True, per_device_train_batch_size=2,
                                 num_train_epochs=1, save_strategy="no", disable_tqdm=True)
        done = Trainer(model, args, train_dataset=[{"x": x} for x in data]).train()
        report(args.world_size, done.global_step, model)
        torch.distributed.destroy_process_group()
    """,
    "lightning": """
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)
            def training_step(self, batch):
                return self.layer(batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        model = Model()
        trainer = lightning.Trainer(accelerator="cpu", devices=2, num_nodes=2, max_epochs=1,
                                    enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(model, DataLoader(data, 2))
        report(trainer.world_size, trainer.global_step, model)
    """,
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.quick_exit
def test_a_librarys_script_on_two_nodes_of_two_inside_a_slurm_step(box, library):
    box.script(f"""
        import hashlib, torch
        from torch.utils.data import DataLoader
        data = torch.arange(160.0).view(40, 4).cos()
        def report(world, steps, model):
            values = str([p.tolist() for p in model.parameters()]).encode()
            print("sum", world, steps, "weights", hashlib.sha256(values).hexdigest()[:16])
        {LIBRARIES[library]}""")
    result = box.run("--nodes", 2, "--procs", 2, "train.py", env=IN_A_STEP_OF_ONE_TASK)
    assert frameworks.sums(result) == [f"4 5 weights {weights(result, 4)}"] * 4


@pytest.mark.soak
def test_the_horovod_example_under_horovodrun(box, need):
    frameworks.use(box, need, "horovod")
    box.env["OMP_NUM_THREADS"] = "1"
    theirs = box.execute(BIN / "horovodrun", "--gloo", "-np", 2, sys.executable, example("horovod"))
    assert weights(box.run("--procs", 2, example("horovod")), 2) == weights(theirs, 2)
