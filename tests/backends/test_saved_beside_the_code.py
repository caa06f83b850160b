"""A script that saves under a relative path, on real hosts and schedulers."""

import os
import shutil
import time

import pytest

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
    def __init__(self, box, cluster, *arguments):
        self.box, self.version = box, 0
        box.write("config", "first")
        box.write("gone/__init__.py", "")
        box.script(SCRIPT.format(version="v0"))
        cluster.detach("--nodes", 2, "train.py", *arguments)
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
    box.paceline("rm", first, job.stop())
    assert not [*box.home.glob("runs/*"), *box.root.glob("disks/*/user/.paceline/*")]


def test_sagemaker_local_continues_in_the_same_folder(box, sagemaker_local):
    job = Job(box, sagemaker_local)
    job.stop()
    box.write("config", "edited")
    assert job.restart() == "1 edited True" and "warning" not in job.told
    job.stop()
