"""On a real Slurm of three nodes, with accounting off."""

import re
import venv

import pytest

from support.clusters import STEPS
from support.sandbox import PACELINE, wait_for

pytestmark = pytest.mark.cluster

REPORT = "import os; print(os.environ['RANK'], os.environ['WORLD_SIZE'], os.uname().nodename)"


def training(box, slurm, *options):
    """In an environment with no Paceline."""
    venv.create(box.root / "bare")
    box.script(STEPS)
    launcher = slurm.start("--python", box.root / "bare/bin/python", *options, "train.py")
    launcher.wait_for("began")
    return launcher


def test_a_range_survives_its_first_node_and_then_another(box, slurm):
    launcher = training(box, slurm, "--nodes", "1:3", "--node-timeout", 4)
    size = int(re.search(r"of (\d) began", launcher.so_far().out)[1])
    launcher.wait_for(f"of 3 {'began' if size == 3 else 'resumed'}")
    slurm.power("kill", "node1")
    wait_for(lambda: launcher.so_far().out.endswith("of 2 resumed\n"))
    assert box.json("why")["kind"] == "node-lost" and slurm.queue("%T") == ["RUNNING"]
    assert len(box.json("stacks")["groups"][0]["ranks"]) >= 1
    slurm.power("kill", "node3")
    wait_for(lambda: launcher.so_far().out.endswith("of 1 resumed\n"))
    box.mark("done")
    assert "takes over as the coordinator" in launcher.finish().err
    assert box.json("status")["restarts"] == 0 and slurm.queue() == []


ECC_ON = """
    import os, time
    if os.uname().nodename == "{}":
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if os.environ["PACELINE_ATTEMPT"] == "0" or os.environ["WORLD_SIZE"] != "2":
        time.sleep(600)
    print("trained on", os.uname().nodename)
"""


@pytest.mark.parametrize("bad", ["node1", "node2"])
def test_a_range_drops_a_node_with_a_hardware_fault(box, slurm, bad):
    box.script(ECC_ON.format(bad))
    result = slurm.run("--nodes", "2:3", "train.py")
    assert f"{bad} is dropped" in result.err and result.out.count("trained on") == 2
    assert box.json("status")["restarts"] == 0


def test_a_fixed_size_is_requeued_without_a_node_with_a_hardware_fault(box, slurm):
    box.script(ECC_ON.format("node2"))
    launcher = slurm.start("--nodes", 2, "--max-restarts", 1, "train.py")
    launcher.wait_for("node2 is dropped")
    slurm.hurry()
    assert sorted(re.findall(r"trained on (\w+)", launcher.finish().out)) == ["node1", "node3"]


@pytest.mark.parametrize("node", ["node1", "node2"])
def test_a_fixed_size_that_loses_a_node_is_requeued_and_resumes(box, slurm, node):
    launcher = training(box, slurm, "--nodes", 2)
    slurm.power("kill", node)
    slurm.hurry()
    launcher.wait_for("attempt 1 of 2 resumed")
    box.mark("done")
    launcher.finish()
    assert box.json("why")["kind"] == "node-lost"


def test_a_lost_node_never_reads_as_success(box, slurm):
    launcher = training(box, slurm)
    box.execute("scontrol", "update", f"JobId={slurm.queue()[0]}", "Requeue=0")
    slurm.power("kill", "node1")
    assert "ended as NODE_FAIL" in launcher.finish(1).err
    assert box.json("why")["kind"] == "node-lost"


def test_requeues_keep_the_counts_and_let_the_script_save(box, slurm):
    launcher = training(box, slurm, "--nodes", "1:2", "--max-restarts", 1)
    wait_for(lambda: " of 2 " in launcher.so_far().out)
    attempts = box.json("status")["attempts"]
    saves = launcher.so_far().out.count("saved on SIGTERM")
    box.execute("scontrol", "requeue", slurm.queue()[0])  # as a preemption does
    slurm.until(lambda status: status["state"] == "pending" and "BeginTime" in status["reason"])
    launcher.wait_for("saved on SIGTERM", saves + 2)
    box.paceline("scale", launcher.run_id, 2)
    box.paceline("scale", launcher.run_id, 1)
    slurm.hurry()
    launcher.wait_for(f"attempt {attempts} of 1 resumed")
    box.paceline("scale", launcher.run_id, 2)
    slurm.hurry()
    wait_for(lambda: launcher.so_far().out.endswith("of 2 resumed\n"))
    box.execute("scancel", slurm.queue()[0])
    assert "was cancelled" in launcher.finish(143).err
    assert slurm.queue() == [] and box.json("status")["restarts"] == 0


def test_it_is_requeued_before_the_allocation_ends(box, slurm):
    launcher = training(box, slurm, "--nodes", 2, "--grace", 105, "-o", "sbatch.time=3")
    launcher.wait_for("time is nearly up")
    launcher.wait_for("saved on SIGTERM", 2)
    slurm.hurry()
    launcher.wait_for("attempt 1 of 2 resumed")
    box.mark("done")
    launcher.finish()
    assert box.json("why") is None


def test_resources_and_nothing_of_the_allocation_that_it_was_submitted_from(box, slurm):
    names = ("CUDA_VISIBLE_DEVICES", "SLURM_CPUS_PER_TASK", "SLURM_MEM_PER_NODE")
    names += ("SLURM_MEM_PER_CPU", "SLURM_CPU_BIND", "SLURM_JOB_PARTITION")
    box.script(f"import os; print(*map(os.environ.get, {names}))")
    outer = {"SLURM_JOB_ID": "9", "SLURM_MEM_PER_CPU": "999", "SLURM_CPU_BIND": "mask_cpu:0x80"}
    options = ("--gpus", 2, "--cpus", 2, "--memory", "1G", "-o", "partition=main")
    options += ("-o", "sbatch.comment=a #b $(c)", "train.py")
    result = slurm.run(*options, env={**outer, "SBATCH_PARTITION": "other"})
    for rank in (0, 1):
        assert re.fullmatch(r"0,1 2 1024 None (None|quiet,none) main", result.lines(rank)[0])
    assert "Comment=a #b $(c)" in box.execute("scontrol", "show", "job").out


