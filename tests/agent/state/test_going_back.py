"""Divergence and `restart --step`, apart from what the adapters' contract covers."""

import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.agent.decisions import divergence
from paceline.agent.formats import events
from paceline.agent.formats.divergence import Course, CourseTaken, Divergence, Skip
from paceline.agent.formats.memory import RestartHistory
from paceline.agent.formats.revision import Revision
from paceline.agent.state.store import older
from paceline.runs import narration
from support.sandbox import wait_for

LOOP = """
    import os, time, torch, helpers
    from paceline.train import Checkpoint
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", enabled="SCALER" in os.environ)
    if "MASKED" in os.environ:
        model[0].mask = torch.nn.Parameter(torch.full([1], -torch.inf))
    checkpoint = Checkpoint(model=model, optimizer=optimizer, scaler=scaler, every=4, keep=9)
    for batch in checkpoint.batches(40, 2, seed=None):
        time.sleep(0.03)
        step, inputs = checkpoint.steps + 1, torch.randn(2, 2)
        loss = model(inputs * (torch.nan if str(step) == os.environ.get("POISON") else 1))[0].sum()
        optimizer.zero_grad()
        scaler.scale(loss * (torch.inf if scaler.is_enabled() and step % 5 == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        print(step, [x.sum().item() for x in model.state_dict().values()])
        checkpoint.step()
        if str(step) == os.environ.get("END"):
            raise RuntimeError
    if "MASKED_AT_THE_END" in os.environ:
        model[0].bias.data[0] = -torch.inf
        checkpoint.save()
"""


def states(result):
    return {int(step): state for step, _, state in (x.partition(" ") for x in result.lines())}


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["SCALER", "MASKED", "MASKED_AT_THE_END"])
def test_a_scalers_skips_and_the_scripts_own_infinities_are_no_divergence(box, variable):
    box.script(LOOP)
    result = box.run("train.py", env={variable: "1"})
    assert "being finite" not in result.err and box.json("status")["attempts"] == 1, result


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 10])
def test_a_skipped_step_spoils_neither_weights_nor_buffers(box, step):
    box.script(LOOP)
    result = box.run("--on-divergence", "skip", "train.py", env={"POISON": str(step)})
    assert f"Rank 0 had the samples {2 * step - 2}, {2 * step - 1}" in result.err
    assert "nan" not in states(result)[step + 1] + states(result)[20]
    assert box.json("status")["attempts"] == 3


@pytest.mark.slow
def test_the_steps_that_the_user_leaves_out_outlive_the_run(box):
    box.script(LOOP)
    box.run("train.py", env={"END": "9"}, code=1)
    box.paceline("restart", "--step", 4, "--skip", 10, env={"END": "9"}, code=1)
    last = states(box.paceline("restart"))
    assert box.json("status")["skipped_steps"][-4:] == [11, 12, 13, 14]
    weights = {step: state.split()[:4] for step, state in last.items()}
    assert weights[11] == weights[14] != weights[15]


@pytest.mark.slow
def test_older_snapshots_stay_on_disk_to_go_back_to(box):
    def steps_on_disk():
        return sorted(
            {int(x.name.split("-")[2]) for x in box.work.glob("out/*/snapshots/*.snapshot")}
        )

    box.script(LOOP.replace("every=4", "every=9999").replace("batches(40", "batches(9999"))
    launcher = box.start("--output-dir", "out", "--save-every", "1s", "train.py")
    wait_for(lambda: len(steps_on_disk()) >= 4)
    os.kill(box.json("status")["workers"][0]["pid"], signal.SIGKILL)
    first, (oldest, *later) = states(launcher.finish(137)), steps_on_disk()
    assert 3 <= len(later) <= 6
    again = box.paceline("restart", "--step", oldest, env={"END": str(oldest + 1)}, code=1)
    assert states(again) == {oldest + 1: first[oldest + 1]}
    assert len(list(box.work.glob("out/*/snapshots/unused/*.snapshot"))) >= len(later)


