"""The store outlives rank 0's script, as under torchrun."""

import pytest

pytestmark = pytest.mark.slow


def test_a_rank_uses_the_store_after_rank_0_has_ended(box):
    box.script("""
        import atexit, helpers, os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        store = dist.distributed_c10d._get_default_store()
        if helpers.rank == 0:
            del store
            dist.destroy_process_group()
            atexit.register(helpers.mark, "ended")
        else:
            helpers.until("ended")
            store.set("late", "yes")
            print(store.get("late").decode())
    """)
    assert box.run("--nodes", 2, "train.py").lines(1) == ["yes"]


def test_a_rank_that_still_needs_rank_0_gets_an_error(box):
    box.script("""
        import helpers, torch.distributed as dist
        dist.init_process_group("gloo")
        if helpers.rank:
            dist.barrier()
    """)
    box.run("--procs", 2, "train.py", code=1)
    why = box.json("why")  # rank 0 may lack a call, or rank 1 make one too many
    assert (why["kind"], [suspect["rank"] for suspect in why["suspects"]]) == ("early-exit", [0, 1])
