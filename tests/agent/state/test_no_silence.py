"""A run that cannot keep its steps says so."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]


def test_a_jax_loop_is_told_that_resume_does_nothing_and_that_it_started_over(box):
    box.script("""
        import os, signal, time
        import helpers, jax
        weight, gradient = 0.0, jax.jit(jax.grad(lambda w: (w - 3.0) ** 2))
        for step in range(60):
            time.sleep(0.05)
            weight -= 0.01 * gradient(weight)
            if (helpers.attempt, step) == (0, 50):
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    result = box.run("--resume", "--max-restarts", 1, "train.py", env={"JAX_PLATFORMS": "cpu"})
    before_the_kill, _, after_it = result.err.partition("SIGKILL")
    assert "--resume does nothing here" in before_the_kill and "started over" in after_it


@pytest.mark.parametrize("rank", [0, 1])
def test_any_rank_that_cannot_take_its_snapshot_is_told_of(box, rank):
    box.script(f"""
        import time
        import helpers, torch
        from paceline.train import Checkpoint, distribute

        class Fragile:
            def state_dict(self):
                if steps >= 5 and helpers.rank == {rank}:
                    raise RuntimeError("no memory to pin")
                return {{}}

            def load_state_dict(self, state):
                pass

        model, steps = distribute(torch.nn.Linear(8, 1)), 0
        optimizer = torch.optim.AdamW(model.parameters())
        checkpoint = Checkpoint(model=model, optimizer=optimizer, fragile=Fragile())
        for steps in range(1, 30):
            optimizer.zero_grad()
            model(torch.randn(2, 8)).square().mean().backward()
            optimizer.step()
            time.sleep(0.05)
            checkpoint.step()
        torch.distributed.destroy_process_group()
    """)
    result = box.run("--procs", 2, "train.py")
    assert result.err.count("no more snapshots are taken") == 1, result
    assert "no memory to pin" in result.err


@pytest.mark.slow
def test_a_step_that_is_taken_again_may_delete_and_make_what_it_did_before(box):
    box.script("""
        import helpers, os, pathlib, time, torch
        from paceline.train import Checkpoint
        last = None
        checkpoint = Checkpoint(model=torch.nn.Linear(1, 1))
        while checkpoint.steps < 60:
            time.sleep(0.02)
            os.makedirs(f"step-{checkpoint.steps}")
            if last:
                last.unlink()
            last = pathlib.Path(f"weights-{checkpoint.steps}")
            last.touch()
            if checkpoint.steps == 10 and not helpers.attempt:
                os.kill(os.getpid(), 9)
            checkpoint.step()
        os.remove("never there")
    """)
    result = box.run("--max-restarts", 1, "train.py", code=1)
    assert "from a snapshot" in result.err and "never there" in box.json("why")["message"]
    assert [file.name for file in box.work.glob("weights-*")] == ["weights-59"]
