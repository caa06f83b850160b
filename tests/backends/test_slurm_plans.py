"""The batch script's text, and clients that stand in for what the test cluster cannot be."""

import json

import pytest

SLURM = ("--on", "slurm")

# With --clusters, sbatch --parsable prints ID;CLUSTER (sbatch/sbatch.c). Every other client asks
# the cluster of --clusters, else of SLURM_CLUSTERS, else its own (squeue/opts.c, scancel/opt.c).
CLIENT = """
    #!/bin/sh
    cd "$SANDBOX"
    name=${0##*/} cluster=${SLURM_CLUSTERS:-own}
    for word; do case $word in --clusters=*) cluster=${word#*=}; esac; done
    echo "$name $cluster" >> calls
    if [ $name = sbatch ]; then
      cat > /dev/null; echo PENDING > state-$CHOSEN
      [ -z "$LOST" ] || { echo "sbatch: error: $LOST" >&2; exit 1; }
      [ $CHOSEN = own ] && echo 7 || echo "7;$CHOSEN"
    elif [ -e state-$cluster ]; then
      case "$name $*" in
        squeue*%i) echo 7 ;;
        squeue*) echo "$(cat state-$cluster) None" ;;
        scancel*) echo CANCELLED > state-$cluster ;;
      esac
    fi
"""


@pytest.fixture
def clients(box):
    box.script("")
    for name in ("sbatch", "squeue", "scancel", "scontrol", "sacct"):
        box.write(f"bin/{name}", CLIENT, box.root, executable=True)
    box.env.update(PATH=f"{box.root}/bin:{box.env['PATH']}", CHOSEN="own")


def submit(box, *options, **more):
    id = box.run(*SLURM, "--detach", *options, "train.py", **more).out.strip()
    return next(box.home.glob(f"runs/{id}*"))


@pytest.mark.parametrize("lost", ["", "Socket timed out on send/recv operation"])
def test_a_job_is_followed_on_the_cluster_that_sbatch_chose(box, clients, lost):
    options = ("--nodes", "1:2", "-o", "sbatch.clusters=a,b")
    run = submit(box, *options, env={"CHOSEN": "b", "LOST": lost}).name
    assert (box.root / "calls").read_text().count("sbatch") == 1
    (box.root / "calls").unlink()
    assert box.json("status")["state"] == "pending"
    box.paceline("scale", run, 2)
    box.paceline("stop", run)
    assert box.json("status")["state"] == "stopped"
    calls = set((box.root / "calls").read_text().splitlines())
    assert calls == {"squeue b", "scontrol b", "scancel b"}


def test_a_later_shells_cluster_does_not_count_and_a_handle_need_name_none(box, clients):
    path = submit(box) / "handle.json"
    assert box.json("status", env={"SLURM_CLUSTERS": "b"})["state"] == "pending"
    handle = json.loads(path.read_text())
    del handle["clusters"]
    path.write_text(json.dumps(handle))
    assert box.json("status", env={"SLURM_CLUSTERS": "b"})["state"] == "pending"


@pytest.mark.parametrize(
    ("job", "ending", "state"),
    [
        (7, "", "stopped"),
        (7, "DUE to SIGNAL Terminated ", "stopped"),  # from 25.05: slurmstepd/req.c
        (7, "DUE TO TIME LIMIT ", "failed"),
        (8, "", "failed"),
    ],
)
def test_the_last_words_of_a_job_that_slurm_has_forgotten(box, clients, job, ending, state):
    line = f"error: *** JOB {job} ON n1 CANCELLED AT 2026-01-01T00:00:00 {ending}***\n"
    (submit(box) / "slurm.out").write_text(line)
    (box.root / "state-own").unlink()
    assert box.json("status")["state"] == state


@pytest.mark.parametrize("state", ["RESV_DEL_HOLD", "EXPEDITING"])
def test_a_job_that_waits_is_not_running(box, clients, state):
    submit(box)
    (box.root / "state-own").write_text(state)
    assert "is pending" in box.paceline("stacks", code=2).err


def test_a_refusal_is_quoted_after_a_sites_advice_and_not_tried_again(box, clients):
    advice = "Read our guide.\n" * 9 + "Batch job submission failed: Invalid account"
    said = box.refused("run", *SLURM, "train.py", env={"LOST": advice})
    assert "Invalid account" in said and "-o account=NAME" in said
    assert (box.root / "calls").read_text() == "sbatch own\n"


@pytest.mark.slow
def test_a_controller_that_stays_down_ends_the_submission(box, clients):
    down = "Unable to contact slurm controller (connect failure)"
    assert "when Slurm is back" in box.refused("run", *SLURM, "train.py", env={"LOST": down})
    assert (box.root / "calls").read_text() == "sbatch own\n" * 6


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--gpus", 8), "one CPU in all. Give --cpus, such as --cpus 32"),
        (("--gpus", 8, "--cpus", 4), "the 8 workers of a node have fewer than one CPU each"),
        (("--gpus", 8, "--cpus", 8), ""),
        (("--gpus", 8, "-o", "sbatch.exclusive=true"), ""),
        ((), ""),
    ],
)
def test_gpus_with_too_few_cpus_get_a_warning(box, clients, options, said):
    result = box.run(*SLURM, "--detach", *options, "train.py")
    assert said in result.err and ("--cpus" in result.err) == bool(said)


@pytest.mark.parametrize("nodes", ["4", "2:4"])
@pytest.mark.parametrize(
    ("runtime", "before", "after"),
    [
        ("pyxis", "--container-image=lab/x:1", "sh -c"),  # srun's options come before its command
        ("apptainer", "sh -c", "apptainer exec --bind"),  # a survivor needs the node's scontrol
        ("apptainer", "apptainer exec --bind", "docker://lab/x:1 python3"),
    ],
)
def test_one_step_starts_all_containers(box, nodes, runtime, before, after):
    box.script("")
    options = ("--nodes", nodes, "--image", "lab/x:1", "-o", f"container={runtime}")
    script = box.run(*SLURM, *options, "--dry-run", "train.py").out
    assert script.count("srun ") == 1 and script.index(before) < script.index(after)


@pytest.mark.parametrize(("cpus", "warns"), [("1", True), ("2", False)])
def test_a_node_warns_if_it_has_fewer_cpus_than_workers(box, cpus, warns):
    box.script("")
    env = {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_ON_NODE": "2", "SLURM_CPUS_ON_NODE": cpus}
    assert ("only 1 of its CPUs" in box.run("train.py", env=env).err) == warns
