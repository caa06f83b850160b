"""What reaches the disk: every `--save-every`, at a stop, and when that disk is full."""

import json
import os
import re
import signal

import psutil
import pytest

from support import resuming
from support.mounts import with_a_tmpfs
from support.resuming import CHECKPOINT, LIGHTNING, TRAINER, flags, settings
from support.sandbox import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]

COUNTING = """
    import os, sys, time, torch
    from paceline.train import Checkpoint

    model = torch.nn.Linear(int(sys.argv[1]), 1, bias=False).requires_grad_(False)
    model.weight.zero_().requires_grad_(True)
    checkpoint = Checkpoint(model=model)
    print("begins", checkpoint.steps, *model.weight.unique().tolist())
    while not os.path.exists("end"):
        with torch.no_grad():
            model.weight += 1
        checkpoint.step()
        with open("steps", "a") as file:
            file.write(".")
        time.sleep(0.02)
"""


def steps_on_disk(box):
    files = [*box.work.glob("out/**/*.snapshot"), *box.home.glob("runs/**/*.snapshot")]
    return {int(x.name.split("-")[2]) for x in files}


def kill_everything(box, launcher):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        launcher.signal_all(number)
    launcher.finish(-signal.SIGKILL)
    wait_for(lambda: not box.processes())


def begins_consistently(result):
    step, value = re.search(r"begins (\d+) (\S+)\n", result.out).groups()
    assert int(step) == float(value)
    return int(step)


@pytest.mark.parametrize(("script", "layout"), [(TRAINER, "--procs"), (CHECKPOINT, "--nodes")])
def test_the_same_line_goes_on_after_every_process_was_killed(box, script, layout):
    """The disk has the newest one or two, and up to four older ones."""
    resuming.undisturbed(box, script, layout, 2)
    line = (layout, 2, "--resume", "--save-every", "0.3", "--output-dir", "out", script)
    launcher = box.start(*line, env=settings("found", "hang:0:55", PAUSE="0.05"))
    wait_for(lambda: (box.work / "hanging").exists() and max(steps_on_disk(box), default=0) > 20)
    wait_for(lambda: len(steps_on_disk(box)) <= 6 and not list(box.work.glob("out/**/*.partial")))
    kill_everything(box, launcher)
    kept = steps_on_disk(box)

    result = box.run(*line, env=settings("found", PAUSE="0.05"))
    assert resuming.resumed_steps(result)[0] in kept and resuming.largest_difference(box) == 0
    assert box.json("status")["verified"] == "exact" and not steps_on_disk(box)


def test_the_same_line_needs_no_output_folder_after_a_kill(box):
    box.script(COUNTING)
    line = ("--resume", "--save-every", "0.2", "--env=HF_TOKEN=made-up-1234567", "train.py", 10)
    reached = 0
    for whom in ("all", "the launcher", "the worker"):
        launcher = box.start(*line)
        launcher.wait_for("begins")
        wait_for(lambda: max(steps_on_disk(box), default=0) > reached + 5)  # noqa: B023
        if whom == "all":
            kill_everything(box, launcher)
        else:
            worker = box.json("status")["workers"][0]["pid"]
            os.kill(worker if whom == "the worker" else launcher.pid, signal.SIGKILL)
        assert begins_consistently(launcher.finish(None)) >= reached
        wait_for(lambda: not box.processes())
        reached = min(steps_on_disk(box), default=reached)

    box.mark("end")
    assert begins_consistently(box.run(*line[:-1], 11)) == 0
    assert begins_consistently(box.run("--name", "another", *line)) == 0
    box.run("--setup", "false", *line, code=None)
    result = box.run(*line)
    assert begins_consistently(result) >= reached > 0 and "takes over its" in result.err
    assert "takes over" not in box.run(*line).err


def test_the_same_line_starts_over_after_a_stop_and_says_how_to_go_on(box):
    box.script("import helpers; helpers.mark('up'); helpers.until('end')")
    first = box.start("--resume", "train.py")
    box.marked("up")
    box.paceline("stop", first.run_id)
    first.finish(143)
    box.mark("end")
    result = box.run("--resume", "train.py")
    assert f"use: paceline restart {first.run_id}" in result.err and "takes over" not in result.err


