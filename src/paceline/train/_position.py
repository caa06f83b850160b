"""Where training is in its data, in terms that hold at any world size.

The place follows the batches that the script has received, and a step makes it final. A pass that
no step follows, such as a validation or a look at one batch, leaves the place alone.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from paceline.agent import emit
from paceline.agent.libraries.torch import random_state
from paceline.train import _backward, _callers
from paceline.train._losses import Losses
from paceline.train._passes import UNBOUNDED, Data, Pass, Place

_MOST_IDLE_PASSES = 100


class Position:
    def __init__(self, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self.steps = 0
        self.random_state: random_state.RandomState | None = None
        """That of the middle of an epoch, from a resume until the next step."""
        self.handed_out: weakref.WeakSet[Batches] = weakref.WeakSet()
        self.before_a_pass: Callable[[bool], None] = lambda _: None
        """It is told whether training stands in the middle of an epoch."""
        self._place = Place(0, 0)
        self._data: Data | None = None
        """What the place is in. None before the first step, and from an older checkpoint."""
        self._passes: dict[tuple[_callers.Site, Data], Pass] = {}
        """The latest from each site, the newest last, while they may matter."""
        self._training: Pass | None = None
        self._training_sites: set[_callers.Site] = set()
        self._leads: dict[_callers.Site, int | None] = {}
        self._finished: Pass | None = None
        """It has ended its epoch since the last step."""
        self._beside: dict[Data, Place] = {}
        """From a resume: the places in other data that was being read beside the training's."""
        self._is_outside: dict[_callers.Line | None, bool] = {}
        """For each line that reads the epoch, whether it lies outside the loop over batches."""
        self._breaks_off = False
        """The script leaves its loop in the middle of epochs, so doing so does not end one."""
        self._losses = Losses()
        self._idle_passes = 0
        self._was_asked = False
        self._lock = threading.RLock()  # a thread of the script's may fetch the batches

    @property
    def place(self) -> Place:
        return Place(self._finished.start.epoch + 1, 0) if self._finished else self._place

    @property
    def samples(self) -> int:
        return self.place.samples

    @property
    def has_batches(self) -> bool:
        return self._training is not None

    def counters(self) -> dict[str, Any]:
        """Plain values, for `restore`."""
        with self._lock:
            beside = dict(self._beside)
            for other in self._passes.values():
                if other.data != self._data and not (other.ended or other.closed):
                    beside[other.data] = other.place(other.received - other.held_back)
            return {
                "steps": self.steps,
                **self.place._asdict(),
                "data": self._data and list(self._data),
                "breaks_off": self._breaks_off,
                "beside": [[*data, *place] for data, place in beside.items()],
            }

    def restore(self, counters: Mapping[str, Any]) -> None:
        self.steps = counters["steps"]
        self._place = Place(counters["epoch"], counters["samples"])
        self._data = Data(*counters["data"]) if counters.get("data") else None
        self._breaks_off = counters.get("breaks_off", False)
        self._beside = {Data(*x[:2]): Place(*x[2:]) for x in counters.get("beside", ())}

    def epoch(self) -> int:
        """For the script.

        A script that breaks off at the last batch, or fetches ahead and skips it, gives no sign
        that the epoch is over until the loop around it asks again.
        """
        with self._lock:
            self._was_asked = True
            line, current = _callers.line(), self._current()
            if current is None or self._is_over(current):
                self._is_outside.setdefault(line, True)
            elif not (current.closed or current.has_delivered_all):
                self._is_outside[line] = False
            elif self._is_outside.setdefault(line, False) and self._is_spent(current):
                self._finished = current
            return self.place.epoch

    def step(self, batches: int) -> Callable[[], list[int]]:
        """Return what gives this rank's samples of the step."""
        samples: Callable[[], list[int]] = list
        with self._lock:
            self.steps += 1
            self.random_state, self._idle_passes = None, 0
            if current := self._trained_on():
                self._adopt(current)
                current.step(batches)
                taken = current.starts[max(current.done - batches, 0) : max(current.done, 0)]
                samples = functools.partial(self._samples_of, current, taken)
                self._leads[current.site[:1]] = current.lead
                place = current.place(current.done)
                is_late = current is self._finished and current.lead == 0
                self._place, self._finished = self.place if is_late else place, None
            for other in self._passes.values():
                other.is_fresh = False
            self._passes = {
                key: x
                for key, x in self._passes.items()
                if x is self._training or not (x.ended or x.closed)
            }
        return samples

    def shares(self, current: Pass, starts: range) -> Iterator[list[int]]:
        """This rank's, of the batches that begin at these places of the pass's order."""
        size, seed = current.data
        order = torch.arange(size)
        if seed is not None:
            shuffle = torch.Generator().manual_seed(seed * 1_000_003 + current.start.epoch)
            order = torch.randperm(size, generator=shuffle)
        for start in starts:
            batch = order[start : start + current.batch_size].tolist()
            # Every rank must take part in the step. A sample that only fills in has no weight.
            yield batch[self.rank :: self.world] or [batch[self.rank % len(batch)]]

    def _samples_of(self, current: Pass, starts: range) -> list[int]:
        return [index for share in self.shares(current, starts) for index in share]

    def start_for(self, data: Data, site: _callers.Site = ()) -> Place:
        place, earlier = self.place, self._earlier(data, site)
        if not self._is_the_trainings(data) or self._is_an_evaluation(site):
            place = self._beside.get(data, Place(place.epoch, 0))
        if earlier is None:
            return place
        if earlier is self._training and self._is_spent(earlier):
            return max(place, earlier.place(earlier.received))
        is_a_validation = earlier.ended and not self._counts(earlier)
        if earlier.has_stepped or not earlier.is_fresh or is_a_validation:
            return place
        # The same line asks again with no step in between, so it skips or accumulates.
        return earlier.place(max(earlier.received - earlier.held_back, 1))

    def begin(self, data: Data, batch_size: int) -> Pass:
        site = _callers.site()
        with self._lock:
            self.before_a_pass(self._place.samples > 0)
            new = Pass(data, batch_size, site, self.start_for(data, site))
            self._beside.pop(data, None)
            if self.random_state and self._is_the_trainings(data) and new.start == self._place:
                # A DataLoader has just drawn a seed, as an unbroken epoch does only at its start.
                random_state.restore(self.random_state)
            earlier = self._earlier(data, site)
            self._passes.pop((site, data), None)
            self._passes[site, data] = new
            new.lead = self._leads.get(site[:1])
            if earlier and earlier is self._training:
                self._breaks_off |= earlier.is_fresh and not earlier.has_delivered_all
                is_endless = earlier.thread is new.thread is not threading.main_thread()
                if is_endless and earlier.lead == UNBOUNDED and not self._is_over(earlier):
                    new.done = earlier.done - earlier.received
                elif self._is_spent(earlier) and (not earlier.lead or earlier.held_back):
                    self._finished = earlier
            _backward.ask(self._weigh)
            return new

    def end(self, ended: Pass) -> None:
        with self._lock:
            if ended.ended:
                return
            ended.ended = True
            if ended.lead or ended.held_back:  # batches are still on their way to the script
                return
            if self._counts(ended) or self._is_the_rest(ended):
                self._finished = ended
            elif ended.with_gradients and self._was_asked:
                self._was_asked = False
                self._refuse_an_endless_loop()

    def _refuse_an_endless_loop(self) -> None:
        self._idle_passes += 1
        if self._idle_passes >= _MOST_IDLE_PASSES:
            raise RuntimeError(
                f"the script has gone through Checkpoint.batches {self._idle_passes} times with no "
                "step, so the epoch never ends. Call Checkpoint.step() after each optimiser step, "
                "and check that not every batch is skipped"
            )

    def _adopt(self, current: Pass) -> None:
        is_resumed = self._training is None and self._place.samples > 0
        if is_resumed and current.start == (self._place.epoch, 0) and self.rank == 0:
            emit.warn(
                f"epoch {self._place.epoch} starts again, since batches() has another size or "
                "seed than when its place was saved"
            )
        self._training, self._data = current, current.data
        self._training_sites.add(current.site)

    def _is_the_trainings(self, data: Data) -> bool:
        return data == self._data if self._data else self._place.samples < data.size

    def _is_an_evaluation(self, site: _callers.Site) -> bool:
        """Over the training's own data, which it needs whole."""
        if torch.is_grad_enabled() or site in self._training_sites:
            return False
        rivals = [x for x in self.handed_out if self._data in (None, x.data)]
        return bool(self._training_sites) or len(rivals) > 1

    def _counts(self, one: Pass) -> bool:
        """Whether it is known to be for training."""
        is_the_trainings = self._data in (None, one.data)
        return one.has_stepped or (
            is_the_trainings and (one.site in self._training_sites or one.backwards > 0)
        )

    def _is_the_rest(self, one: Pass) -> bool:
        """What is left of an epoch after a resume may hold no step at all."""
        is_resumed = self._training is None and one.start.samples > 0
        return is_resumed and one.with_gradients and self._is_the_trainings(one.data)

    def _earlier(self, data: Data, site: _callers.Site) -> Pass | None:
        """The pass that a new one from this site follows."""
        last = self._training
        # An endless generator may be asked for its first batch from another line than for the rest.
        goes_round = last and last.lead and last.ended and last.site[:1] == site[:1]
        is_pending = last and last.data == data and not self._is_over(last)
        return self._passes.get((site, data), last if goes_round and is_pending else None)

    def _is_spent(self, one: Pass) -> bool:
        """Whether a script that has left this pass has left its epoch."""
        ran_out = one.ended and not one.held_back
        return one.has_delivered_all and (ran_out or not (self._breaks_off and one.has_stepped))

    def _is_over(self, one: Pass) -> bool:
        return self.place.epoch > one.start.epoch

    def _current(self) -> Pass | None:
        passes = reversed(self._passes.values())
        return next((x for x in passes if self._counts(x) or self._is_the_rest(x)), None)

    def _trained_on(self) -> Pass | None:
        """The pass that a step or a backward pass belongs to."""

        def likelihood(one: Pass) -> tuple[bool, ...]:
            return (
                one.backwards > 0,
                one.site in self._training_sites,
                one.with_gradients,
                one.data == self._data,
                not one.ended,
                not one.closed,
            )

        fresh = [x for x in self._passes.values() if x.is_fresh]
        training = self._training
        if training and training.done < training.received and not self._is_over(training):
            fresh = [x for x in fresh if x.data == training.data and self._counts(x)] or [training]
        fresh = [x for x in fresh if x.with_gradients or not x.ended or self._counts(x)]
        if not fresh:
            return training
        # Of two that are read side by side, the first leads. Of two looks, the later one counts.
        is_open = any(not (x.ended or x.closed) for x in fresh)
        return max(fresh if is_open else reversed(fresh), key=likelihood)

    def _weigh(self, losses: Sequence[torch.Tensor]) -> list[float]:
        size = self._size_of_the_batch()
        if not size % self.world:
            return [1.0] * len(losses)
        weight = len(range(self.rank, size, self.world)) * self.world / size
        are_balanced = (self._losses.is_balanced(x, size, self.world) for x in losses)
        return [1.0 if is_balanced and weight else weight for is_balanced in are_balanced]

    def _size_of_the_batch(self) -> int:
        """Of the one that a backward pass belongs to, on all ranks together. 0 if there is none."""
        with self._lock:
            current = self._trained_on()
            if current is None or not current.received:
                return 0
            is_used_up = current.done >= current.received or (current.ended and current.lead == 0)
            if is_used_up and (current.ended or (current.closed and not current.is_fresh)):
                return 0
            return current.backward()


