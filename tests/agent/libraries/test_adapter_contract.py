"""What a resume does under every library. An adapter joins with `fixtures/adapters/by_NAME.py`."""

import math
import re
import shutil

import pytest

from support import journals
from support.journals import ADAPTERS, Journal, edit, follow, samples_learned, unbroken
from support.resuming import resumed_steps
from support.sandbox import PACELINE, Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]

RESUME = ("run", "--resume", "--grace", 1)
IN_ONE_FOLDER = (*RESUME, "--output-dir", "out")
IGNORING_NANS = (*RESUME, "--on-divergence", "ignore")


def scripts(in_ci):
    marks = {name: () if name in in_ci else pytest.mark.soak for name in ADAPTERS}
    cases = [pytest.param(f"by_{name}.py", id=name, marks=marks[name]) for name in ADAPTERS]
    return pytest.mark.parametrize("script", cases)


EVERY_ADAPTER = scripts(in_ci=ADAPTERS)
# Where the library matters least, CI takes the one that starts soonest.
ONE_IN_CI = scripts(in_ci=["checkpoint"])


@pytest.fixture(autouse=True)
def _scripts(box):
    journals.copy_scripts(box.work)


def assert_resumed(journal):
    """Its one attempt went on from a snapshot, and said from which."""
    (step,) = journal.beginnings()
    assert step > 0 and resumed_steps(journal.result) == [step], journal.result
    assert "from a snapshot" in journal.result.err


def assert_left_to_restart(journal):
    assert journal.beginnings() == [0], journal.result
    assert "starts at step 0" in journal.result.err and "paceline restart" in journal.result.err


def assert_follows_the_cosine(steps, lr, decay, length):
    assert [x["step"] for x in steps] == list(range(steps[0]["step"], length + 1))
    expected = [lr * (1 + math.cos(math.pi * (x["step"] - 1) / length)) / 2 for x in steps]
    assert [x["lr"] for x in steps] == pytest.approx(expected)
    assert {x["decay"] for x in steps} == {decay}


def on_two_nodes(box, folder, *arguments, faults="", code=0):
    """With no --output-dir, and so with the default folder of nodes that the user starts."""
    journal = Journal(box, faults)
    line = ("env", "-C", folder, PACELINE, "torchrun", "--nnodes", 2, "--resume")
    line += ("--master-addr", "127.0.0.1", "--master-port", box.port)
    env = {**journal.env, "PACELINE_TOKEN": "generated-" + box.root.name}
    nodes = [box.background(*line, "--node-rank", x, *arguments, env=env) for x in (0, 1)]
    journal.result, _ = (node.finish(code) for node in nodes)
    return journal


@pytest.mark.any_device
@EVERY_ADAPTER
def test_hidden_state_is_kept_and_proven_and_no_temporary_folder_is_left(box, script):
    temporary = box.root / "tmp"
    temporary.mkdir()
    line = (*RESUME, "--max-restarts", 2, script, "--hidden")
    found = follow(box, *line, faults="kill:7 kill:14", env={"TMPDIR": str(temporary)})
    assert found.results() == unbroken(script, "--hidden")
    _, *later = found.beginnings()
    assert len(later) == 2 and min(later) > 0 and resumed_steps(found.result) == later
    assert found.result.err.count("from a snapshot") == 2 and "set aside" not in found.result.err
    assert box.json("status")["verified"] == "exact"
    assert list(temporary.glob("paceline-*")) == []


@pytest.mark.any_device
@EVERY_ADAPTER
def test_state_that_no_search_reaches_is_refused_and_spends_no_restart(box, script):
    # A trainer's checkpoints have the same flaw. A `Checkpoint` loads its own in any case.
    saves = () if script == "by_checkpoint.py" else ("--save-every", 4)
    line = (*RESUME, "--max-restarts", 1, script, "--unreachable", *saves)
    found = follow(box, *line, faults="kill:11")
    assert found.results() == unbroken(script, "--unreachable")
    assert found.beginnings()[-1] == 0
    assert "set aside" in found.result.err and "starts at step 0" in found.result.err


@EVERY_ADAPTER
def test_survivors_keep_every_step_that_has_ended(box, script):
    arguments = ("--procs", 2, script, "--clip", 0.1)
    line = (*RESUME, "--max-restarts", 2, *arguments, "--rare-snapshots")
    found = follow(box, *line, faults="kill:7 raise:12", pause=0)
    assert found.beginnings() == [0, 6, 11], found.result
    assert found.results() == unbroken(*arguments)
    assert box.json("status")["verified"] == "exact"


