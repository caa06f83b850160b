"""What one agent sends, and the next one stores."""

import contextlib
import os
import socket
import threading

import pytest

from paceline.agent.formats.origin import Origin
from paceline.agent.formats.snapshot_header import SnapshotHeader
from paceline.agent.shard_copies import sending, wire
from paceline.agent.shard_copies.receiving import Receiver
from paceline.agent.state.store import copies, shared_memory
from paceline.agent.state.store.shared_memory import FilledSlot
from paceline.agent.system import free_memory, line

SIZE = 100_000


class Nodes:
    """One with a single rank, and the next."""

    def __init__(self, own, next_one):
        self.own, self.next = own, next_one
        self.receiver = Receiver(self.next, 1)
        self.receiver.serve_only("this attempt")
        self.listener = socket.create_server(("127.0.0.1", 0))
        arguments = (self.listener, lambda: "secret", wire.SERVICE, self.receiver.attend)
        threading.Thread(target=line.serve, args=arguments, daemon=True).start()

    def take(self, step, number):
        header = SnapshotHeader(Origin("0", 0), step, "a", 0, 1, 0, 2, 0, 0, 0, 5, SIZE)
        slot = shared_memory.pairs(self.own, 0)[0][number]
        slot.write_index(b"index")
        slot.allocate(SIZE)[:] = bytes([step]) * SIZE
        slot.set_header(header)
        return FilledSlot(header, slot)

    def send(self, part, attempt="this attempt", secret="secret"):
        connection = socket.create_connection(self.listener.getsockname())
        with contextlib.closing(line.Line(connection)) as called:
            called.greet(secret, wire.SERVICE)
            sending.send(called, attempt, [part], shared_memory.filled_slots(self.own, [0]))

    def copied_steps(self):
        found = copies.filled(self.next)
        for part in found:
            assert part.view_index() == b"index"
            assert part.view_data() == bytes([part.header.step]) * SIZE
        return sorted(part.header.step for part in found)


@pytest.fixture
def nodes():
    memories = shared_memory.create(), shared_memory.create()
    yield Nodes(*memories)
    for fd in memories:
        os.close(fd)


def test_a_copy_never_replaces_the_one_whose_step_the_sender_still_holds(nodes):
    nodes.send(nodes.take(1, 0))
    nodes.send(nodes.take(2, 1))
    nodes.send(nodes.take(3, 1))  # step 2 was not copied everywhere, and is gone
    assert nodes.copied_steps() == [1, 3]
    nodes.send(nodes.take(4, 0))
    assert nodes.copied_steps() == [3, 4]


def test_a_copy_that_breaks_off_leaves_the_last_one_whole(nodes):
    class Dying(FilledSlot):
        def view_data(self):
            raise ConnectionError

    nodes.send(nodes.take(1, 0))
    nodes.send(nodes.take(2, 1))
    with pytest.raises(ConnectionError):
        nodes.send(Dying(*nodes.take(3, 0)))
    assert nodes.copied_steps() == [2]


def test_a_part_that_is_overwritten_as_it_is_sent_does_not_count(nodes):
    part = nodes.take(1, 0)
    nodes.take(2, 0)
    with pytest.raises(sending.RefusedError):
        nodes.send(part)
    assert nodes.copied_steps() == []


@pytest.mark.parametrize("wrong", [{"secret": "another"}, {"attempt": "the last"}])
def test_nothing_is_taken_from_another_job_or_attempt(nodes, wrong):
    with pytest.raises(ConnectionError):
        nodes.send(nodes.take(1, 0), **wrong)
    assert nodes.copied_steps() == []


def test_copies_keep_to_half_of_the_free_memory(nodes, monkeypatch):
    monkeypatch.setattr(free_memory, "available", lambda: 3 * SIZE)
    with pytest.raises(sending.RefusedError, match="half of its free memory"):
        nodes.send(nodes.take(1, 0))
    monkeypatch.setattr(free_memory, "available", lambda: 4 * SIZE)
    nodes.send(nodes.take(1, 0))
    assert nodes.copied_steps() == [1]