def test_a_write_neither_holds_up_training_nor_harms_the_one_before(box):
    def freeze_in_a_write():
        if not (steps_on_disk(box) and list(box.work.glob("out/**/*.partial"))):
            return None
        agent.suspend()
        wait_for(lambda: all(x.status() == "stopped" for x in threads()))
        partial = next(box.work.glob("out/**/*.partial"), None)
        if partial and partial.stat().st_size < 100e6:
            return int(partial.name.split("-")[2])
        agent.resume()
        return None

    def threads():
        return [psutil.Process(x.id) for x in agent.threads()]

    def steps():
        return (box.work / "steps").stat().st_size

    box.script(COUNTING)
    line = ("--save-every", "0.2", "--output-dir", "out", "train.py", 30_000_000)
    launcher = box.start(*line)
    wait_for((box.work / "steps").exists)
    agent = psutil.Process(box.json("status")["workers"][0]["pid"]).parent()

    held = wait_for(freeze_in_a_write, pause=0.002)
    wait_for(lambda: steps() > held + 20)  # several snapshots later
    agent.resume()
    wait_for(lambda: held in steps_on_disk(box), pause=0.002)

    cut_off = wait_for(freeze_in_a_write, pause=0.002)
    kill_everything(box, launcher)
    box.mark("end")
    assert held <= begins_consistently(box.run(*line)) < cut_off


def test_the_trainings_that_a_script_has_finished_are_saved_too(box):
    trainings = {"TRAININGS": "first weights", "OPTIONS": {"max_steps": 30}}
    resuming.undisturbed(box, TRAINER, **trainings)
    line = ("--resume", "--save-every", "0.3", "--output-dir", "out", TRAINER)
    launcher = box.start(*line, env=settings("found", "hang:0:58", PAUSE="0.05", **trainings))
    wait_for((box.work / "hanging").exists)
    kill_everything(box, launcher)

    result = box.run(*line, env=settings("found", **trainings))
    first, second = resuming.resumed_steps(result)
    assert first > 20 and second > 0 and resuming.largest_difference(box) == 0


STOP_ON_A_FULL_DISK = """
    $paceline run --detach --output-dir small/out train.py 1000000
    until [ -e steps ] && [ $(wc -c < steps) -gt 40 ]; do sleep 0.1; done
"""


def test_a_stop_on_a_full_disk_uses_another(box, need):
    box.script(COUNTING)
    (box.work / "small").mkdir()
    shell = f"{STOP_ON_A_FULL_DISK} $paceline stop train; $paceline logs; touch end\n"
    shell += "$paceline restart train; $paceline wait train; $paceline logs"
    result = with_a_tmpfs(box, need, "small", "2m", shell)
    step = int(re.search(r"No space left on device. Step (\d+) is saved in", result.err)[1])
    assert f"begins {step} {step}.0" in result.out and step > 0
    assert not list(box.home.glob("**/*.snapshot"))
    assert any(b'"saving"' in path.read_bytes() for path in box.home.glob("runs/*/*.events"))


def test_a_spare_disk_brings_nothing_back_to_an_emptied_folder(box, need):
    box.script(COUNTING)
    (box.work / "small").mkdir()
    shell = f"{STOP_ON_A_FULL_DISK} $paceline stop train; rm -r small/out; touch end\n"
    shell += "$paceline run --output-dir small/out train.py 1000000"
    assert begins_consistently(with_a_tmpfs(box, need, "small", "2m", shell)) == 0
    assert list(box.home.glob("**/*.snapshot"))


def test_a_stop_that_loses_the_state_says_so(box, need):
    """Not even the log has room."""
    box.script(COUNTING)
    (box.work / "small").mkdir()
    shell = f"""
        export PACELINE_HOME=$PWD/small/home
        mount -t tmpfs -o size=4k tmpfs /var/tmp
        {STOP_ON_A_FULL_DISK}
        cat /dev/zero > small/filler || true
        $paceline stop train || echo "status $?"
        $paceline status
        $paceline status --json > status.json
    """
    result = with_a_tmpfs(box, need, "small", "2m", shell)
    lost = json.loads((box.work / "status.json").read_text())["lost"]
    assert re.fullmatch(r"the state of step \d+, which could not .*: No space left on device", lost)
    assert "status 1" in result.out and f"has lost {lost}" in result.err and lost in result.out


def test_a_stop_with_neither_snapshots_nor_room_says_so(box, need):
    box.script(COUNTING.replace("model=model", "model=model, snapshots=False"))
    (box.work / "small").mkdir()
    shell = f'{STOP_ON_A_FULL_DISK} $paceline stop train || echo "status $?"'
    result = with_a_tmpfs(box, need, "small", "2m", shell)
    assert "status 1" in result.out and "has lost what rank 0 was saving" in result.err


