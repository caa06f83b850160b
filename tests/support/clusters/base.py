"""What every place to run a job offers a test."""

import os
from pathlib import Path

import pytest

from support.sandbox import ROOT, wait_for

TESTBEDS = ROOT / "tests/testbeds"
CRDS = Path(os.environ.get("PACELINE_TEST_DATA", ROOT.parent / "shared/data")) / "crds"
IMAGE = "localhost/host:1"
# Scripts start with this, so that they share marks with the test wherever they run.
AT_HOME = """import helpers, os, signal, sys, time
os.chdir(os.environ.get("MEETING") or os.environ["PACELINE_OUTPUT_DIR"])
"""


CACHE = Path(os.environ.get("PACELINE_TEST_CACHE", Path.home() / ".cache/paceline-tests"))


def skip_without_the_vendors_data():
    """Also in CI, since that data is not ours to put into a clone."""
    if not (CRDS.exists() and CRDS.with_name("golden").exists()):
        pytest.skip(f"needs crds/ and golden/ in PACELINE_TEST_DATA, which is {CRDS.parent}")


class Cluster:
    """This machine."""

    on = ()
    is_cloud = False

    def __init__(self, box, need=None):
        self.box = box

    def options(self, *arguments):
        return (*self.on, "--output-dir", self.box.work, *arguments)

    def run(self, *arguments, **more):
        return self.box.run(*self.options(*arguments), **more)

    def start(self, *arguments, **more):
        return self.box.start(*self.options(*arguments), **more)

    def detach(self, *arguments):
        return self.run("--detach", *arguments).out.strip()

    def until(self, condition, what="the condition"):
        """Of the latest run's status."""
        return wait_for(lambda: condition(self.box.json("status")), what, 150, pause=0.5)

    def misbehave(self):
        """From now on, now and then, throttle, answer 500 and give empty pages, where it can."""

    def saved(self, name):
        """The files of that name in the nodes' output folders."""
        return list(self.box.work.glob(name))

    def leftovers(self):
        return self.box.processes()


# It resumes from its own checkpoint, needs all its ranks, and ends when the test says so.
STEPS = (
    AT_HOME
    + """
import socket
size, saved = int(os.environ["WORLD_SIZE"]), os.path.exists("step")
step = int(open("step").read()) if saved else 0
def save(*_):
    time.sleep(0.5)
    sys.exit(print("saved on SIGTERM"))
signal.signal(signal.SIGTERM, save)
address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if helpers.rank:
    while (line := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    if not line.recv(1):
        helpers.forever()
    sys.exit()
server = socket.create_server(("", address[1]))
lines = [server.accept()[0] for _ in range(size - 1)]
while not os.path.exists("done"):
    with open("partial", "w") as file:
        file.write(str(step := step + 1))
    os.rename("partial", "step")
    if saved is not None:
        print(f"attempt {helpers.attempt} of {size}", "resumed" if saved else "began")
        saved = None
    time.sleep(0.05)
for line in lines:
    line.send(b".")
"""
)