@EVERY_ADAPTER
def test_no_fold_gets_the_state_of_another(box, script):
    """They differ only in their labels, they share a folder, and the restart skips the first."""
    line = (*RESUME, "--max-restarts", 1, script, "--folds", 7, "--save-every", 8)
    found = follow(box, *line, faults="kill:7", pause=0.03)
    before_the_kill = {(x["name"], 0): x["value"] for x in found.entries("result", attempt=0)}
    assert len(before_the_kill) == 6
    assert found.results() == {**before_the_kill, **unbroken(script)}
    assert found.beginnings(fold=0)[-1] > 0


@pytest.mark.any_device
@EVERY_ADAPTER
def test_an_unseeded_split_is_drawn_alike_in_each_attempt(box, script):
    found = follow(box, *RESUME, "--max-restarts", 1, script, "--unseeded", faults="kill:11")
    first, second = found.entries("drawn")
    assert {**first, "attempt": 1} == second
    assert found.beginnings()[-1] > 0 and "from a snapshot" in found.result.err
    assert samples_learned(found) == sorted(2 * first["torch"])


@ONE_IN_CI
def test_two_ranks_and_two_trainings_get_different_seeds(box, script):
    line = (*RESUME, "--procs", 2, script, "--unseeded", "--steps", 1)
    drawn = [x for _ in range(2) for x in follow(box, *line).entries("drawn")]
    for library in ("random", "numpy", "torch"):
        assert len({str(x[library]) for x in drawn}) == 4


@pytest.mark.any_device
@EVERY_ADAPTER
def test_restart_takes_a_new_rate_decay_length_and_batch_size(box, script):
    first = follow(box, *RESUME, script, "--size", 64, faults="raise:9", code=1)
    changed = ("--lr", 0.001, "--decay", 0.1, "--steps", 20, "--batch", 2)
    second = follow(box, "restart", "--", "--size", 64, *changed)
    assert_resumed(second)
    assert_follows_the_cosine(second.entries("step"), lr=0.001, decay=0.1, length=20)
    told = [x for x in second.result.err.splitlines() if "was" in x and "is now" in x]
    assert any("0.05" in x and "0.001" in x for x in told), second.result
    assert {len(x["samples"]) for x in second.entries("step")} == {2}
    samples = samples_learned(first, second)
    assert len(samples) == len(set(samples))


@EVERY_ADAPTER
def test_a_typo_in_a_size_loses_nothing_and_a_live_run_takes_a_new_rate(box, script):
    journal = Journal(box, "hang:10 hang:4 hang:13")
    launcher = box.background(PACELINE, *RESUME, "--hold", "5m", script, env=journal.env)
    journal.wait_for_fault(0, launcher)
    edit(box.work / "parts.py", "WIDTH = 8", "WIDTH = 80")
    box.paceline("restart")
    journal.wait_for_fault(1, launcher)
    edit(box.work / "parts.py", "WIDTH = 80", "WIDTH = 8")
    box.paceline("restart")
    journal.wait_for_fault(2, launcher)
    box.paceline("restart", "--", "--lr", 0.01)
    result = launcher.finish()
    _, with_the_typo, without_it, with_the_rate = journal.entries("begin")
    assert with_the_typo["step"] == 0 and without_it["step"] > 0, result
    (then,) = journal.entries("step", attempt=0, step=without_it["step"] + 1)
    assert without_it["weights"] == then["weights"]
    assert "set aside" in result.err and "starts at step 0" in result.err
    assert with_the_rate["step"] > 0 and "is now" in result.err
    steps = journal.entries("step", attempt=with_the_rate["attempt"])
    assert_follows_the_cosine(steps, lr=0.01, decay=0, length=16)


@pytest.mark.any_device
@EVERY_ADAPTER
def test_the_same_line_continues_an_unfinished_training_but_no_finished_one(box, script):
    line = (*IN_ONE_FOLDER, script, "--save-every", 8)
    follow(box, *line, faults="raise:7", code=1)
    second = follow(box, *line)
    assert_resumed(second)
    third = follow(box, *line, pause=0)
    assert third.beginnings() == [0], third.result
    assert second.results() == third.results() == unbroken(script)


@scripts(in_ci=["checkpoint", "trainer"])
def test_a_run_with_other_arguments_continues_nothing(box, script):
    line = (*IN_ONE_FOLDER, script, "--save-every", 4)
    follow(box, *line, "--slope", -5, "--seed", 7, faults="raise:11", code=1)
    second = follow(box, *line, pause=0)
    assert_left_to_restart(second)
    assert second.results() == unbroken(script)
    third = follow(box, *line, "--save-to", "elsewhere", "--lr", 0.001, pause=0)
    assert third.beginnings() == [0], third.result