def test_a_stop_at_which_the_scripts_own_save_fails_says_so(box):
    box.script("""
        import helpers, signal
        def save(*_):
            with open("/dev/full", "w") as file:
                file.write("weights")
        signal.signal(signal.SIGTERM, save)
        helpers.mark("up")
        helpers.forever()
    """)
    launcher = box.start("train.py")
    box.marked("up")
    lost = "lost what rank 0 was saving: OSError: [Errno 28] No space left on device"
    assert lost in box.paceline("stop", launcher.run_id, code=1).err
    assert lost in launcher.finish(143).err


UNCOVERED = {
    TRAINER: {"OPTIONS": {"auto_find_batch_size": True, "save_only_model": True}},
    LIGHTNING: {"OWN_STRATEGY": "1"},
}


@pytest.mark.parametrize("script", UNCOVERED)
def test_a_trainer_with_no_snapshots_saves_at_a_stop(box, script):
    resuming.undisturbed(box, script, "--procs", 2, **UNCOVERED[script])
    env = settings("found", PAUSE="0.2", **UNCOVERED[script])
    launcher = box.start(*flags(script), script, env=env)
    launcher.wait_for("step 9\n")
    box.paceline("stop", launcher.run_id)
    first = launcher.finish(143)
    assert "no snapshots are taken" in first.err and "warning" not in first.err
    saved = int(re.search(r"step (\d+) is saved in", first.err)[1])
    assert f"step {saved}\n" in first.out and f"step {saved + 1}\n" not in first.out

    result = box.paceline("restart", env=settings("found", **UNCOVERED[script]))
    assert resuming.resumed_steps(result) == [saved] and resuming.largest_difference(box) == 0


def test_a_trainer_that_cannot_save_in_time_has_lost_its_steps(box):
    env = settings("found", "hang:0:9", **UNCOVERED[TRAINER])
    launcher = box.start("--resume", "--grace", 1, TRAINER, env=env)
    wait_for((box.work / "hanging").exists)
    stop = box.paceline("stop", launcher.run_id, code=1)
    assert "has lost the steps since the last checkpoint" in stop.err
    assert "It has lost the steps" in launcher.finish(143).err


def test_a_training_that_must_begin_anew_keeps_a_copy_of_its_checkpoint(box):
    options = {"auto_find_batch_size": True, "save_strategy": "steps", "save_steps": 10}
    options["save_total_limit"] = 1
    line = ("--resume", "--output-dir", "out", TRAINER)
    box.run(*line, env=settings("found", "raise:0:15", OPTIONS=options), code=1)
    weights = (box.work / "out/trainer/checkpoint-10/model.safetensors").read_bytes()

    result = box.paceline("restart", env=settings("found", OPTIONS=options, WIDTH="17"))
    assert not (box.work / "out/trainer/checkpoint-10").exists()
    copy = re.search(r"checkpoint-10 is kept as (\S+)", result.err)[1]
    assert (box.work / copy / "model.safetensors").read_bytes() == weights


def test_a_second_trainer_that_saves_into_the_same_folder_is_refused(box):
    options = {"output_dir": "theirs", "save_strategy": "steps"}
    first = box.start("--resume", TRAINER, env=settings("found", "hang:0:2", OPTIONS=options))
    wait_for((box.work / "hanging").exists)
    second = box.run("--resume", TRAINER, env=settings("found", OPTIONS=options), code=1)
    assert f"run {first.run_id} on " in second.err and "already training into" in second.err
    box.run("--resume", TRAINER, env=settings("found", OPTIONS={"output_dir": "theirs"}))
    resuming.stop_at_the_hang(box, first)


def test_a_child_of_the_script_still_ends_on_sigterm(box):
    box.script("""
        import multiprocessing, time, torch
        from paceline.train import Checkpoint

        def child(has_begun):
            has_begun.set()
            time.sleep(100)

        Checkpoint(model=torch.nn.Linear(1, 1))
        context = multiprocessing.get_context("fork")
        has_begun = context.Event()
        process = context.Process(target=child, args=(has_begun,))
        process.start()
        has_begun.wait()
        process.terminate()
        process.join()
        print(process.exitcode)
    """)
    assert box.run("train.py").lines() == ["-15"]
