"""`paceline doctor`, on this machine and on each platform."""

import json
import os
import sys
import venv

import pytest

from paceline.runs.doctor import examination, machine
from support.sandbox import PACELINE


def findings(box, *arguments, **options):
    found = box.json("doctor", *arguments, **options)["findings"]
    assert all(x["remedy"] for x in found if x["state"] != "ok")
    return {x["check"]: (x["state"], f"{x['detail']} / {x['remedy']}") for x in found}


def test_a_healthy_machine_and_a_real_all_reduce(box):
    found = findings(box, "--nodes=2", "--all-reduce")
    assert {"interpreter", "frameworks", "accelerators", "/dev/shm", "open files"} < found.keys()
    assert "torch 2." in found["frameworks"][1]
    assert found["all-reduce"] == ("ok", "2 ranks on 2 nodes agree on a sum, through torch / ")
    assert box.json("ls") == []


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "tensorflow", "horovod", "mpi"])
def test_an_all_reduce_through_each_other_framework(box, framework):
    assert findings(box, "--framework", framework, "--all-reduce")["all-reduce"][0] == "ok"


@pytest.mark.slow
def test_an_all_reduce_that_fails_is_a_problem_with_its_cause(box):
    found = findings(box, "--all-reduce", "--env=GLOO_SOCKET_IFNAME=nowhere", code=1)
    assert found["all-reduce"][0] == "problem" and "nowhere" in found["all-reduce"][1]


@pytest.mark.slow
def test_a_bare_python_a_missing_one_and_an_unusable_store(box):
    venv.create(box.root / "bare")
    bare = ("--python", box.root / "bare/bin/python")
    assert findings(box, *bare)["frameworks"][0] == "warning"
    found = findings(box, *bare, "--framework=mpi", "--all-reduce", code=1)
    assert "pip install mpi4py" in found["frameworks"][1] and found["all-reduce"][0] == "note"
    assert findings(box, "--python=/bin/true", code=1)["interpreter"][0] == "problem"
    assert "does not support" in findings(box, *bare, "--gpus=8", code=1)["settings"][1]
    assert findings(box, *bare, "--secret=UNSET", code=1)["secrets"][0] == "problem"
    home = {"PACELINE_HOME": str(box.work / "helpers.py")}
    assert findings(box, *bare, env=home, code=1)["run store"][0] == "problem"


def test_a_small_dev_shm_a_low_file_limit_and_a_broken_torch(box, need):
    need(os.geteuid() == 0, "root, to mount")
    box.install("torch", "raise OSError('libcudnn.so.9: cannot open')")
    script = f"mount -t tmpfs -o size=64m tmpfs /dev/shm; ulimit -Sn 1024; {PACELINE} doctor"
    out = box.execute("unshare", "--mount", "sh", "-ec", script, code=1).out
    for said in ("64 MiB free", "--shm-size", "up to 1024", "ulimit -n", "libcudnn.so.9"):
        assert said in out


def test_devices_that_torch_cannot_use(box):
    facts = json.loads(box.execute(sys.executable, examination.__file__).out.partition(" ")[2])
    for usable, state in ((0, "problem"), (2, "ok")):
        found = machine.findings({**facts, "torch": {"usable": usable}}, "auto", "2 x NVIDIA L4")
        assert [x.state for x in found if x.check == "accelerators"] == [state]


@pytest.mark.cluster
@pytest.mark.parametrize("platform", ["slurm", "kubernetes", "sagemaker", "oci"])
def test_a_platform_takes_us_and_its_nodes_reach_each_other(box, request, platform):
    on = request.getfixturevalue(platform).on
    found = findings(box, *on)
    assert found["access"][0] == "ok" and found["nodes"][0] == "note"
    found = findings(box, *on, "--nodes=2", "--procs=1", "--all-reduce")
    assert found["interpreter"][0] == "ok" and "2 ranks on 2 nodes" in found["all-reduce"][1]
    assert box.json("ls") == []


@pytest.mark.cluster
def test_a_partition_that_slurm_lacks(box, slurm):
    state, text = findings(box, *slurm.on, "-o", "partition=nowhere", code=1)["access"]
    assert state == "problem" and "sinfo" in text


@pytest.mark.cluster
def test_rights_that_kubernetes_withholds(box, kubernetes):
    kubernetes.kubectl("create", "role", "little", "--verb=list", "--resource=pods")
    box.enter += kubernetes.with_the_role("little")
    state, text = findings(box, *kubernetes.on, code=1)["rights"]
    del box.enter[-2:]
    assert state == "problem" and "create, patch, get, delete jobs" in text
    assert "; deletecollection pods;" in text
