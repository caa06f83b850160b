"""Whose state a call gets, which of it is loaded, and what a step that is taken again shows."""

import pytest

from paceline.agent.formats.origin import Identity, Origin, Witness
from paceline.agent.libraries.transformers import epochs
from paceline.agent.state import verify
from paceline.agent.state.resume import Asker, Candidate, Known, choose, recognise

IDENTITY = Identity("shapes", "weights", [1.0, 2.0], "data", "seed", "settings", "folder")


def origin(training="new", call=0, run="this", command="line", is_finished=False, time=0, **more):
    fields = {name: more.pop(name) for name in list(more) if name in Identity._fields}
    identity = IDENTITY._replace(**fields)
    known = {"command": command, "is_finished": is_finished, "time": time}
    return Origin(training, call, identity, [run], **known, **more)


def taken(new, *old, **asker):
    found = recognise([Known(x, 10) for x in old], Asker(new, {"this"}, **asker))
    return found.known.origin.training if found.known and not found.objection else None


@pytest.mark.parametrize("field", ["shapes", "weights", "data", "seed", "settings", "loops"])
def test_a_later_attempt_takes_only_what_has_its_identity(field):
    assert taken(origin(), origin("old")) == "old"
    assert taken(origin(**{field: "other"}), origin("old")) is None


def test_a_folder_that_is_named_after_the_time_needs_the_same_lines():
    assert taken(origin(folder="later"), origin("old")) == "old"
    assert taken(origin(folder="b", site="next line"), origin("a", is_finished=True)) is None


def test_the_count_of_the_call_only_tells_equal_identities_apart():
    first, second = origin("first", 0), origin("second", 1)
    assert taken(origin(call=1), first, second) == "second"
    assert taken(origin(call=1), first, opened=["first"]) is None
    assert taken(origin(data="2"), first, origin("second", 1, data="2")) == "second"


def test_a_second_stage_is_known_though_the_first_has_rounded_anew():
    old = origin("old", 1)
    assert taken(origin(call=1, weights="", weight_sample=[1.0, 2.00001]), old) == "old"
    assert taken(origin(call=1, weights="", weight_sample=[2.0, 1.0]), old) is None


def test_another_number_of_ranks_excuses_only_what_follows_from_it():
    old = origin("old", data="2:shards", world_size=2)
    assert taken(origin(data="3:shards", settings="", world_size=3), old) == "old"
    assert taken(origin(data="other", world_size=3), origin("old", world_size=2)) is None


def test_a_restart_may_change_all_but_the_shapes_and_the_call():
    edited = origin(command="other", data="other", settings="other", weights="other")
    old = origin("old", run="earlier")
    assert taken(edited, old, continues=["earlier"]) == "old"
    assert taken(edited._replace(revision=1), origin("old")) == "old"
    assert taken(edited, old, continues=["unrelated"]) is None
    assert taken(origin(shapes="other"), old, continues=["earlier"]) is None
    assert taken(origin(loops="fold 2"), old, continues=["earlier"]) is None


def test_another_run_takes_only_an_unfinished_training_of_the_same_command():
    old = origin("old", run="earlier")
    assert taken(origin(), old) == "old"
    assert taken(origin(command="other"), old) is None
    assert taken(origin(folder="other"), old) is None
    finished = old._replace(is_finished=True)
    assert taken(origin(), finished) is None
    assert taken(origin(), finished, origin("stage 2", 1, "earlier", time=1, data="2")) == "old"


def test_a_checkpoint_wins_only_if_it_is_well_ahead_and_finite_and_complete():
    snapshot, ahead = Candidate(20, slack=5), Candidate(30, "checkpoint")
    assert choose([snapshot, ahead], True, False) == ahead
    for other in ({"step": 24}, {"is_finite": False}, {"is_complete": False}):
        assert choose([snapshot, ahead._replace(**other)], True, False) == snapshot
    assert choose([ahead._replace(is_complete=False)], True, True)


THEN = Witness(7, None, [2.0], [0.1] * 8)


@pytest.mark.parametrize(
    "now, tolerance, verified, difference",
    [
        ({}, verify.ROUNDING, "exact", ""),
        ({"weights": [-0.1, *[0.1] * 7]}, verify.ROUNDING, "exact", ""),
        ({"losses": [2.01]}, verify.HARDWARE, "close", ""),
        ({"losses": [2.01]}, verify.ROUNDING, None, "its loss was 2.01, and not 2"),
        ({"batch": 8}, verify.HARDWARE, None, "it got another batch"),
        ({"weights": [0.2] * 8}, verify.HARDWARE, None, "it changed the weights in another way"),
    ],
)
def test_a_step_that_is_taken_again(now, tolerance, verified, difference):
    assert verify.compare(THEN, THEN._replace(**now), [0.0] * 8, tolerance) == (
        verified,
        difference,
    )


def test_loader_processes_explain_another_batch_but_not_other_samples():
    then = THEN._replace(samples=1)
    augmented = then._replace(batch=8, losses=[2.5])
    assert verify.compare(then, augmented, [], verify.ROUNDING) == ("close", "")
    assert verify.compare(then, augmented._replace(samples=2), [], verify.ROUNDING).difference


def test_trainer_finishes_its_epochs_after_the_batches_have_doubled():
    place = epochs.Place(step=60, epoch=0, batches_done=30, batches_left=20)
    by_epochs = epochs.plan(epochs.Lengths(2, 50, 100), place, 1, None, is_by_epochs=True)
    assert (by_epochs.told_step, by_epochs.lengths.max_steps) == (30, 60 + 20 + 50)
    halved = epochs.Place(step=30, epoch=0, batches_done=60, batches_left=40)
    by_steps = epochs.plan(epochs.Lengths(1, 100, 100), halved, 1, None, is_by_epochs=False)
    assert by_steps.lengths.max_steps == 100 and by_steps.lengths.epochs >= 2
