"""The pure core, driven with a made-up clock."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from paceline.agent.decisions.coordinator import Coordinator
from paceline.agent.decisions.hangs import Purpose, Timeouts, Watchdog
from paceline.agent.decisions.policy import RestartLimits
from paceline.agent.decisions.roster import Member
from paceline.agent.decisions.rules import Rules
from paceline.agent.formats import codec, protocol
from paceline.agent.formats.divergence import Divergence, FaultPassed
from paceline.agent.formats.protocol import JobCounters
from paceline.agent.formats.reports import FailureKind, FailureReport


class FakeNode:
    def __init__(self, procs):
        self.procs = procs
        self.start = None
        self.unreported = []
        self.halted = self.offered = False
        self.stack_request = None
        self.revision = 0


class Job(RuleBasedStateMachine):
    """Nodes that keep to the protocol, in any order and with any fault."""

    @initialize(
        least=st.integers(1, 3),
        more=st.integers(0, 2),
        budget=st.integers(0, 3),
        hold=st.sampled_from([None, 30]),
    )
    def begin(self, least, more, budget, hold):
        limits, self.revision = RestartLimits(budget, hold=hold), 0
        self.rules = Rules(least, least + more, limits, Timeouts(hang=10), join_timeout=50)
        self.rules = self.rules._replace(allows_takeover=False)  # see test_takeover
        self.now, self.nodes, self.events = 0.0, {}, []
        self.ids = map(str, itertools.count())
        self.core = Coordinator("0", self.rules, self.now)
        for _ in range(least):
            self.join(2)
        for id in list(self.nodes):
            self.offer(id)

    def deliver(self):
        outbox = self.core.outbox.take()
        starts = []
        for to, message in outbox:
            assert protocol.parse_from_coordinator(codec.to_json(message)) == message
            if isinstance(message, protocol.Announcement):
                self.events.append(codec.to_json(message.event))
            for id in list(self.nodes) if to is None else self.nodes.keys() & {to}:
                node = self.nodes[id]
                if isinstance(message, protocol.Start):
                    assert node.offered and node.start is None
                    assert node.revision == self.revision, "old code runs"
                    starts.append((node, message))
                elif isinstance(message, protocol.Revise):
                    node.offered = False
                elif isinstance(message, protocol.Halt):
                    node.halted = True
                elif isinstance(message, protocol.CollectStacks) and node.start:
                    node.stack_request = message.request
                elif isinstance(message, protocol.Dismissed | protocol.Dropped) and id != "0":
                    del self.nodes[id]
                    self.core.lose(self.now, id, "left")
        if starts:
            self.check_and_begin(starts)
        if outbox:
            self.deliver()

    def check_and_begin(self, starts):
        assert not any(node.start for node in self.nodes.values()), "two attempts are live"
        assert self.rules.min_nodes <= len(starts) <= self.rules.max_nodes
        ranks = []
        for node_rank, (node, start) in enumerate(starts):
            node.start, node.halted, node.offered = start, False, False
            place = start.membership
            node.unreported = list(range(place.first_rank, place.first_rank + node.procs))
            ranks += node.unreported
            assert (place.node_rank, place.nodes) == (node_rank, len(starts))
        assert ranks == list(range(place.world_size)), "ranks are dense"
        shared = [(s.round, s.membership._replace(node_rank=0, first_rank=0)) for _, s in starts]
        assert all(each == shared[0] for each in shared)

    def send(self, id, news):
        start = self.nodes[id].start
        sent = codec.to_json(protocol.InRound(start.round if start else 0, news))
        self.core.receive(self.now, id, protocol.parse_from_node(sent))

    def pick(self, data, fits=lambda id, node: True):
        ids = [id for id, node in self.nodes.items() if fits(id, node)]
        return data.draw(st.sampled_from(ids)) if ids else None

    def offer(self, id):
        node = self.nodes[id]
        node.revision = self.revision
        self.send(id, protocol.Ready(1000 + int(id), [], node.revision))
        node.start, node.offered, node.stack_request = None, True, None
        self.deliver()

    def end_rank(self, id, kind, consequence=False):
        rank = self.nodes[id].unreported.pop()
        self.send(id, FailureReport(FailureKind(kind), rank=rank, consequence=consequence))
        self.deliver()

    @precondition(lambda self: len(self.nodes) < 7)
    @rule(procs=st.integers(1, 3))
    def join(self, procs):
        id = next(self.ids)
        self.nodes[id] = FakeNode(procs)
        self.core.join(self.now, Member(id, id, procs, None, "127.0.0.1", id == "0"), JobCounters())
        self.deliver()

    @rule(data=st.data())
    def become_ready(self, data):
        def idle(_, n):
            return not n.offered and (not n.start or n.halted or not n.unreported)

        if id := self.pick(data, idle):
            self.offer(id)

    @rule(
        data=st.data(), kind=st.sampled_from(["done", "exception", "signal"]), effect=st.booleans()
    )
    def a_rank_ends(self, data, kind, effect):
        if id := self.pick(data, lambda _, node: node.start and node.unreported):
            self.end_rank(id, kind, effect and kind != "done")

    @rule(data=st.data(), how=st.sampled_from(["lost", "preempted", "retired"]))
    def a_node_goes(self, data, how):
        if id := self.pick(data, lambda id, _: id != "0"):
            if how == "lost":
                del self.nodes[id]
                self.core.lose(self.now, id, "was lost")
            else:
                self.send(id, protocol.Leave(preempted=how == "preempted"))
            self.deliver()

    @rule(
        data=st.data(),
        news=st.sampled_from(
            [
                *(protocol.Redo(), protocol.Progress(), protocol.ShowStacks(), None),
                *(protocol.BlockedInCleanUp(), protocol.WatchdogFired(0, will_abort=True)),
            ]
        ),
    )
    def a_node_speaks(self, data, news):
        if id := self.pick(data, lambda _, node: node.start):
            answer = protocol.Snapshots(self.nodes[id].stack_request or 0, [], last=True)
            self.send(id, answer if news is None else news)
            self.deliver()

    @rule(data=st.data(), stranded=st.booleans())
    def a_nodes_survivors_are_stranded(self, data, stranded):
        if id := self.pick(data, lambda _, node: node.start and node.halted):
            self.send(id, protocol.Stranded(stranded))
            self.deliver()

    @precondition(lambda self: len(self.events) > 2)
    @rule(data=st.data())
    def the_user_restarts(self, data):
        self.revision += 1
        self.send(self.pick(data), protocol.Revise(self.revision))
        self.deliver()

    @rule(data=st.data())
    def a_node_offers_itself_with_old_code(self, data):
        if id := self.pick(data, lambda _, n: n.revision < self.revision and not n.start):
            self.send(id, protocol.Ready(1000 + int(id), [], self.nodes[id].revision))
            self.deliver()

    @rule(seconds=st.sampled_from([0.5, 4, 20]))
    def time_passes(self, seconds):
        end = self.now + seconds
        while (due := self.core.deadline) is not None and due <= end:
            self.now = max(due, self.now)
            self.core.tick(self.now)
            self.deliver()
            assert (self.core.deadline or end + 1) > self.now, "a deadline that never clears"
        self.now = end

    @precondition(lambda self: len(self.events) > 8)
    @rule(at_once=st.booleans())
    def stop(self, at_once):
        self.send("0", protocol.StopJob("asked", at_once))
        self.deliver()

    @invariant()
    def the_budget_is_kept(self):
        spent, last, revised = 0, -1, 0
        for event in self.events:
            if event["type"] == "failure":
                is_free = event["kind"] in ("node-lost", "preempted") or event["attempt"] < revised
                spent += not is_free
                last = event["attempt"]
            elif event["type"] == "hold":
                spent -= 1
            elif event["type"] == "revised":
                revised = event["attempt"]
            elif event["type"] == "dropped":
                spent -= 1
            elif event["type"] == "attempt":
                assert event["restarts"] == spent <= self.rules.limits.max_restarts
                assert event["attempt"] > last

    def teardown(self):
        """With no further fault, every run ends."""
        for _ in range(100):
            if not hasattr(self, "core") or self.core.verdict:
                return
            for id in list(self.nodes):
                while (
                    (node := self.nodes.get(id))
                    and node.start
                    and node.unreported
                    and not node.halted
                ):
                    self.end_rank(id, "done")
                if node and not node.offered:
                    self.offer(id)
            self.time_passes(4)
        raise AssertionError("the run never ends")


TestJob = Job.TestCase
TestJob.settings = settings(settings.default, max_examples=300, stateful_step_count=60)


def test_the_hang_clock_starts_at_the_first_progress():
    clock = Watchdog(0, Timeouts(hang=5))
    assert [clock.due(59), clock.due(60), clock.due(100)] == [None, Purpose.STALL, None]
    clock.progress(100)
    assert [clock.due(104.9), clock.due(105)] == [None, Purpose.HANG]


def test_the_clock_runs_while_ranks_wait_to_meet_and_not_in_the_slow_start_after_it():
    clock = Watchdog(0, Timeouts(hang=5))
    clock.meeting(10, ranks_wait=True)
    assert [clock.due(14), clock.due(15)] == [None, Purpose.HANG]
    clock.meeting(20, ranks_wait=False)
    assert [clock.due(79), clock.due(80)] == [None, Purpose.STALL]


def test_with_no_timeout_a_stall_is_only_ever_told_of():
    clock = Watchdog(0, Timeouts())
    clock.progress(0)
    due = {now: purpose for now in range(1000) if (purpose := clock.due(now))}
    assert due == dict.fromkeys([60, 120, 240, 480, 960], Purpose.STALL)


def test_a_node_is_dropped_at_its_second_passing_divergence():
    job = Job()
    job.begin(least=1, more=1, budget=0, hold=None)
    job.join(2)

    def restart():
        for _ in range(3):
            job.now += 2
            job.core.tick(job.now)
            job.deliver()
            for id in [id for id, node in job.nodes.items() if node.halted and node.start]:
                job.offer(id)

    job.offer("1")
    restart()
    for step in (10, 50):
        assert [x.start.membership.nodes for x in job.nodes.values()] == [2, 2]
        job.send("0", Divergence("a", step, step, ranks=[3]))
        restart()
        job.send("0", FaultPassed())
        job.deliver()
    restart()
    kinds = [x["kind"] for x in job.events if x["type"] == "failure"]
    assert kinds == ["diverged", "diverged", "hardware"]
    assert list(job.nodes) == ["0"] and job.nodes["0"].start.membership.nodes == 1