@ONE_IN_CI
@pytest.mark.parametrize("change", ["--slope=-5", "--seed=7"], ids=["data", "weights"])
def test_the_same_line_with_another_config_continues_nothing(box, script, change):
    box.write("config", change)
    follow(box, *IN_ONE_FOLDER, script, "@config", faults="raise:11", code=1)
    box.write("config", "")
    second = follow(box, *IN_ONE_FOLDER, script, "@config", pause=0)
    assert_left_to_restart(second)
    assert second.results() == unbroken(script)


@ONE_IN_CI
def test_fresh_starts_at_step_0_deletes_nothing_and_still_resumes_itself(box, script):
    follow(box, *IN_ONE_FOLDER, script, faults="raise:14", code=1)
    earlier = {x.read_bytes() for x in box.work.glob("out/**/*.snapshot")}
    found = follow(box, *IN_ONE_FOLDER, "--fresh", "--max-restarts", 1, script, faults="kill:7")
    first, second = found.beginnings()
    assert first == 0 < second < 7 and found.results() == unbroken(script)
    assert earlier and earlier <= {x.read_bytes() for x in box.work.glob("out/**/*.snapshot")}


@ONE_IN_CI
def test_nodes_that_the_user_starts_continue_no_other_experiment_or_project(box, script):
    box.write("config", "--save-every=8\n--save-to=first")
    first = on_two_nodes(box, box.work, script, "@config")
    box.write("config", "--save-every=8\n--save-to=second\n--slope=-5\n--seed=7")
    second = on_two_nodes(box, box.work, script, "@config")
    other = box.root / "other"
    journals.copy_scripts(other)
    shutil.copy(box.work / "config", other)
    edit(other / "parts.py", "(options.slope + fold)", "7")
    third = on_two_nodes(box, other, script, "@config")
    assert [x.beginnings() for x in (first, second, third)] == [[0], [0], [0]]
    assert len({str(x.results()["fold 0", 0]) for x in (first, second, third)}) == 3


def test_the_default_folder_of_such_nodes_is_private_and_goes_with_their_runs(box):
    on_two_nodes(box, box.work, "by_checkpoint.py", "--steps", 4, "--save-every", 4)
    (file,) = box.home.glob("**/checkpoint-*/paceline.json")
    folders = [x for x in file.parents if box.home in x.parents]
    assert any(x.stat().st_mode & 0o077 == 0 for x in folders)
    runs = [x.name for x in box.home.glob("runs/*")]
    assert "add --force" in box.paceline("rm", *runs, code=2).err and file.exists()
    box.paceline("rm", "--force", *runs)
    assert not file.exists()


@pytest.mark.any_device
@EVERY_ADAPTER
def test_no_restart_goes_back_to_nans(box, script):
    """By the time of the failure, every checkpoint that the script would keep is spoilt."""
    line = (*IGNORING_NANS, "--max-restarts", 2, script, "--save-every", 2)
    found = follow(box, *line, faults="nan:7 raise:15")
    assert all(x["is_finite"] for x in found.entries("begin"))
    assert 0 < found.beginnings()[1] < 7 and found.results() == unbroken(script)


@ONE_IN_CI
def test_a_restart_that_the_user_asks_for_does_not_go_back_to_nans(box, script):
    journal = Journal(box, "nan:7")
    launcher = box.background(PACELINE, *IGNORING_NANS, script, "--steps", 9999, env=journal.env)
    journal.wait_for(lambda: journal.entries("step", step=12), launcher)
    box.paceline("restart")
    journal.wait_for(lambda: len(journal.beginnings()) > 1, launcher)
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)
    second = journal.entries("begin")[1]
    assert second["is_finite"] and 0 < second["step"] < 7


@pytest.mark.any_device
@EVERY_ADAPTER
def test_a_passing_nan_changes_nothing_and_its_rank_is_named(box, script):
    arguments = ("--procs", 1 if Sandbox.gpus else 2, script)
    found = follow(box, *RESUME, *arguments, faults="nan:7")
    assert found.results() == unbroken(*arguments) and 0 < found.beginnings()[1] < 7
    assert "step 7 was finite when it was taken again" in found.result.err, found.result
    assert Sandbox.gpus or "The numbers of rank 1 went wrong first" in found.result.err
    status = box.json("status")
    assert (status["restarts"], status["not_finite_since"]) == (0, None)
    assert status["cause"]["kind"] == "diverged"


