"""A run that is disturbed in every way ends with the weights of one that is not."""

import random
import re

import pytest

from support import resuming
from support.resuming import CHECKPOINT, LIGHTNING, TRAINER, flags, settings

SCRIPTS = pytest.mark.parametrize(
    "script", [CHECKPOINT, TRAINER, LIGHTNING], ids=["checkpoint", "trainer", "lightning"]
)
# Long enough for a snapshot at nearly every step, as with a real model.
PAUSE = "0.03"


def kills(procs, seed):
    chance = random.Random(seed)
    moments = [(chance.randrange(procs), step, chance.uniform(0, 0.1)) for step in (6, 14, 21, 28)]
    return " ".join(f"kill:{rank}:{step}:{seconds:.3f}" for rank, step, seconds in moments)


def epochs(result):
    """What Lightning's script says of each epoch, and the last time counts."""
    return dict(re.findall(r"epoch (\d+) (.*)", result.out))


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(CHECKPOINT, id="checkpoint"),
        pytest.param(TRAINER, id="trainer", marks=pytest.mark.slow),
        pytest.param(LIGHTNING, id="lightning", marks=pytest.mark.slow),
    ],
)
def test_after_kills_a_raise_a_torn_snapshot_and_a_stop(box, script):
    expected = resuming.undisturbed(box, script, "--procs", 2)
    faults = f"{kills(2, seed=0)} raise:1:36 tear:0:41 hang:1:60"
    env = settings("found", faults, PAUSE=PAUSE)
    launcher = box.start(*flags(script), "--grace", 1, script, env=env)
    first = resuming.stop_at_the_hang(box, launcher)
    assert first.err.count("was killed by SIGKILL") == 5 and "started over" not in first.err
    assert len(resuming.resumed_steps(first)) == 6
    saved = int(re.search(r"step (\d+) is saved in", first.err)[1])
    second = box.paceline("restart", env={**settings("found"), "TRANSFORMERS_VERBOSITY": "info"})
    assert resuming.resumed_steps(second) == [saved] and saved > 36
    assert "Didn't find an RNG file" not in second.err
    assert resuming.largest_difference(box) == 0
    if script == TRAINER:  # no evaluation is lost, and no logged mean is another
        assert second.lines()[-1] == expected.lines()[-1]
    if script == LIGHTNING:
        assert {**epochs(first), **epochs(second)} == epochs(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        pytest.param(CHECKPOINT, id="checkpoint"),
        pytest.param(TRAINER, id="trainer", marks=pytest.mark.soak),
        pytest.param(LIGHTNING, id="lightning", marks=pytest.mark.soak),
    ],
)
@pytest.mark.parametrize("procs", [pytest.param(1, marks=pytest.mark.soak), 3])
@pytest.mark.quick_exit
def test_at_other_sizes_and_after_a_hang(box, script, procs):
    # DDP rebuilds its buckets after a first step, so three terms can be summed in another order.
    # Adam magnifies float32's rounding by chance, up to where a small loss of state could hide.
    precision = {"DTYPE": "float64" if procs == 3 else "float32"}
    resuming.undisturbed(box, script, "--procs", procs, **precision)
    faults = f"{kills(procs, seed=procs)} hang:0:36 tear:0:41"
    env = settings("found", faults, PAUSE=PAUSE, **precision)
    result = box.run(*flags(script, procs), "--hang-timeout", 8, script, env=env)
    assert len(resuming.resumed_steps(result)) >= 6 and "no progress" in result.err
    assert resuming.largest_difference(box) <= (1e-9 if procs == 3 else 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, variables",
    [
        (TRAINER, {"OPTIONS": {"dataloader_num_workers": 2}}),
        pytest.param(LIGHTNING, {"LOADER": {"num_workers": 2}}, marks=pytest.mark.soak),
    ],
    ids=["trainer", "lightning"],
)
@pytest.mark.quick_exit
def test_loader_processes_draw_the_same_numbers_early_in_an_epoch(box, script, variables):
    resuming.undisturbed(box, script, "--procs", 2, **variables)
    env = settings("found", "kill:0:11 kill:1:24", PAUSE=PAUSE, **variables)
    result = box.run(*flags(script), script, env=env)
    assert result.err.count("more than 10s into an epoch") == 1
    assert len(resuming.resumed_steps(result)) == 2 and resuming.largest_difference(box) == 0


@pytest.mark.slow
@pytest.mark.quick_exit
def test_sharded_state(box):
    resuming.undisturbed(box, CHECKPOINT, "--procs", 2, "--strategy", "fsdp")
    env = settings("found", "kill:1:11 tear:0:20 raise:0:45", PAUSE=PAUSE)
    arguments = ("--procs", 2, "--strategy", "fsdp", "--max-restarts", 2, CHECKPOINT)
    first = box.run(*arguments, env=env, code=1)
    second = box.paceline("restart", env=settings("found"))
    assert len(resuming.resumed_steps(first)) == 2 and resuming.resumed_steps(second)[0] > 20
    assert resuming.largest_difference(box) == 0


@pytest.mark.slow
@pytest.mark.quick_exit
def test_a_snapshot_belongs_to_one_call_of_train(box):
    variables = {
        "TRAININGS": "first second",
        "OPTIONS": {"save_strategy": "steps", "save_steps": 9},
    }
    resuming.undisturbed(box, TRAINER, "--procs", 2, **variables)
    env = settings("found", "kill:0:30 kill:1:90", PAUSE=PAUSE, **variables)
    result = box.run(*flags(TRAINER), TRAINER, env=env)
    in_the_first, at_its_end, in_the_second = resuming.resumed_steps(result)
    assert 0 < in_the_first < 30 < at_its_end < 64 and 0 < in_the_second < 90 - 64
    assert resuming.largest_difference(box, "first") == 0
    assert resuming.largest_difference(box, "second") == 0


@pytest.mark.gpu
@SCRIPTS
def test_on_a_gpu(box, script):
    resuming.undisturbed(box, script, "--procs", 1)
    env = settings("found", f"{kills(1, seed=0)} raise:0:36", PAUSE=PAUSE)
    result = box.run(*flags(script, 1), script, env=env)
    assert result.err.count("from a snapshot in memory") == 5 and "no more" not in result.err
    assert resuming.largest_difference(box) <= 1e-5
