"""A script that saves under a relative path, on real hosts and schedulers."""

import os
import shutil
import time

import pytest

from support.clouds.sagemaker import USUAL_BUCKET
from support.sandbox import wait_for

pytestmark = pytest.mark.cluster

# Rank 0 adds one to the checkpoint in each attempt.
SCRIPT = """
import helpers, importlib.util, os, sys
found = int(open("out/ckpt").read()) if os.path.exists("out/ckpt") else 0
facts = (found, open("config").read().strip(), bool(importlib.util.find_spec("gone")))
helpers.meet()
if helpers.rank == 0:
    os.makedirs("out", exist_ok=True)
    with open("out/ckpt", "w") as file:
        file.write(str(found + 1))
    if sys.argv[1:]:
        with open("config", "w") as file:
            file.write("rewritten")
print("{version}", *facts)
helpers.forever()
"""


@pytest.fixture(params=["ssh", "slurm", "plugin"])
def cluster(request):
    return request.getfixturevalue(request.param)


class Job:
    def __init__(self, box, cluster, *arguments, options=()):
        self.box, self.version = box, 0
        box.write("config", "first")
        box.write("gone/__init__.py", "")
        box.script(SCRIPT.format(version="v0"))
        cluster.detach("--nodes", 2, *options, "train.py", *arguments)
        self.seen()

    def restart(self):
        """With an edited script."""
        self.version += 1
        self.box.script(SCRIPT.format(version=f"v{self.version}"))
        self.told = self.box.paceline("restart").err
        return self.seen()

    def seen(self):
        """What both ranks have found."""

        def lines():
            self.logs = self.box.paceline("logs")
            found = [x for rank in (0, 1) for x in self.logs.lines(rank)]
            found = [x.partition(" ")[2] for x in found if x.startswith(f"v{self.version} ")]
            return len(found) == 2 and found

        first, second = wait_for(lines, "both ranks", 90, pause=0.2)
        assert first == second
        return first

    def stop(self):
        id = self.box.json("status")["id"]
        self.box.paceline("stop", id)
        return id

    def checkpoint(self):
        """The first node's, of the latest run."""
        id = self.box.json("status")["id"]
        places = (f"home/runs/{id}", f"disks/host0/user/.paceline/{id}")
        (path,) = (x for place in places if (x := self.box.root / place / "code/out/ckpt").exists())
        return path


def test_a_restart_leaves_the_jobs_files_alone(box, cluster):
    job = Job(box, cluster, "rewrite")
    (box.work / "out").mkdir()
    shutil.copy(job.checkpoint(), box.work / "out")
    assert job.restart() == "1 rewritten True"
    box.write("config", "edited")
    assert job.restart() == "2 rewritten True"
    assert job.told.count("the job has made or changed config, out/ckpt, so it goes on") == 1
    shutil.rmtree(box.work / "out")
    assert job.restart() == "3 rewritten True"
    assert "out/ckpt, so it keeps its own version" in job.told
    job.stop()
    assert job.restart() == "4 rewritten True"
    job.stop()


def test_continued_runs_find_what_was_saved_beside_the_code(box, cluster):
    job = Job(box, cluster)
    first, saved = job.stop(), job.checkpoint().stat()
    box.write("config", "edited")
    shutil.rmtree(box.work / "gone")
    assert job.restart() == "1 edited False" and "warning" not in job.logs.err
    second = job.stop()

    box.write("out/ckpt", "100")
    os.utime(box.work / "out/ckpt", (time.time() + 60,) * 2)
    assert job.restart() == "2 edited False"
    assert job.logs.err.count("the job has made or changed out/ckpt, so it goes on") == 1
    assert os.path.samestat(job.checkpoint().stat(), saved), "it is never copied"

    box.paceline("rm", second)
    assert "Remove both" in box.paceline("rm", first, code=2).err
    job.checkpoint().unlink()
    assert job.restart() == "100 edited False", "as the warning says"
    last = job.stop()
    assert (
        "code/out/ckpt" in box.paceline("rm", first, last, code=2).err and job.checkpoint().exists()
    )
    box.paceline("rm", "--force", first, last)
    assert not [*box.home.glob("runs/*"), *box.root.glob("disks/*/user/.paceline/*")]


def test_sagemaker_local_continues_in_the_same_folder(box, sagemaker_local):
    job = Job(box, sagemaker_local)
    job.stop()
    box.write("config", "edited")
    assert job.restart() == "1 edited True" and "warning" not in job.told
    job.stop()


@pytest.mark.parametrize("cluster", ["kubernetes"], indirect=True)
def test_a_pod_keeps_the_jobs_files_through_restarts_and_its_own_death(box, cluster):
    job = Job(box, cluster, options=("--save-every", 1))
    box.write("out/ckpt", "100")
    assert job.restart() == "1 first True" and "changed out/ckpt, so it goes on" in job.told
    shutil.rmtree(box.work / "out")
    (kept,) = wait_for(lambda: [*box.work.glob("saved-beside-code/*/node-0/out/ckpt")])
    wait_for(lambda: kept.read_text() == "2")
    cluster.kubectl("delete", "pod", cluster.pods()[0], "--force", "--grace-period=0")
    wait_for(lambda: box.paceline("logs").out.count("v1 2 first") == 2, "a new pod", 200, pause=1)
    job.stop()
    assert kept.read_text() == "3"


ONCE = """
import helpers, os
found = int(open("out/ckpt").read()) if os.path.exists("out/ckpt") else 0
shard = f"out/shard-{helpers.rank}"
print("found", found, os.path.exists(shard))
helpers.meet()
os.makedirs("out", exist_ok=True)
open(shard, "w").close()
if helpers.rank == 0:
    with open("out/ckpt", "w") as file:
        file.write(str(found + 1))
"""


@pytest.mark.parametrize("cluster", ["sagemaker", "oci"], indirect=True)
def test_a_cloud_keeps_what_was_saved_beside_the_code(box, cluster):
    box.script(ONCE)
    place = ["--output-dir", f"s3://{USUAL_BUCKET}/run"]
    if "oci" in cluster.on:
        place = ["--mount", f"oci://bucket@space:{box.root}/bucket"]
        place += ["--output-dir", box.root / "bucket/run"]
    first = cluster.run("--nodes", 2, *place, "--setup", "echo > made", "train.py")
    assert first.out.count("found 0 False") == 2
    assert box.paceline("restart", timeout=200).out.count("found 1 True") == 2
    assert not list(box.root.glob("**/saved-beside-code/**/made"))


def test_a_job_whose_files_could_not_be_kept_has_not_succeeded(box, oci):
    box.write("bucket/saved-beside-code", "", box.root)
    box.script("open('model', 'w').write('trained')")
    place = [
        "--mount",
        f"oci://bucket@space:{box.root}/bucket",
        "--output-dir",
        box.root / "bucket",
    ]
    assert "has lost files that it saved beside its code" in oci.run(*place, "train.py", code=1).err


def test_no_rank_starts_without_the_first_nodes_files(box, ssh):
    job = Job(box, ssh)
    other = box.root / "disks/host1/user/.paceline" / box.json("status")["id"]
    (other / "code/out").write_text("in the way")
    box.paceline("restart", code=None)
    box.paceline("wait", code=1)
    assert "could not copy the files that the first node saved" in box.json("why")["message"]
    assert len(box.paceline("logs").lines(1)) == 1 and job.checkpoint().exists()
