"""`Checkpoint.batches` keeps its place in loops of many shapes."""

import itertools
import queue
import threading

import pytest
import torch
from torch.utils.data import DataLoader

from paceline.train import Checkpoint

SIZE, BATCH, EPOCHS = 22, 4, 2


class KilledError(Exception):
    pass


class Run:
    """It records the samples of each step, and saves and dies after a chosen one."""

    def __init__(self, folder, source="direct", dies_at=None, size=SIZE, backward=True):
        self.model = torch.nn.Linear(1, 1)
        self.checkpoint = Checkpoint(model=self.model, folder=folder)
        self.size, self.dies_at, self.backward = size, dies_at, backward
        self.source = SOURCES[source]
        self.batches = self.source(self.checkpoint.batches(size, BATCH))
        self.steps, self.pending, self.rounds = [], [], 0

    def goes_on(self):
        self.rounds += 1
        assert self.rounds < 60, "it never ends"
        return self.checkpoint.epoch < EPOCHS

    def train(self, batch):
        self.pending += map(int, batch)
        if self.backward:
            self.model(torch.ones(1)).sum().backward()

    def step(self, batches=1):
        self.steps.append(self.pending)
        self.pending = []
        self.checkpoint.step(batches)
        if self.checkpoint.steps == self.dies_at:
            self.checkpoint.save()
            raise KilledError


class OneAhead:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        batches = iter(self.batches)
        held = next(batches)
        for following in batches:
            yield held
            held = following
        yield held


class InAThread(OneAhead):
    def __iter__(self):
        def fetch():
            for batch in itertools.chain(self.batches, [None]):
                fetched.put(batch)

        fetched = queue.Queue()
        threading.Thread(target=fetch).start()
        return iter(fetched.get, None)


class Listed(OneAhead):
    def __iter__(self):
        return iter(list(self.batches))


def accelerated(batches):
    from accelerate.data_loader import DataLoaderShard

    return DataLoaderShard(range(SIZE), batch_sampler=batches)


def loader(**options):
    return lambda batches: DataLoader(range(SIZE), batch_sampler=batches, **options)


SOURCES = {
    "direct": lambda batches: batches,
    "loader": loader(),
    "processes": loader(num_workers=1, prefetch_factor=3),
    "persistent": loader(num_workers=1, persistent_workers=True),
    "accelerate": accelerated,
    "one ahead": OneAhead,
    "thread": InAThread,
    "list": Listed,
}


def order(epoch, size=SIZE):
    samples = torch.randperm(size, generator=torch.Generator().manual_seed(epoch)).tolist()
    return [samples[at : at + BATCH] for at in range(0, size, BATCH)]


ALL = order(0) + order(1)
FULL = [batch for batch in ALL if len(batch) == BATCH]
BAD = [order(0)[0], order(0)[3], order(1)[2]]


def plain(run):
    while run.goes_on():
        for batch in run.batches:
            run.train(batch)
            run.step()


def counts_its_own_epochs(run):
    for _ in range(run.checkpoint.epoch, EPOCHS):
        for batch in run.batches:
            run.train(batch)
            run.step()


def drops_the_last(run):
    while run.goes_on():
        for batch in run.batches:
            if len(batch) == BATCH:
                run.train(batch)
                run.step()


def breaks_at_the_last(run):
    while run.goes_on():
        for batch in run.batches:
            if len(batch) < BATCH:
                break
            run.train(batch)
            run.step()


def skips_some(run):
    while run.goes_on():
        for batch in run.batches:
            if list(map(int, batch)) not in BAD:
                run.train(batch)
                run.step()


def breaks_early(run):
    while run.goes_on():
        for at, batch in enumerate(run.batches):
            if at == 2:
                break
            run.train(batch)
            run.step()


def leaves_a_remainder(run, said=4):
    while run.goes_on():
        run.pending = []
        for at, batch in enumerate(run.batches, 1):
            run.train(batch)
            if at % 4 == 0:
                run.step(said)


def does_not_say_how_many(run):
    leaves_a_remainder(run, 1)


def steps_after_the_loop(run):
    while run.goes_on():
        for at, batch in enumerate(run.batches, 1):
            run.train(batch)
            if at % 4 == 0:
                run.step()
        run.step()


def validates(run):
    def validate(batches):
        assert sum(map(len, batches)) == 9

    kept = run.checkpoint.batches(9, 2, seed=None)
    validate(kept)
    while run.goes_on():
        validate(run.checkpoint.batches(9, 2))
        for batch in run.source(run.checkpoint.batches(SIZE, BATCH)):
            run.train(batch)
            validate(kept)
            run.step()
            next(iter(kept))
        with torch.no_grad():
            assert sum(map(len, run.checkpoint.batches(SIZE, BATCH))) == SIZE