@pytest.mark.slow
def test_an_ended_run_is_continued_from_an_earlier_step(box):
    box.script(LOOP)
    first = states(box.run("train.py", env={"END": "18"}, code=1))
    again = states(box.paceline("restart", "--step", 11, env={"END": "14"}, code=1))
    assert again == {step: first[step] for step in range(9, 15)}
    last = states(box.paceline("restart"))
    assert min(last) in (13, 14, 15) and last[18] == first[18]


def test_a_run_that_keeps_no_state_is_not_sent_back(box):
    box.script("import helpers; helpers.mark('up'); helpers.forever()")
    launcher = box.start("train.py")
    box.marked("up")
    assert "keeps no state" in box.paceline("restart", "--step", 5, code=2).err
    assert box.json("status")["attempts"] == 1
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)


def answers(mode, steps):
    memory, found = RestartHistory(), []
    for step in steps:
        goes_back, _, memory = divergence.respond(Divergence("a", step, step), mode, memory)
        found.append(goes_back)
        if memory.skips and memory.skips[-1].last == step and found[-2:] == [True, True]:
            memory = divergence.after_it_passed(memory)[1]
    return found


def test_going_back_has_an_end():
    assert answers("retry", [7, 7]) == [True, False]
    assert answers("retry", [9, 8, 7, 6]) == [True, True, True, False]
    assert answers("skip", [x // 2 for x in range(2, 24)]) == [True] * 21 + [False]


def test_a_fault_that_passes_and_comes_again_at_once_has_an_end():
    memory, found = RestartHistory(), []
    for _ in range(4):
        goes_back, _, memory = divergence.respond(Divergence("a", 1, 7), "retry", memory)
        found.append(goes_back)
        memory = divergence.after_it_passed(memory)[1]
    assert found == [True, True, True, False]


def test_going_back_by_hand_forgets_the_later_skips():
    skips = [Skip("a", 3, 3), Skip("a", 20, 29), Skip("b", 20, 20)]
    kept = CourseTaken("a", Course(12, 2), 10).applied_to(skips)
    assert kept == [Skip("a", 3, 3), Skip("b", 20, 20), Skip("a", 11, 12)]
    assert CourseTaken("a", Course(1, 2), None).applied_to(skips) == skips


def test_the_steps_that_are_left_out_are_put_in_words_however_many_they_are():
    assert (narration.steps({7}), narration.steps({3, 4, 5, 9})) == ("step 7", "steps 3 to 5, 9")
    for skip, words in ((1, "step 5"), (10**12, "steps 5 to 1000000000004")):
        event = events.WentBack(attempt=1, step=4, back_to=None, skip=skip)
        assert narration.went_back(event).text.endswith(f"it leaves out {words}")


def test_a_plain_restart_can_be_read_by_a_job_of_an_earlier_release():
    assert b"skip" not in Revision(1).encode() and b'"skip":2' in Revision(1, skip=2).encode()


@given(st.integers(30, 400), st.integers(1, 5000))
def test_the_older_snapshots_reach_far_back_and_include_a_recent_one(saves, period):
    kept = []
    for newest in range(2 * period, saves * period, period):
        kept = older.worth_keeping([*kept, newest - period], newest, 4)
    assert len(kept) == 4 and kept[0] < 0.7 * newest and kept[-1] > 0.7 * newest


def test_older_snapshots_take_a_tenth_of_the_room_at_most(tmp_path, monkeypatch):
    for name in ("1-x.snapshot", "2-x.snapshot", "3-x.snapshot", "3-y.partial", "4-x.snapshot"):
        (tmp_path / f"ab-step-{name}").write_bytes(bytes(100))
    disk = type("Disk", (), {"f_bavail": 1800, "f_frsize": 1})
    monkeypatch.setattr(older.os, "statvfs", lambda _: disk)
    older.thin_out(str(tmp_path), "ab", 4)
    left = sorted(x.name for x in tmp_path.iterdir())
    assert len(left) == 3 and left[-1] == "ab-step-4-x.snapshot" and "partial" not in str(left)