class Batches:
    """This rank's share of each remaining batch of the epoch, as lists of indices."""

    def __init__(self, position: Position, size: int, batch_size: int, seed: int | None) -> None:
        if size < 1 or batch_size < position.world:
            raise ValueError(
                f"{size} samples in batches of {batch_size} leave some of {position.world} ranks "
                "with nothing. The batch size counts all ranks together"
            )
        self.data = Data(int(size), None if seed is None else int(seed))
        self._position = position
        self._batch_size = batch_size
        self._pass: Pass | None = None
        position.handed_out.add(self)

    def __len__(self) -> int:
        """During a pass it stays what it was at the start, so that a loop can find its last."""
        _callers.prevent_a_second_split(self._position.world)
        start, current = self._position.start_for(self.data), self._pass
        if current and not current.closed and current.start.epoch == start.epoch:
            start = current.start
        return len(range(start.samples, self.data.size, self._batch_size))

    def __iter__(self) -> Iterator[list[int]]:
        _callers.prevent_a_second_split(self._position.world)
        loader = _callers.loader_with_processes()
        current = self._pass = self._position.begin(self.data, self._batch_size)
        shares = self._directly(current) if loader is None else self._through(loader, current)
        del loader  # it holds this generator, and a cycle would keep its processes alive
        yield from shares

    def _directly(self, current: Pass) -> Iterator[list[int]]:
        try:
            for count, share in enumerate(self._position.shares(current, current.starts), 1):
                current.receive(count)
                yield share
            self._position.end(current)
        finally:
            current.closed = True

    def _through(self, loader: Any, current: Pass) -> Iterator[list[int]]:
        """The script receives a batch when the loader delivers the task that it went into."""
        tasks: list[int] = []
        delivered = itertools.count()
        position, reference = self._position, weakref.proxy(loader)

        def deliver() -> None:
            current.receive(bisect.bisect_right(tasks, next(delivered)))

        def end() -> None:
            current.closed = True
            position.end(current)

        def shares() -> Iterator[list[int]]:
            for share in position.shares(current, current.starts):
                tasks.append(reference._send_idx)
                yield share

        _callers.follow(loader, deliver, end)
        weakref.finalize(loader, setattr, current, "closed", True)
        return shares()
