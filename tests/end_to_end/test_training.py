"""Real training: the example, and unchanged scripts for the big libraries."""

import os
import signal

import pytest

from support.sandbox import BIN, DIGITS, FASHION, ROOT, accuracy, wait_for, weights


def kill_rank(box, rank):
    workers = wait_for(lambda: box.json("status")["workers"])
    os.kill(workers[rank]["pid"], signal.SIGKILL)


@pytest.mark.slow
def test_the_weights_are_the_same_however_the_digits_are_trained(box):
    warm = box.run("--procs", 4, DIGITS)
    assert accuracy(warm) >= 0.97
    status = box.json("status")
    assert status["warm"] and status["left_out"] == {}
    expected = weights(warm, 4)

    assert weights(box.run("--procs", 4, "--cold", DIGITS), 4) == expected
    assert weights(box.execute(BIN / "torchrun", "--nproc-per-node", 4, DIGITS), 4) == expected

    launcher = box.start("--procs", 4, "--max-restarts", 3, DIGITS)
    launcher.wait_for("epoch 5/")
    kill_rank(box, 2)
    resumed = launcher.finish()
    assert "resumed after epoch" in resumed.out and weights(resumed, 4) == expected
    assert "attempt 1: 4 workers, warm start" in resumed.err
    why = box.json("why")
    assert (why["kind"], why["rank"], why["message"]) == ("signal", 2, "SIGKILL")


@pytest.mark.soak
def test_fashion_mnist(box, need):
    need(FASHION.exists(), "Debian's dataset-fashion-mnist")
    assert accuracy(box.run("--procs", 4, DIGITS, "--data", FASHION)) >= 0.87


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["hf_trainer", "lightning_fit"])
def test_a_trainer_restarts_warm_with_its_right_ranks(box, workload):
    log = box.write("steps", "")
    script = ROOT / f"benchmarks/workloads/{workload}.py"
    options = ("--procs", 2, "--max-restarts", 1, "--grace", 1)
    launcher = box.start(*options, script, env={"STEP_LOG": str(log)})

    def stepping():
        return {tuple(map(int, line.split()[:2])) for line in log.read_text().split("\n")[:-1]}

    wait_for(lambda: len(stepping()) == 2)
    kill_rank(box, 1)
    wait_for(lambda: len(stepping()) == 4)
    status = box.json("status")
    assert {(worker["rank"], worker["pid"]) for worker in status["workers"]} < stepping()
    assert status["warm"] and status["left_out"] == {}
    box.paceline("stop", "--now", status["id"])
    assert "redoing" not in launcher.finish(143).err


@pytest.mark.gpu
def test_a_warm_start_and_restart_with_cuda_and_nccl(box):
    del box.env["CUDA_VISIBLE_DEVICES"]
    cold = box.run("--cold", DIGITS)
    ranks = box.json("status")["world_size"]
    launcher = box.start("--max-restarts", 1, DIGITS)
    launcher.wait_for("epoch 1/")
    kill_rank(box, 0)
    result = launcher.finish()
    assert result.err.count("warm start") == 2 and "redoing" not in result.err
    assert weights(result, ranks) == weights(cold, ranks)
