"""Two nodes' folders, and a real connection between them."""

import contextlib
import os
import shutil
import socket
import threading
from types import SimpleNamespace

import pytest

from paceline.agent.formats import protocol
from paceline.agent.saved_files import copier, fetching
from paceline.agent.saved_files.folder import Folder
from paceline.agent.saved_files.serving import FileServer
from paceline.agent.saved_files.wire import SERVICE, Inquiry, Listing
from paceline.agent.system.line import Greeting, Line
from paceline.agent.system.loop import EventLoop


def saved(folder):
    return folder.saved({})


class Node:
    def __init__(self, path):
        path.mkdir(exist_ok=True)
        self.path, self.folder = path, Folder(str(path), str(path / ".paceline-copies"))
        self.server = FileServer([self.folder], "token", saved)
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self.server.serve, args=(self.listener,), daemon=True).start()

    def write(self, **files):
        for name, text in files.items():
            path = self.path / name.replace("__", "/")
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)

    def files(self):
        found = (x for x in self.path.rglob("*") if x.is_file() and x.name != ".paceline-copies")
        return {str(x.relative_to(self.path)): x.read_text() for x in found}

    def dial(self):
        return contextlib.closing(Line(socket.create_connection(self.listener.getsockname())))

    def fetch_from(self, first, attempt=0):
        with first.dial() as line:
            line.greet("token", SERVICE)
            return fetching.Fetch(line, self.folder, saved).run(0, attempt)


@pytest.fixture
def a(tmp_path):
    return Node(tmp_path / "a")


@pytest.fixture
def b(tmp_path):
    return Node(tmp_path / "b")


def test_copies_follow_their_source_and_a_nodes_own_files_stay(a, b):
    a.write(old__model="1", log="a", last="1")
    b.write(log="b", shard="b")
    (a.path / "link").symlink_to("last")
    assert b.fetch_from(a).copied == 3 and b.fetch_from(a).copied == 0
    (a.path / "old/model").unlink()
    a.write(new__model="2", last="22")
    b.fetch_from(a)
    assert b.files() == {"new/model": "2", "last": "22", "link": "22", "log": "b", "shard": "b"}
    assert not (b.path / "old").exists() and (b.path / "link").is_symlink()


def test_what_was_there_before_the_job_or_came_with_this_attempt_is_not_copied(a, b):
    a.write(earlier="", meanwhile="", fresh="")
    os.utime(a.path / "earlier", (0, 1))
    os.utime(a.path / "fresh", (0, 2**32))
    a.server.began = {0: 2**32}
    b.fetch_from(a)
    assert b.files() == {"meanwhile": ""}


def test_a_former_first_node_sets_aside_what_the_new_one_lacks(a, b):
    a.write(last="90", step90="90")
    a.folder.write(a.folder.read()._replace(source=a.folder.read().id))
    b.write(last="80")
    assert a.fetch_from(b).set_aside == 2
    aside = {name.rpartition("/")[2]: x for name, x in a.files().items() if "replaced" in name}
    assert aside == {"last": "90", "step90": "90"} and len(a.files()) == 3
    assert a.files()["last"] == "80"


def test_copies_outlive_a_first_node_that_has_lost_its_disk(a, b, tmp_path):
    a.write(model="1")
    b.fetch_from(a)
    b.fetch_from(Node(tmp_path / "wiped"))
    ((name, text),) = b.files().items()
    assert name.startswith("paceline-replaced/") and text == "1"


def test_a_save_that_is_under_way_displaces_no_whole_one(a, b):
    a.write(**{"1.json": "{}"})
    b.fetch_from(a)
    (a.path / "1.json").unlink()
    a.write(**{"2.json": "{"})
    b.fetch_from(a, attempt=None)
    assert b.files() == {"1.json": "{}"}


def test_nothing_is_copied_on_a_shared_disk(a):
    a.write(model="1")
    assert Node(a.path).fetch_from(a) == fetching.FetchOutcome()


def test_an_attempt_needs_every_file_and_a_spare_copy_takes_the_newest(a, b, monkeypatch):
    a.write(older="xxxx", newer="yy")
    os.utime(a.path / "newer", (0, 2**32))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5))
    with pytest.raises(OSError, match="Make room there"):
        b.fetch_from(a)
    assert b.files() == {}
    b.fetch_from(a, attempt=None)
    assert b.files() == {"newer": "yy"}
    b.fetch_from(a)
    assert b.files() == a.files()


def test_a_caller_without_the_token_gets_nothing(a):
    with a.dial() as line, pytest.raises(OSError):
        challenge = line.receive(Greeting).challenge
        line.send(Greeting("", protocol.proof("guess", f"caller of {SERVICE}", challenge)))
        line.send(Inquiry(0, "", None))
        line.receive(Greeting), line.receive(Listing)


def test_no_worker_starts_after_a_copy_has_broken_off_in_an_unforeseen_way(tmp_path, monkeypatch):
    def fail(text):
        told.append(text)
        loop.stop()

    monkeypatch.setattr(copier, "_SECOND_TRY", 0)
    monkeypatch.setattr(copier.Copier, "_fetch_all", lambda *_, **__: int("half"))
    told, loop, path = [], EventLoop(), str(tmp_path)
    config = SimpleNamespace(log=path, output_dir=path, host="127.0.0.1", platform_config=None)
    config.name = "second"
    context = SimpleNamespace(loop=loop, config=config, log=None)
    attempt = SimpleNamespace(nodes=2, node_rank=1, files_port=1)
    copier.Copier(context, "token").before(attempt, lambda: fail("started"), fail)
    loop.run()
    (said,) = told
    assert said.startswith("could not copy") and "half" in said