def test_refusals_give_slurms_reason_and_leave_nothing(box, slurm):
    box.script("")
    wrong = box.refused("run", *slurm.on, "-o", "partition=gpu", "train.py")
    assert "nvalid partition" in wrong and "sinfo" in wrong
    assert "--gpus" in box.refused("run", *slurm.on, "--gpus", 9, "train.py")
    assert "neither Pyxis nor" in box.refused("run", *slurm.on, "--image", "x", "train.py")
    # The job is queued, but the answer is lost.
    lossy = f'#!/bin/sh\n{slurm.state}/bin/sbatch --hold "$@"; echo "Socket timed out" >&2; exit 1'
    path = f"{box.write('bin/sbatch', lossy, box.root, True).parent}:{box.env['PATH']}"
    assert "timed out" in box.refused("run", *slurm.on, "train.py", env={"PATH": path})
    assert slurm.queue() == []


def test_a_look_during_the_submission_decides_nothing(box, slurm):
    box.script(REPORT)
    slow = f"""#!/bin/sh
        echo $$ > {box.root}/pid; mv {box.root}/pid {box.work}/called
        until [ -e {box.work}/go ]; do sleep 0.05; done
        exec {slurm.state}/bin/sbatch "$@"
    """
    path = f"{box.write('bin/sbatch', slow, box.root, True).parent}:{box.env['PATH']}"
    launcher = slurm.start("train.py", env={"PATH": path, "SBATCH_ARRAY_INX": "0-1"})
    box.marked("called")
    assert box.json("status")["state"] == "pending"
    box.mark("go")
    assert launcher.finish().lines() == ["0 1 node1"]


def test_a_pending_job_says_why_and_can_be_stopped(box, slurm):
    box.script("")
    id = slurm.detach("-o", "sbatch.hold=true", "train.py")
    assert "JobHeld" in box.json("status")["reason"]
    assert "is pending" in box.paceline("stacks", code=2).err
    box.paceline("stop", id)
    assert box.json("status")["state"] == "stopped" and slurm.queue() == []


def test_a_status_query_that_fails_twice_is_asked_again_later(box, slurm):
    box.script(REPORT)
    flaky = f"""#!/bin/sh
        [ -n "$SLURMD_NODENAME" ] || date +%s.%N >> {box.root}/asked
        [ $(wc -l < {box.root}/asked) -gt 2 ] || {{ echo "Unable to contact slurm" >&2; exit 1; }}
        exec {slurm.state}/bin/squeue "$@"
    """
    path = f"{box.write('bin/squeue', flaky, box.root, True).parent}:{box.env['PATH']}"
    result = slurm.run("train.py", env={"PATH": path})
    assert result.err.count("Unable to contact") == 1 and "succeeded" in result.err
    first, second, third, *_ = map(float, (box.root / "asked").read_text().split())
    assert second - first >= 2 and third - second >= 4


def test_an_agent_that_cannot_start_is_quoted(box, slurm):
    box.script("")
    python = box.write("python", "#!/bin/sh\necho no libpython here >&2; exit 127", box.root, True)
    result = slurm.run("--python", python, "train.py", code=1)
    assert "ended as FAILED" in result.err and "no libpython here" in result.err


def test_the_dry_run_is_ready_for_sbatch(box, slurm):
    box.script(REPORT)
    script = box.run(*slurm.on, "--nodes", 2, "--dry-run", "train.py").stdout
    box.execute("sbatch", "--wait", input=script)
    logs = "".join(path.read_text() for path in box.work.glob("paceline-*/node-*.log"))
    assert "[0] 0 2 node1\n" in logs and "[1] 1 2 node2\n" in logs


@pytest.mark.parametrize("start", ["srun", ""])
def test_in_an_allocation_a_node_needs_no_flags(box, slurm, start):
    box.script(REPORT)
    job = f"{start} {PACELINE} node --procs 2 train.py"
    box.execute("sbatch", "--wait", "-N3", "--output=out", "--wrap", job)
    lines = re.findall(r"\] (\d 6 node\d)", (box.work / "out").read_text())
    assert sorted(lines) == [f"{rank} 6 node{rank // 2 + 1}" for rank in range(6)]
    crowded = box.execute("srun", "-N1", "-n2", PACELINE, "node", "train.py", code=2)
    assert "--ntasks-per-node=1" in crowded.err


def test_an_image_through_a_stand_in_for_apptainer(box, slurm):
    box.script(REPORT)
    stand_in = f'#!/bin/sh\necho "$1 $2 $3 $4" >> {box.root}/calls; shift 4; exec "$@"'
    folder = box.write("bin/apptainer", stand_in, box.root, True).parent
    options = ("--nodes", "2:3", "--image", "lab/x:1", "--mount", "/data:/in", "train.py")
    result = slurm.run(*options, env={"PATH": f"{folder}:{box.env['PATH']}"})
    assert result.lines(1)
    for call in (box.root / "calls").read_text().splitlines():
        assert re.fullmatch(rf"exec --bind {box.home}\S+,/data:/in,\S+ docker://lab/x:1", call)
