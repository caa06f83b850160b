"""`paceline.train.distribute`: every strategy computes what one process would."""

import sys

import pytest

# Each trial trains beside a plain copy that sees the whole batches, and prints how far they differ.
TRIALS = """
    import contextlib, os, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from paceline.train import Checkpoint, distribute

    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
            self.head = nn.Linear(6, 6)
            self.head.weight = self.layers[0].weight
        def forward(self, x):
            for layer in self.layers:
                x = layer(x).tanh()
            return {"scores": self.head(x)}

    class Awkward(Tied):
        def __init__(self):
            super().__init__()
            self.some, self.never = nn.Linear(6, 6), nn.Linear(6, 6)
            self.wide = nn.Parameter(torch.ones(6, dtype=torch.float64))
        def forward(self, x):
            chosen = x[:, :1] > 1.2
            x = torch.where(chosen, self.some(x), x) if chosen.any() else x
            return super().forward(x * self.wide.float())

    def train(model, steps, share, checkpoint=None):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
        if checkpoint:
            checkpoint = Checkpoint(model=model, optimizer=optimizer, folder=checkpoint)
        for step in range(checkpoint.steps if checkpoint else 0, steps):
            for part in range(3):
                x = torch.randn(4, 6, generator=torch.Generator().manual_seed(step * 3 + part))
                quiet = part == 0 and hasattr(model, "no_sync")
                with model.no_sync() if quiet else contextlib.nullcontext():
                    (model(x[share])["scores"] - 1).square().mean().backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0 or isinstance(plain, Awkward))
            if checkpoint:
                checkpoint.step()
        if checkpoint:
            checkpoint.save()

    def trial(strategy, kind=Tied, steps=4, checkpoint=None, **options):
        global plain
        os.environ["PACELINE_STRATEGY"] = strategy
        torch.manual_seed(0)
        plain = kind()
        torch.manual_seed(rank)
        model = distribute(kind(), **options)
        train(model, steps, slice(rank, None, world), checkpoint)
        train(plain, steps, slice(None))
        found = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        print(max((found[k] - v).abs().max().item() for k, v in plain.state_dict().items()))
"""


def differences(box, trials, *options):
    box.script(TRIALS + trials)
    result = box.run("--procs", 2, *options, "train.py")
    assert result.lines(0) == result.lines(1) and "do nothing" not in result.err
    return list(map(float, result.lines()))


@pytest.mark.slow
@pytest.mark.quick_exit
def test_each_strategy_matches_one_process_and_resumes_anothers_checkpoint(box):
    trials = """
    for steps, strategy in enumerate(["ddp", "fsdp", "fast_ddp", "fsdp"], 1):
        trial(strategy, steps=steps * 2, checkpoint="saved")
    trial("fast_ddp", Awkward, 8)
    trial("ddp", Awkward, 8, find_unused_parameters=True)
    from paceline.train import _fast_ddp
    _fast_ddp._ONE_SHOT_BYTES, usual = 0, _fast_ddp._ONE_SHOT_BYTES
    trial("fast_ddp", Awkward, 8)
    _fast_ddp._ONE_SHOT_BYTES = usual
    trial("fast_ddp", gradient_dtype=torch.bfloat16)
    """
    *exact, rounded = differences(box, trials, "--strategy", "fsdp")
    assert len(exact) == 7 and max(exact) < 1e-5 and 1e-7 < rounded < 1e-3


@pytest.mark.soak
def test_compiled_too_and_the_cache_outlives_the_attempt(box):
    trials = """
    for strategy in ("fast_ddp", "ddp", "fsdp"):
        trial(strategy)
    print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"] > 0 and 1.0 or 0.0)
    """
    for compiles in (1.0, 0.0):
        *found, missed = differences(box, trials, "--compile")
        assert len(found) == 3 and max(found) < 1e-5 and missed == compiles
    assert list((box.home / "cache/compiled-code/inductor").iterdir())


@pytest.mark.slow
@pytest.mark.quick_exit
def test_fast_ddps_buffers_and_thawed_layers_and_each_refusal(box):
    box.script("""
        import os, pytest, torch
        from paceline.train import distribute
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model[0].requires_grad_(False)
        model = distribute(model)
        for _ in range(2):
            (model(torch.randn(4, 2)) * torch.randn(4, 2)).sum().backward()
            model.requires_grad_(True)
        print(model[0].weight.grad.tolist(), model[1].running_mean.tolist())
        with pytest.raises(RuntimeError, match="no sparse gradients"):
            distribute(torch.nn.Embedding(2, 2, sparse=True))(torch.tensor([0])).sum().backward()
        os.environ["PACELINE_STRATEGY"] = "fsdp"
        with pytest.raises(ValueError, match="fsdp needs the same parameters"):
            distribute(model, find_unused_parameters=True)
        model.scale = torch.nn.Parameter(torch.tensor(1.0))
        with pytest.raises(ValueError, match="fsdp cannot shard the scalar scale"):
            distribute(model)
    """)
    result = box.run("--procs", 2, "--strategy", "fast_ddp", "train.py")
    assert result.lines(0) == result.lines(1) != []
    assert box.execute(sys.executable, "train.py", env={"PACELINE_STRATEGY": "fast_ddp"}).out


def test_a_strategy_that_the_script_never_asks_for_is_warned_of(box):
    box.script("")
    assert "call paceline.train.distribute" in box.run("--strategy", "fsdp", "train.py").err
    assert "warning" not in box.run("train.py").err
