"""What a run says of steps that were lost, and of a loss that is no longer finite."""

import pytest

from paceline.agent.formats.events import ProgressSample, ResumedAt, TrainingTime
from paceline.agent.formats.reports import PaceReading
from paceline.runs.step_account import StepAccount

LOOP = """
    import helpers, os, time, torch
    from paceline.train import metric
    {seed}
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.{optimizer}
    start = 0
    if {loads} and helpers.attempt:
        weights, moments, start = torch.load("last.pt")
        model.load_state_dict(weights), optimizer.load_state_dict(moments)
    for step in range(start, 30):
        if step == 20:
            torch.save((model.state_dict(), optimizer.state_dict(), step), "last.pt")
        optimizer.zero_grad()
        model(torch.ones(8)).sum().backward()
        time.sleep(0.01)
        optimizer.step()
        if step == 26 and not helpers.attempt:
            os.kill(os.getpid(), 9)
"""
SEED, SGD, ADAM = "torch.manual_seed(0)", "SGD(model.parameters())", "Adam(model.parameters())"


@pytest.mark.slow
@pytest.mark.quick_exit
@pytest.mark.parametrize(
    "seed, optimizer, loads, repeated, is_warned_of",
    [
        (SEED, SGD, False, 27, True),
        (SEED, ADAM, True, 7, False),
        (SEED, SGD, True, None, False),
        ("", ADAM, False, None, True),
    ],
)
def test_a_plain_loop_that_resumes_or_not(box, seed, optimizer, loads, repeated, is_warned_of):
    box.script(LOOP.format(seed=seed, optimizer=optimizer, loads=loads))
    result = box.run("--max-restarts", 1, "train.py")
    assert ("attempt 1 seems to have started over" in result.err) == is_warned_of
    assert ("give --resume-from and --resume-args" in result.err) == is_warned_of
    status, report = box.json("status"), box.json("report")
    assert status["steps_repeated"] == report["steps_repeated"] == repeated
    assert status["goodput"] == report["goodput"]
    assert (status["goodput"] is None) == (repeated is None)
    assert (report["seconds"]["repeated"] > 0) == bool(repeated)
    if repeated:
        assert f"{repeated} steps" in box.paceline("status").out
        assert "repeated steps" in box.paceline("report", "--output=-").out


def test_goodput_is_the_share_of_the_time_that_went_to_steps_that_were_kept():
    account = StepAccount()
    for event in (
        TrainingTime(attempt=0, seconds=40),
        ResumedAt(attempt=1, step=5, source="", repeated=100, seconds=10),
        ProgressSample(attempt=1, node=0, pace=PaceReading(9, 0, 1, 9, []), memory={}, trained=20),
    ):
        account.add(event)
    assert (account.steps_repeated(), account.goodput(100)) == (100, 0.5)
    account.add(TrainingTime(attempt=2, seconds=5))
    assert (account.steps_repeated(), account.goodput(100)) == (None, None)


def test_a_loss_that_is_no_longer_finite_is_warned_of_once_with_its_step(box):
    box.script("""
        import helpers
        from paceline.train import metric
        for step in range(1, 30):
            metric(train_loss=float("nan") if step > 15 and helpers.rank else 1, best=float("inf"))
    """)
    lines = box.run("--procs", 2, "train.py").err.splitlines()
    words = "has not been finite since step 16"
    assert len([x for x in lines[:-1] if words in x]) == 1 and words in lines[-1]
    assert words in box.paceline("status").out and box.json("status")["not_finite_since"] == 16
    assert words in (why := box.paceline("why").out) and "Nothing has failed" not in why
