"""Which of rank 0's first values DDP still sends, where a snapshot is about to be restored."""

import pytest


@pytest.mark.slow
@pytest.mark.quick_exit
def test_only_trained_weights_that_look_alike_on_all_ranks_are_left_out(box):
    box.script("""
        import helpers, torch, torch.distributed as dist
        from paceline.agent import emit

        dist.init_process_group("gloo")
        ranks = emit.library("torch.ranks").TorchRanks()
        for case in ("alike", "different", "another model"):
            model = torch.nn.Linear(1000, 1)
            model.weight.data.fill_(helpers.rank if case == "different" else 0)
            model.weight.data[0, 500] = helpers.rank  # no sample meets it
            model.bias.requires_grad_(False).fill_(helpers.rank)
            restored = torch.nn.Identity() if case == "another model" else model
            with emit.library("torch.first_broadcast").skipped(lambda: restored, ranks):
                torch.nn.parallel.DistributedDataParallel(model)
            print(case, int(model.weight[0, 500]), int(model.bias))
        dist.destroy_process_group()
    """)
    expected = ["alike 1 0", "different 0 0", "another model 0 0"]
    assert box.run("--procs", 2, "train.py").lines(1) == expected
