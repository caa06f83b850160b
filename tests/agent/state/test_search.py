"""The search for state, from one set of objects to another that was made in the same way."""

import collections
import datetime
import functools
import itertools
import pickle
import random
import signal
import time

import numpy
import pytest
import torch

from paceline.agent.libraries.torch.leaves import TorchLeaves
from paceline.agent.state.interface import Captured, Restoring, UnkeepableError
from paceline.agent.state.search.changes import Changes
from paceline.agent.state.search.walk import Scope


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("value",)


def carried_over(make, train, begin=lambda _: None):
    """The trained object, and a new one that has got its changes."""
    old, new = make(), make()
    searches = [Changes(Scope({"root": x}), TorchLeaves()) for x in (old, new)]
    begin(old), begin(new), train(old)
    stored = pickle.loads(pickle.dumps(searches[0].capture().own))
    searches[1].restore(Captured(own=stored), Restoring(True, False, print))
    return old, new


def test_values_of_every_kind_come_back_in_place():
    def make():
        count = 0

        def tick():
            nonlocal count
            count += 1
            return count

        shared = torch.zeros(3)
        return Holder(
            tick=tick,
            tensors=[shared, shared, torch.zeros(100_000)],
            array=numpy.zeros(2),
            generators=(random.Random(0), numpy.random.default_rng(0), torch.Generator()),
            recent=collections.deque(maxlen=2),
            by_name=collections.defaultdict(list),
            slotted=Slotted(),
            order=iter([1, 2, 3]),
            gone=1,
        )

    def train(x):
        x.tick(), next(x.order), x.recent.extend([1, 2, 3]), x.by_name["a"].append(torch.ones(1))
        x.generators[0].random(), x.generators[1].random(), torch.rand(1, generator=x.generators[2])
        x.tensors[0].data[1], x.array[1], x.slotted.value = 5, 6, {7}
        x.tensors[2].data += 1
        x.numbers = itertools.count(4)
        del x.gone

    def look(x):
        draws = x.generators[0].random(), x.generators[1].random(), x.generators[2].get_state()
        values = x.tick(), next(x.order), next(x.numbers), x.recent, x.by_name, x.slotted.value
        return repr([draws, values, x.tensors, x.array, hasattr(x, "gone")])

    old, new = carried_over(make, train)
    assert look(new) == look(old) and new.tensors[0] is new.tensors[1]


def test_callables_hooks_and_tables_of_lists_come_back():
    def make():
        return Holder(layer=torch.nn.Linear(1, 1), by_class={c: [] for c in range(100)}, call=None)

    def train(x):
        offset = 3
        x.layer.register_forward_hook(lambda *_: torch.tensor(offset))
        x.by_class[70].append(1)
        x.call, x.counts = functools.partial(max, 5), collections.defaultdict(lambda: [offset])
        x.method, x.when, x.has_decayed = x.layer.extra_repr, datetime.datetime.now(), True

    _, new = carried_over(make, train)
    assert (new.layer(torch.ones(1)), new.by_class[70], new.call(2)) == (3, [1], 5)
    assert new.counts["any"] == [3] and new.method.__self__ is new.layer and new.has_decayed


def test_a_value_that_went_back_to_its_first_is_not_left_as_a_hook_sets_it():
    def set_rate(rate):
        return lambda x: setattr(x, "rate", rate)

    _, new = carried_over(lambda: Holder(rate=1), set_rate(1), begin=set_rate(0))
    assert new.rate == 1


def test_a_class_comes_back_though_its_first_object_is_made_anew():
    def begin(x):
        x.history, x.lists = [(0, 1.0)], [[]]

    def train(x):
        x.history.append((1, 0.5))
        x.table = collections.defaultdict(list)

    _, new = carried_over(Holder, train, begin)
    assert new.history == [(0, 1.0), (1, 0.5)] and new.table["any"] == []


def test_a_table_by_the_ids_of_parameters_finds_the_new_ones():
    def make():
        layer = torch.nn.Linear(1, 1)
        return Holder(layer=layer, moved={id(layer): torch.zeros(1)}, set_anew={})

    def train(x):
        x.moved[id(x.layer)] += 1
        x.set_anew[id(x.layer)] = 2

    _, new = carried_over(make, train)
    assert (new.moved, new.set_anew) == ({id(new.layer): 1}, {id(new.layer): 2})


def test_only_what_has_changed_is_stored():
    root = Holder(teacher=torch.nn.Linear(100, 100), counter=0)
    search = Changes(Scope({"root": root}), TorchLeaves())
    assert search.capture().own == []
    root.counter = 1
    assert len(pickle.dumps(search.capture().own)) < 200


def test_what_the_new_attempt_has_made_keeps_its_identity_and_its_files(tmp_path):
    made = []

    def begin(x):
        class Local:
            pass

        x.helper = Local()
        x.helper.total, x.helper.file = 0, (tmp_path / "log").open("a")
        made.append((x.helper, x.helper.file))

    _, new = carried_over(Holder, lambda x: setattr(x.helper, "total", 9), begin)
    assert (new.helper, new.helper.file) == made[1] and new.helper.total == 9
    for _, file in made:
        file.close()


def test_clocks_and_requests_to_stop_belong_to_the_process():
    def train(x):
        def handler(*_):
            x.stopping = True

        signal.signal(signal.SIGUSR2, handler)
        handler()
        x.began, x.t0, x.is_warm = time.time(), time.monotonic(), True

    earlier = signal.getsignal(signal.SIGUSR2)
    try:
        _, new = carried_over(lambda: Holder(stopping=False, began=None, t0=None), train)
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert vars(new) == {"stopping": False, "began": None, "t0": None, "is_warm": True}


@pytest.mark.parametrize(
    "make",
    [
        lambda: (x for x in range(9)),
        lambda: itertools.cycle(torch.utils.data.DataLoader(range(9))),
        lambda: iter(torch.utils.data.DataLoader(range(9))),
    ],
)
def test_an_iterator_whose_place_cannot_be_saved_is_named_once_it_has_moved(make):
    root = Holder(extra=make())
    search = Changes(Scope({"root": root}), TorchLeaves())
    search.capture()
    next(root.extra)
    with pytest.raises(UnkeepableError, match=r"root\.extra is an iterator"):
        search.capture()
