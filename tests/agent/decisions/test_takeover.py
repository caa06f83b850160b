"""Coordinators and their successors, over a network that delays, and cuts, at will."""

import itertools
from collections import deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from paceline.agent.decisions import quorum
from paceline.agent.decisions.coordinator import Coordinator
from paceline.agent.decisions.policy import RestartLimits
from paceline.agent.decisions.roster import Member
from paceline.agent.decisions.rules import Rules
from paceline.agent.decisions.succession import Join, Lead, Succession
from paceline.agent.formats import protocol
from paceline.agent.formats.electors import Address, Role, Standing
from paceline.agent.formats.reports import FailureKind, FailureReport

TIMEOUT, BEAT, TIME_TO_STOP = 4.0, 0.5, 2.0
PAUSES = st.sampled_from([9, 5, 2, 0.5, 0])
CLOSED = "closed"
CRASH = FailureReport(FailureKind.SIGNAL, rank=0, exit_code=137)


class Line:
    """One TCP connection: in order, but as late as we like."""

    def __init__(self, node, leader, now):
        self.node, self.leader, self.core = node, leader, leader.core
        self.up, self.down = deque(), deque()
        self.heard_by_node = self.heard_by_leader = now
        self.is_open_at_leader = True
        self.is_slow = False


class Node:
    def __init__(self, number):
        self.id, self.address = str(number), Address(f"10.0.0.{number}", 1)
        self.succession = Succession(self.id, TIMEOUT)
        self.counters = protocol.JobCounters()
        self.core = self.line = self.running = None
        self.lines = {}
        self.is_alive, self.side, self.round = True, 0, 0
        self.is_frozen = False
        self.stopping_until = 0.0

    def standing(self, now):
        if self.core:
            return Standing(
                self.id, 1, Role.LEADS, self.core.quorum.views.agreed, self.core.has_quorum
            )
        role = Role.FOLLOWS if self.line or self.succession.is_bound(now) else Role.SEEKS
        return Standing(self.id, 1, role, self.succession.views.agreed)


