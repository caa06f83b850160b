"""Runs the real command in a folder of its own."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from paceline.agent.system.network import free_port

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PACELINE = str(BIN / "paceline")
DIGITS = str(ROOT / "examples/digits/train.py")
FASHION = Path("/usr/share/datasets/fashion-mnist")

# What the machine's own settings could hide or disturb.
_DROPPED = ("OMP_NUM_THREADS", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "PYTHONUNBUFFERED")

# Workers share these through the sandbox, as a module of the user's own.
_HELPERS = '''
import os, time

rank = int(os.environ["RANK"])
attempt = int(os.environ.get("PACELINE_ATTEMPT", 0))

def mark(name):
    with open(f"{name}.partial{os.getpid()}", "w") as file:
        file.write(str(os.getpid()))
    os.rename(file.name, name)

def until(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.005)

def meet():
    """Of ranks 0 and 1, which need share no folder."""
    import socket
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank == 0:
        socket.create_server(("", port)).accept()
    while rank and socket.socket().connect_ex((host, port)):
        time.sleep(0.02)

def forever():
    while True:
        time.sleep(1)
'''


# Registered before any other exit handler, so it runs after them all.
_QUICK_EXIT = "import atexit, gc; atexit.register(gc.freeze)"


def wait_for(condition, what="the condition", timeout=180, pause=0.01):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def accuracy(result):
    return float(re.search(r"held-out accuracy ([\d.]+)", result.out)[1])


def weights(result, ranks):
    """The one fingerprint that all ranks ended with."""
    found = re.findall(r"weights (\w{16})", result.out)
    assert len(found) == ranks and len(set(found)) == 1, result
    return found[0]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Result:
    def __init__(self, code, stdout, stderr):
        self.code = code
        self.stdout, self.stderr = stdout, stderr
        self.out, self.err = (data.decode(errors="replace") for data in (stdout, stderr))

    def lines(self, rank=0):
        label = f"[{rank}] "
        return [x.removeprefix(label) for x in self.out.split("\n") if x.startswith(label)]

    def __repr__(self):
        return f"exit {self.code}\n--- stdout\n{self.out[-4000:]}\n--- stderr\n{self.err[-6000:]}"


class Background:
    """A launcher whose output goes to files."""

    def __init__(self, command, base, **options):
        self._out, self._err = base.with_suffix(".out"), base.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, **options
            )
        self.pid = self.process.pid

    def so_far(self):
        return Result(self.process.poll(), self._out.read_bytes(), self._err.read_bytes())

    def wait_for(self, text, count=1):
        def seen():
            result = self.so_far()
            found = (result.out + result.err).count(text) >= count
            assert found or result.code is None, f"ended without {text!r}: {result}"
            return found

        wait_for(seen, repr(text))

    @property
    def run_id(self):
        self.wait_for("paceline: run ")
        return self.so_far().err.partition("paceline: run ")[2][:8]

    def signal_all(self, number):
        """As if its whole machine were hit."""
        launcher = psutil.Process(self.pid)
        for process in [launcher, *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def finish(self, code=0):
        self.process.wait(120)
        result = self.so_far()
        assert code is None or result.code == code, result
        return result


class Sandbox:
    gpus = ""
    """Those that its commands see."""
    shared = None
    """A folder for all the processes of one pytest run."""

    def __init__(self, root):
        self.root = root
        self.work, self.home, self.site = root / "work", root / "home", root / "site-packages"
        self.work.mkdir()
        self.site.mkdir()
        self.env = {name: value for name, value in os.environ.items() if name not in _DROPPED}
        self.env.update(
            PACELINE_HOME=str(self.home),
            PYTHONPATH=str(self.site),
            PYTHONDONTWRITEBYTECODE="1",
            XDG_CONFIG_HOME=str(root / "config"),
            CUDA_VISIBLE_DEVICES=self.gpus,
            HF_HUB_OFFLINE="1",
            SANDBOX=str(root),
        )
        self.port = free_port()
        self.enter = []
        """Before every command: what takes it into a cluster's network."""
        self._started = []
        self.write("helpers.py", _HELPERS)

    def write(self, name, text, base=None, executable=False):
        path = (base or self.work) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        if executable:
            path.chmod(0o755)
        return path

    def script(self, text):
        return self.write("train.py", text)

    def install(self, name, text=""):
        return self.write(name if name.endswith(".py") else f"{name}.py", text, self.site)

    def exit_quickly(self):
        """Python skips its last collections, which take 2 s with transformers loaded."""
        self.install("sitecustomize", _QUICK_EXIT)

    def execute(self, *command, code=0, env=None, input=b"", cwd=None, timeout=240):
        done = subprocess.run(
            list(map(str, (*self.enter, *command))),
            cwd=cwd or self.work,
            env={k: v for k, v in {**self.env, **(env or {})}.items() if v is not None},
            input=input,
            capture_output=True,
            timeout=timeout,
        )
        result = Result(done.returncode, done.stdout, done.stderr)
        assert code is None or result.code == code, result
        return result

    def paceline(self, *arguments, **options):
        result = self.execute(PACELINE, *arguments, **options)
        assert "/paceline/cli/" not in result.err, result
        assert "/paceline/backends/" not in result.err, result
        assert "/paceline/agent/" not in result.err, result
        return result

    def run(self, *arguments, **options):
        return self.paceline("run", *arguments, **options)

    def refused(self, *arguments, **options):
        """The one line of a wrong call, which must have started nothing."""
        result = self.paceline(*arguments, code=2, **options)
        assert result.out == "" and result.err.count("\n") == 1, result
        assert not list(self.home.glob("runs/*"))
        return result.err

    def json(self, *arguments, **options):
        return json.loads(self.paceline(*arguments, "--json", **options).out)

    def background(self, *command, env=None):
        base = self.root / f"launcher{len(self._started)}"
        env = {**self.env, **(env or {})}
        words = list(map(str, (*self.enter, *command)))
        self._started.append(Background(words, base, cwd=self.work, env=env))
        return self._started[-1]

    def start(self, *arguments, **options):
        return self.background(PACELINE, "run", *arguments, **options)

    def node(self, *arguments, host=(), env=None):
        """One `paceline node` of this sandbox's job. `host`: the command that enters a machine."""
        where = () if "--coordinator" in arguments else ("--coordinator", f"127.0.0.1:{self.port}")
        env = {"PACELINE_TOKEN": "generated-" + self.root.name, **(env or {})}
        return self.background(*host, PACELINE, "node", *where, *arguments, env=env)

    def mark(self, name):
        (self.work / name).touch()

    def marked(self, name):
        """Wait for a worker's `mark`, and return its pid."""
        wait_for((self.work / name).exists, name)
        return int((self.work / name).read_text())

    def processes(self):
        """All that were started from this sandbox: they inherit its variable."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                block = Path(f"/proc/{process.pid}/environ").read_bytes()
                if f"SANDBOX={self.root}".encode() in block.split(b"\0"):
                    found.append(process)
        return found

    def clean_up(self):
        """Kill whatever is left, wait until it has gone, and return its command lines."""
        left = {}

        def kill_all():
            found = self.processes()
            for process in found:
                with contextlib.suppress(psutil.Error):
                    left.setdefault(process.pid, " ".join(process.cmdline()))
                    process.kill()
            return not found

        # A killed process stays listed until it is next scheduled, and may have forked meanwhile.
        wait_for(kill_all, "the killed processes to end")
        for launcher in self._started:
            launcher.process.wait()
        return list(left.values())