def looks_first(run):
    for _ in range(2):
        next(iter(run.batches))
    plain(run)


def one_at_a_time(run):
    while run.goes_on():
        batch = next(iter(run.batches))
        if len(batch) == BATCH:
            run.train(batch)
            run.step()


def cycles(run):
    def endless():
        while True:
            yield from run.batches

    batches = endless()
    while run.checkpoint.steps < 3:
        for _ in range(4):
            run.train(next(batches))
        run.step()


def fetches_across_epochs(run):
    def endless():
        while True:
            yield from run.batches

    batches = iter(OneAhead(endless()))
    while run.checkpoint.steps < len(ALL):
        run.train(next(batches))
        run.step()


def joined(*groups):
    return [list(itertools.chain(*group)) for group in groups]


EXPECTED = {
    plain: ALL,
    counts_its_own_epochs: ALL,
    drops_the_last: FULL,
    breaks_at_the_last: FULL,
    skips_some: [batch for batch in ALL if batch not in BAD],
    breaks_early: ALL,
    leaves_a_remainder: joined(ALL[:4], ALL[6:10]),
    does_not_say_how_many: joined(ALL[:4], ALL[6:10]),
    steps_after_the_loop: joined(ALL[:4], ALL[4:6], ALL[6:10], ALL[10:]),
    validates: ALL,
    looks_first: ALL,
    one_at_a_time: FULL,
    cycles: joined(ALL[:4], ALL[4:8], ALL[8:]),
    fetches_across_epochs: ALL,
}
CASES = [
    *itertools.product(EXPECTED, ["direct", "loader"]),
    *itertools.product([plain, counts_its_own_epochs, drops_the_last], list(SOURCES)[4:]),
    *itertools.product(
        [skips_some, breaks_at_the_last, breaks_early, does_not_say_how_many, steps_after_the_loop],
        ["accelerate"],
    ),
    *(pytest.param(x, "processes", marks=pytest.mark.slow) for x in (skips_some, drops_the_last)),
    *(pytest.param(x, "persistent", marks=pytest.mark.slow) for x in (plain, breaks_early)),
]


@pytest.mark.parametrize(("loop", "source"), CASES)
def test_a_loop_takes_the_same_steps_unbroken_and_resumed(tmp_path, loop, source):
    expected = EXPECTED[loop]
    whole = Run(tmp_path / "whole", source)
    loop(whole)
    assert whole.steps == expected and whole.checkpoint.epoch == EPOCHS
    moments = {3} if source in ("processes", "persistent") else {1, 3, 5, 6}
    for dies_at in moments & set(range(len(expected))):
        first = Run(tmp_path / str(dies_at), source, dies_at)
        with pytest.raises(KilledError):
            loop(first)
        second = Run(tmp_path / str(dies_at), source)
        loop(second)
        assert first.steps + second.steps == expected, dies_at


@pytest.mark.parametrize("loop", [drops_the_last, does_not_say_how_many, validates, skips_some])
def test_the_place_needs_no_backward_pass(tmp_path, loop):
    first = Run(tmp_path, dies_at=1, backward=False)
    with pytest.raises(KilledError):
        loop(first)
    second = Run(tmp_path, backward=False)
    loop(second)
    assert first.steps + second.steps == EXPECTED[loop]


@pytest.mark.parametrize("size", [7, 30])
def test_with_other_data_the_epoch_starts_again(tmp_path, size):
    with pytest.raises(KilledError):
        plain(Run(tmp_path, dies_at=4))
    run = Run(tmp_path, size=size)
    with pytest.warns(UserWarning, match="epoch 0 starts again"):
        plain(run)
    assert run.steps == order(0, size) + order(1, size)


def test_data_that_is_read_beside_the_trainings_keeps_its_place_too(tmp_path):
    def loop(run):
        while run.goes_on():
            for one, other in zip(run.batches, run.checkpoint.batches(50, 3), strict=False):
                run.train(one + other)
                run.step()
        return run.steps

    first = Run(tmp_path / "parts", dies_at=3)
    with pytest.raises(KilledError):
        loop(first)
    assert first.steps + loop(Run(tmp_path / "parts")) == loop(Run(tmp_path / "whole"))


def test_the_length_holds_during_a_pass(tmp_path):
    run = Run(tmp_path)
    for _ in run.batches:
        assert len(run.batches) == 6
        run.step()


def test_what_cannot_work_is_an_error(tmp_path):
    checkpoint = Checkpoint(model=torch.nn.Linear(1, 1), folder=tmp_path)
    with pytest.raises(RuntimeError, match="times with no step"):
        while checkpoint.epoch < 1:
            list(checkpoint.batches(3, 4))
    with pytest.raises(RuntimeError, match="in_order=False"):
        iter(loader(num_workers=1, in_order=False)(checkpoint.batches(SIZE, BATCH)))