class Takeover(RuleBasedStateMachine):
    """The parts that decide are the real ones. The sockets, and the workers, are made up."""

    @initialize(least=st.integers(1, 2), count=st.integers(2, 5), spares=st.integers(0, 2))
    def begin(self, least, count, spares):
        self.rules = Rules(
            least, max(count - spares, least), RestartLimits(10**6, 0), join_timeout=10**6
        )
        self.now, self.nodes, self.numbers = 0.0, [], itertools.count()
        self.starts = []
        for _ in range(count):
            self.nodes.append(Node(next(self.numbers)))
        self.lead(self.nodes[0])
        for node in self.nodes[1:]:
            self.connect(node, self.nodes[0])
        self.time_passes(2)

    @property
    def living(self):
        return [node for node in self.nodes if node.is_alive]

    @property
    def awake(self):
        return [node for node in self.living if not node.is_frozen]

    def lead(self, node):
        node.core = Coordinator(node.id, self.rules, self.now)
        node.core.quorum.learn(node.succession.views, node.succession.dead)
        self.connect(node, node)

    def connect(self, node, leader):
        self.hang_up(node)
        self.drop(leader, node.id)
        node.line = leader.lines[node.id] = Line(node, leader, self.now)
        member = Member(node.id, node.id, 1, None, leader.address.host, node is leader)
        member.address, member.own_port = node.address
        leader.core.join(self.now, member, node.counters)
        node.succession.heard(self.now, leader.id)
        self.accept(node, 0)
        self.tell(node, protocol.Ready(1, []))

    def hang_up(self, node):
        if node.line:
            node.line.up.append(CLOSED)
        node.line = node.running = None
        node.round = 0

    def drop(self, leader, id):
        if line := leader.lines.pop(id, None):
            line.is_open_at_leader = False
            line.down.append(CLOSED)
            if leader.core:
                leader.core.lose(self.now, id, "was lost")

    def step_down(self, node):
        node.core = None
        for id in list(node.lines):
            self.drop(node, id)

    def tell(self, node, news):
        node.line.up.append(protocol.InRound(node.round, news))

    def accept(self, node, serial):
        known = node.succession
        self.tell(node, protocol.Accept(serial, known.views, sorted(known.dead)))

    def send_out(self, leader):
        for to, message in leader.core.outbox.take() if leader.core else ():
            if isinstance(message, protocol.Start) and to == leader.id:
                self.check_a_start(leader, message)
            for id in leader.lines if to is None else leader.lines.keys() & {to}:
                leader.lines[id].down.append(message)

    def check_a_start(self, leader, start):
        takes_over = all(core is not leader.core for core, _ in self.starts)
        for other in self.awake:
            if other is not leader and other.core:
                assert other.running is not other.core, "another coordinator's workers still run"
                assert not takes_over or other.stopping_until <= self.now, "they are still stopping"
        if self.starts:
            last_core, *_ = self.starts[-1]
            earlier = {id(core) for core, *_ in self.starts}
            assert (
                leader.core is last_core
                or id(leader.core) not in earlier
                or not self.can_start(last_core)
            )
        self.starts.append((leader.core, start))

    def can_start(self, core):
        is_live = any(node.core is core for node in self.living)
        return is_live and core.quorum.is_confirmed(self.now)

    def obey(self, node, message):
        line = node.line
        if message == CLOSED:
            self.hang_up(node)
            if not line.leader.is_alive:
                node.succession.release(is_dead=True)
            elif line.leader.core is not line.core and node.side == line.leader.side:
                node.succession.release(is_dead=False)
            return
        line.heard_by_node = self.now
        node.succession.heard(self.now, line.leader.id)
        if isinstance(message, protocol.Propose | protocol.Agreed):
            node.succession.learn(message.views)
        if isinstance(message, protocol.Propose):
            self.accept(node, message.serial)
        elif isinstance(message, protocol.Remember):
            node.counters = message.counters
        elif isinstance(message, protocol.Start):
            node.running, node.round = line.core, message.round
        elif isinstance(message, protocol.Halt) and node.running:
            node.running = None
            if node.core:
                node.stopping_until = self.now + TIME_TO_STOP
            self.tell(node, protocol.Ready(1, []))

    def hear(self, line, message):
        leader, id = line.leader, line.node.id
        line.heard_by_leader = self.now
        if message == CLOSED:
            self.drop(leader, id)
            if not line.node.is_alive:
                leader.succession.dead.add(id)
                leader.core.is_dead(self.now, id)
        elif isinstance(message, protocol.Heartbeat):
            line.down.append(message)
        else:
            leader.core.receive(self.now, id, message)
            for dead in sorted(leader.core.replaced):
                leader.core.is_dead(self.now, dead)

    def flow(self):
        for _ in range(50):
            moved = False
            for node in self.awake:
                self.send_out(node)
                for line in list(node.lines.values()):
                    while line.up and line.is_open_at_leader and self.carries(line):
                        moved = True
                        self.hear(line, line.up.popleft())
                while node.line and node.line.down and self.carries(node.line):
                    moved = True
                    self.obey(node, node.line.down.popleft())
            if not moved:
                return
        raise AssertionError("they never stop talking")

    def carries(self, line):
        return line.node is line.leader or (line.node.side == line.leader.side and not line.is_slow)

    def look(self, node):
        """As `Link` does."""
        addresses = [x.address for x in quorum.electors(node.succession.views)]
        reached = {x.address: x for x in self.awake if x.side == node.side and x is not node}
        answers = {a: reached[a].standing(self.now) if a in reached else None for a in addresses}
        if node.core:
            move = node.succession.of_a_coordinator(node.standing(self.now), answers)
        elif node.line:
            return
        else:
            move = node.succession.of_a_seeker(self.now, answers)
            last = next((x for x in reached.values() if x.id == node.succession.coordinator), None)
            if move is None and last and last.core:
                move = Join(last.address)
        if isinstance(move, Join):
            self.step_down(node)
            self.connect(node, reached[move.address])
        elif isinstance(move, Lead):
            self.lead(node)

    @rule(seconds=PAUSES)
    def time_passes(self, seconds):
        for _ in range(int(seconds / BEAT)):
            self.flow()
            self.now += BEAT
            for node in self.awake:
                if node.line and self.now - node.line.heard_by_node > TIMEOUT:
                    self.hang_up(node)
                if node.line:
                    node.line.up.append(protocol.Heartbeat())
                for id, line in list(node.lines.items()):
                    if self.now - line.heard_by_leader > TIMEOUT:
                        self.drop(node, id)
                if node.core:
                    node.core.tick(self.now)
            self.flow()
            for node in self.awake:
                self.look(node)
                self.flow()

    @rule(data=st.data(), seconds=PAUSES)
    def partition(self, data, seconds):
        away = data.draw(st.sets(st.sampled_from(self.living), min_size=1))
        self.cut_off(away)
        self.time_passes(seconds)

    def cut_off(self, nodes):
        side = next(self.numbers)
        for node in nodes:
            node.side = side

    @rule(seconds=PAUSES)
    def a_coordinator_freezes_in_a_restart(self, seconds):
        """It wakes to messages that say that all are ready."""
        self.flow()
        leader = next((x for x in self.living if x.core and x.running), None)
        if leader:
            self.hear(leader.line, protocol.InRound(leader.round, CRASH))
            self.send_out(leader)
            leader.is_frozen = True
            self.time_passes(seconds)
            leader.is_frozen = False
            self.flow()
            leader.stopping_until = 0.0  # no rule can give frozen workers time to stop

    @rule()
    def heal(self):
        for node in self.nodes:
            node.side = 0
            for line in filter(None, [node.line, *node.lines.values()]):
                line.is_slow = False

    @rule(data=st.data(), is_slow=st.booleans())
    def hold_back_a_lines_messages(self, data, is_slow):
        if line := data.draw(st.sampled_from(self.living)).line:
            line.is_slow = is_slow

    @precondition(lambda self: len(self.living) > 1)
    @rule(data=st.data())
    def kill(self, data):
        node = data.draw(st.sampled_from(self.living))
        node.is_alive = False
        self.hang_up(node)
        self.step_down(node)

    @precondition(lambda self: len(self.nodes) < 9)
    @rule(data=st.data())
    def a_node_joins(self, data):
        if leaders := [node for node in self.living if node.core]:
            leader, node = data.draw(st.sampled_from(leaders)), Node(next(self.numbers))
            node.side = leader.side
            self.nodes.append(node)
            self.connect(node, leader)

    @rule(data=st.data())
    def a_worker_fails(self, data):
        node = data.draw(st.sampled_from(self.living))
        if node.running:
            self.tell(node, CRASH)

    def teardown(self):
        """Once the network is whole, a majority trains, under one coordinator."""
        if not hasattr(self, "nodes"):
            return
        self.heal()
        self.time_passes(30)
        cores = {node.running for node in self.living} - {None}
        assert len(cores) <= 1
        has_electors = all(node.succession.views.agreed for node in self.living)
        if len(self.living) == len(self.nodes) and has_electors:
            assert cores or any(node.core and node.core.verdict for node in self.nodes)


TestTakeover = Takeover.TestCase
TestTakeover.settings = settings(settings.default, max_examples=150, stateful_step_count=20)


def test_the_model_does_take_over():
    machine = Takeover()
    machine.begin(least=2, count=3, spares=0)
    machine.cut_off(machine.nodes[:1])
    machine.time_passes(9)
    first, second, third = machine.nodes
    assert first.running is None and second.running is third.running is second.core is not None
    machine.heal()
    machine.time_passes(5)
    assert first.running is second.core and second.counters.attempt == 2
