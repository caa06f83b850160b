"""Scripts that start their own ranks with `mp.spawn`."""

import pytest

SCRIPT = """
    import atexit, os, time
    import helpers, torch, torch.distributed as dist, torch.multiprocessing as mp

    def fault():
        {fault}

    def train(rank):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        print("training")
        for step in range({steps}):
            dist.all_reduce(torch.ones(1))
            time.sleep(0.2)
        if rank == 1:
            fault()
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        mp.start_processes(train, nprocs=2, start_method="{method}")
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_they_live_while_they_train_and_are_a_hang_once_they_stop(box, method):
    box.script(
        SCRIPT.format(fault="helpers.mark('trained'); helpers.forever()", steps=20, method=method)
    )
    result = box.run("--procs", 1, "--hang-timeout", 2, "train.py", code=1)
    assert (box.work / "trained").exists() and box.json("why")["kind"] == "hang"
    assert "--procs 1" not in result.err


@pytest.mark.slow
def test_the_cause_is_the_childs_exception_even_if_a_sibling_exits_first(box):
    slow_exit = "atexit.register(helpers.forever); atexit.register(dist.destroy_process_group)"
    fault = f"{slow_exit}; raise ValueError('bad batch')"
    box.script(SCRIPT.format(fault=fault, steps=1, method="spawn"))
    box.run("--procs", 1, "train.py", code=1)
    assert "Process 0 terminated" in box.paceline("logs").out
    why = box.json("why")
    assert (why["kind"], why["message"]) == ("exception", "ValueError: bad batch")
    assert 'train.py", line 5, in fault' in why["traceback"] and "process 1" in why["traceback"]


def test_several_workers_get_a_hint(box):
    box.script(SCRIPT.format(fault="helpers.forever()", steps=1, method="fork"))
    result = box.run("--procs", 2, "train.py", code=1)
    message = box.json("why")["message"]
    assert "address already in use" in message.lower() and "--procs 1" in message
    assert "starts its own ranks" in result.err


def test_helpers_that_are_no_ranks_get_none(box):
    box.script("""
        import torch.multiprocessing as mp
        def prepare(index):
            raise ValueError("no data")
        mp.start_processes(prepare, start_method="fork")
    """)
    result = box.run("--procs", 2, "train.py", code=1)
    assert box.json("why")["message"] == "ValueError: no data" and "--procs 1" not in result.err
