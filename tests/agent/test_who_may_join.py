"""With no token, an unrelated job neither joins a running one nor disturbs it."""

import signal
import socket
import threading

import pytest

from paceline.agent.formats.agent_config import AgentConfig
from paceline.agent.transport.script_versions import ScriptVersions
from support.sandbox import is_alive, wait_for

MEMBER = """
    import helpers, os
    print("up", os.environ["WORLD_SIZE"])
    helpers.mark(f"a{helpers.attempt}r{helpers.rank}")
    helpers.until("done")
"""
NO_TOKEN = {"PACELINE_TOKEN": ""}


@pytest.fixture(autouse=True)
def scripts(box):
    box.script(MEMBER)
    for folder, more in (("same", ""), ("other", "    # another project\n")):
        box.write(f"{folder}/train.py", MEMBER + more)
        box.write(f"{folder}/helpers.py", (box.work / "helpers.py").read_text())


def node(box, *words, nodes="1:2", env=NO_TOKEN):
    return box.node("--nodes", nodes, *words, env=env)


def finish(box, *nodes):
    box.mark("done")
    return [node.finish() for node in nodes]


@pytest.mark.parametrize(
    ("second", "said"),
    [(("other/train.py", 1), "its script differs"), (("same/train.py", 7), "its arguments differ")],
)
def test_another_job_is_refused_and_the_first_is_not_disturbed(box, second, said):
    first = node(box, "train.py", 1)
    box.marked("a0r0")
    stranger = node(box, *second)
    refused = stranger.finish(2)
    assert said in refused.err and "PACELINE_TOKEN" in refused.err and not refused.out
    box.paceline("stop", stranger.run_id, code=None)
    assert finish(box, first)[0].lines() == ["up 1"]


def test_another_script_is_refused_before_the_job_trains(box):
    first = node(box, "--node-rank", 0, "train.py", nodes=2)
    assert (
        "its script differs" in node(box, "--node-rank", 1, "other/train.py", nodes=2).finish(2).err
    )
    second = node(box, "--node-rank", 1, "same/train.py", nodes=2)
    assert finish(box, first, second)[0].lines() == ["up 2"]


def test_a_module_is_compared_by_its_file(box):
    box.write("package/__init__.py", "")
    box.write("package/train.py", MEMBER)
    first = node(box, "--name", "job", "-m", "package.train")
    box.marked("a0r0")
    assert "its script differs" in node(box, "--name", "job", "-m", "other.train").finish(2).err
    second = node(box, "--name", "job", "-m", "same.train")
    second.wait_for("up 2")
    finish(box, first, second)


def test_a_token_admits_another_script_and_other_arguments(box):
    first = node(box, "train.py", 1, env={})
    box.marked("a0r0")
    second = node(box, "other/train.py", 7, env={})
    second.wait_for("up 2")
    finish(box, first, second)


def test_after_an_edit_only_the_new_script_may_join(box):
    first = node(box, "train.py")
    box.marked("a0r0")
    box.script(MEMBER + "    # edited\n")
    assert "its script differs" in node(box, "same/train.py").finish(2).err
    second = node(box, "train.py")
    second.wait_for("up 2")
    finish(box, first, second)


@pytest.mark.slow
def test_nodes_that_began_with_their_own_arguments_come_back_and_take_over(box):
    options = ("--node-timeout", 3)
    hold = ("--setup", "until test -e go; do sleep 0.05; done")
    nodes = [
        node(box, *options, *hold, "--node-rank", n, "train.py", n, nodes="2:3") for n in range(3)
    ]
    for member in nodes:  # only one that has been admitted gets an answer
        wait_for(lambda x=member: box.paceline("stacks", x.run_id, code=None).code == 0)
    box.mark("go")
    nodes[2].wait_for("up 3")
    nodes[2].signal_all(signal.SIGSTOP)
    nodes[1].wait_for("up 2")
    nodes[2].signal_all(signal.SIGCONT)
    nodes[2].wait_for("up 3", 2)
    nodes[0].signal_all(signal.SIGKILL)
    nodes[2].wait_for("up 2")
    finish(box, *nodes[1:])


def test_a_live_holder_of_a_rank_stays(box):
    nodes = [node(box, "--node-rank", n, "train.py", nodes=2) for n in (0, 1)]
    worker = box.marked("a0r1")
    refused = node(box, "--node-rank", 1, "train.py", nodes=2).finish(2)
    assert "still answers" in refused.err and "PACELINE_TOKEN" in refused.err
    assert is_alive(worker)
    assert finish(box, *nodes)[1].lines(1) == ["up 2"]


@pytest.mark.slow
def test_a_silent_holder_of_a_rank_is_replaced(box):
    options = ("--node-timeout", 4, "train.py")
    first, old = (node(box, "--node-rank", n, *options, nodes=2) for n in (0, 1))
    box.marked("a0r1")
    old.signal_all(signal.SIGSTOP)
    new = node(box, "--node-rank", 1, *options, nodes=2)
    new.wait_for("up 2")
    old.signal_all(signal.SIGKILL)
    finish(box, first, new)


def test_the_digest_does_not_travel(box, monkeypatch):
    first = node(box, "train.py")
    box.marked("a0r0")
    traffic = []

    def pump(source, sink):
        with source, sink:
            while data := _receive(source):
                traffic.append(data)
                sink.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as tap:
        address = f"127.0.0.1:{tap.getsockname()[1]}"
        second = node(box, "--coordinator", address, "--node-rank", 1, "train.py")
        near, far = tap.accept()[0], socket.create_connection(("127.0.0.1", box.port))
        for ends in ((near.dup(), far.dup()), (far, near)):
            threading.Thread(target=pump, args=ends, daemon=True).start()
        second.wait_for("up 2")
    wait_for(lambda: b"welcome" in b"".join(traffic).lower())
    monkeypatch.chdir(box.work)
    config = AgentConfig.read(str(next(box.home.glob(f"runs/{second.run_id}*/node-0.json"))))
    (digest,) = ScriptVersions(config, {}).digests()
    assert digest[:12].encode() not in b"".join(traffic)
    finish(box, first, second)


def _receive(sock):
    try:
        return sock.recv(65536)
    except OSError:
        return b""