@ONE_IN_CI
def test_a_poisoned_batch_fails_the_job_with_its_step_rank_and_samples(box, script):
    found = follow(
        box, *RESUME, "--max-restarts", 5, "--procs", 2, script, faults="poison:7", code=1
    )
    cause = box.json("why")
    assert (cause["kind"], cause["rank"], cause["attempt"]) == ("diverged", 1, 1)
    assert "at step 7" in cause["message"] and "the data or the training" in cause["message"]
    samples = ", ".join(map(str, found.entries("step", step=7, rank=1)[0]["samples"]))
    assert cause["message"].endswith(f"Rank 1 had the samples {samples}")


@EVERY_ADAPTER
def test_a_poisoned_batch_is_left_out_if_the_user_wants_that(box, script):
    line = (*RESUME, "--on-divergence", "skip", "--procs", 2, script)
    found, status = follow(box, *line, faults="poison:7"), box.json("status")
    assert (status["skipped_steps"], status["not_finite_since"], status["attempts"]) == (
        [7],
        None,
        3,
    )
    samples = ", ".join(map(str, found.entries("step", step=7, rank=1)[0]["samples"]))
    assert f"Rank 1 had the samples {samples}" in found.result.err
    assert found.result.err.rstrip().endswith("It left out step 7"), found.result
    assert b'line class="event skip"' in box.paceline("report", "--output", "-").stdout


@EVERY_ADAPTER
def test_the_user_can_go_back_and_leave_out_steps(box, script):
    journal = Journal(box)
    text = re.sub(r"(keep|save_total_limit)=2", r"\1=99", (box.work / script).read_text())
    box.write(script, text.replace("every_n_train_steps", "save_top_k=-1, every_n_train_steps"))
    line = (*IN_ONE_FOLDER, script, "--steps", 9999, "--save-every", 20)
    launcher = box.background(PACELINE, *line, env=journal.env)
    journal.wait_for(lambda: journal.entries("step", step=45), launcher)
    told = box.paceline("restart", "--step", 39, "--skip", 3).out
    journal.wait_for(lambda: len(journal.beginnings()) > 1, launcher)
    step = journal.beginnings()[1]
    assert 0 < step <= 39 and f"training goes back to step {step};" in told
    journal.wait_for(lambda: journal.entries("step", step=step + 6, attempt=1), launcher)
    assert box.json("status")["skipped_steps"] == [step + 1, step + 2, step + 3]
    assert list(box.work.rglob("unused/after-step-*/*")), "the later checkpoints are kept"

    refused = box.paceline("restart", "--step", 1, "--skip", 3, code=1)
    assert "no state of step 1 or earlier is kept" in refused.err
    journal.wait_for(lambda: len(journal.beginnings()) > 2, launcher)
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)
    assert journal.beginnings()[2] >= step and len(box.json("status")["skipped_steps"]) == 3


@scripts(in_ci=["checkpoint", "lightning"])
def test_fewer_ranks_neither_repeat_nor_skip_a_sample(box, script):
    arguments = (script, "--one-epoch", "--size", 48, "--batch", 2)
    first = follow(box, *IN_ONE_FOLDER, "--procs", 2, *arguments, faults="raise:9", code=1)
    second = follow(box, *IN_ONE_FOLDER, "--procs", 1, *arguments)
    assert_resumed(second)
    assert samples_learned(first, second) == list(range(48))


@scripts(in_ci=["checkpoint", "trainer"])
def test_the_epoch_is_finished_after_a_node_joins(box, script):
    journal = Journal(box, "hang:19")
    line = ("--nodes", "1:2", "--resume", "--grace", 1, script)
    line += ("--one-epoch", "--size", 30, "--batch", 1)
    first = box.node(*line, env=journal.env)
    journal.wait_for_fault(0, first)
    second = box.node(*line, env=journal.env)
    result, _ = first.finish(), second.finish()
    assert journal.beginnings()[-1] > 0 and journal.entries("step", rank=1), result
    samples = samples_learned(journal)
    # An odd rest is padded with one sample.
    assert set(samples) == set(range(30)) and len(samples) <= 31


@ONE_IN_CI
def test_a_kill_just_after_an_edit_does_not_fail_the_proof(box, script):
    line = (*RESUME, "--max-restarts", 1, script)
    follow(box, *line, faults="raise:9 raise:9", code=1)
    second = follow(box, "restart", "--", "--slope", 3, faults="kill:1")
    assert len(second.beginnings()) == 2 and min(second.beginnings()) > 0, second.result
    assert "a change in the arguments" in second.result.err
