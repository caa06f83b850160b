"""DeepSpeed's ZeRO, FSDP and ZeroRedundancyOptimizer, on two ranks."""

import pytest

from support import journals
from support.journals import Journal, edit, follow, unbroken
from support.resuming import resumed_steps
from support.sandbox import BIN

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]
soak = pytest.mark.soak

TRAINER, LIGHTNING, CHECKPOINT = (f"sharded_{x}.py" for x in ("trainer", "lightning", "checkpoint"))
LAUNCH = ("run", "--resume", "--grace", 1)


@pytest.fixture(autouse=True)
def _scripts(box):
    journals.copy_scripts(box.work)


def kill_each(box, script, *cases):
    """Each must go on from its snapshot, or its checkpoint, and end as if unbroken."""
    arguments = ("--procs", 2, script, *cases)
    found = follow(box, *LAUNCH, "--max-restarts", len(cases), *arguments, faults="kill")
    assert found.results() == unbroken(*arguments), found.result
    assert [x for x in cases if found.beginnings(name=x)[-1] == 0] == [], found.result
    in_memory = [x for x in cases if "disk" not in x]
    assert found.result.err.count("from a snapshot in memory") == len(in_memory), found.result
    assert "paceline: warning" not in found.result.err
    assert box.json("status")["verified"] == "exact"


@pytest.mark.parametrize(
    "cases",
    [
        "zero3-bf16-lora fsdp1",
        pytest.param("zero0 zero1 zero2-lora zero2-bf16-offload zero3-offload", marks=soak),
        pytest.param("fsdp1-flat fsdp1-lora fsdp2 redundancy", marks=soak),
    ],
)
def test_trainer_ends_as_if_unbroken(box, cases):
    kill_each(box, TRAINER, *cases.split())


@pytest.mark.parametrize(
    "cases", ["zero1 fsdp2", pytest.param("zero2-bf16 zero3 fsdp1 redundancy", marks=soak)]
)
def test_lightning_ends_as_if_unbroken(box, cases):
    kill_each(box, LIGHTNING, *cases.split())


@pytest.mark.parametrize(
    "cases",
    [
        "zero3-disk redundancy zero1-bf16-clamp zero2-midsave",
        pytest.param("zero0 zero0-bf16 zero1-bf16-fp32grads zero2-fp16", marks=soak),
        pytest.param("zero3-offload-warmup fsdp1 fsdp1-flat-gradop fsdp2", marks=soak),
        pytest.param("zero0-bf16-disk zero2-bf16-disk redundancy-disk fsdp1-disk", marks=soak),
    ],
)
def test_checkpoint_ends_as_if_unbroken(box, cases):
    kill_each(box, CHECKPOINT, *cases.split())


@soak  # DeepSpeed first compiles it, which takes minutes
def test_deepspeeds_own_adam_for_offload_goes_on_exactly(box):
    box.env["PATH"] = f"{BIN}:{box.env['PATH']}"  # for ninja
    kill_each(box, CHECKPOINT, "zero2-offload-cpuadam", "zero3-bf16-offload-cpuadam")


def test_a_checkpoint_keeps_sharded_averages_at_any_number_of_ranks(box):
    box.script("""
        import copy, torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from paceline.train import Checkpoint

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.Linear(20, 50, bias=False)
        given, found = (fully_shard(copy.deepcopy(model)) for _ in range(2))
        checkpoint = Checkpoint(model=fully_shard(model), given=given, snapshots=False)
        if not checkpoint.resumed:
            checkpoint.step()
            for average in (given, found):
                average.weight.detach().mul_(3)
            checkpoint.save()
        weights = [x.weight.full_tensor() for x in (model, given, found)]
        print(checkpoint.resumed, *(torch.equal(3 * weights[0], x) for x in weights[1:]))
        dist.barrier()
        raise SystemExit(3)  # so that the training has not finished
    """)
    for procs, resumed in [(2, False), (2, True), (3, True)]:
        result = box.run("--procs", procs, "--output-dir", "out", "train.py", code=3)
        assert result.lines(1) == [f"{resumed} True True"], result


def stop_in_a_step(box, *arguments):
    journal = Journal(box, "hang")
    launcher = box.start(*LAUNCH[1:], *arguments, env=journal.env)
    journal.wait_for(lambda: journal.entries("hanging"), launcher)
    box.paceline("stop", launcher.run_id)
    launcher.finish(143)


@pytest.mark.parametrize(
    ("script", "case"),
    [
        (CHECKPOINT, "zero2"),
        pytest.param(TRAINER, "zero3", marks=soak),
        pytest.param(LIGHTNING, "fsdp1", marks=soak),
        pytest.param(CHECKPOINT, "redundancy", marks=soak),
    ],
)
def test_a_stopped_run_goes_on_from_its_shards_on_disk(box, script, case):
    arguments = ("--procs", 2, script, case)
    stop_in_a_step(box, *arguments)
    found = follow(box, "restart")
    assert found.results() == unbroken(*arguments) and found.beginnings()[0] > 0
    assert "from a snapshot" in found.result.err


@soak
def test_shards_of_another_stage_are_not_loaded(box):
    stop_in_a_step(box, "--procs", 2, CHECKPOINT, "zero2")
    edit(box.work / "sharded.py", '"stage": stage(words)', '"stage": 1')
    found = follow(box, "restart")
    assert "it was laid out for ZeRO 2" in found.result.err and found.beginnings() == [0]


@pytest.mark.parametrize("case", [pytest.param("zero3", marks=soak), "fsdp1-flat"])
def test_the_proof_sees_an_update_that_differs_only_in_the_shards(box, case):
    arguments = ("--max-restarts", 1, "--procs", 2, CHECKPOINT, f"{case}-fickle")
    found = follow(box, *LAUNCH, *arguments, faults="kill")
    assert "it changed the weights in another way" in found.result.err
    assert found.beginnings()[-1] == 0


@soak
def test_shards_that_are_not_finite_get_no_snapshot(box):
    arguments = ("--procs", 2, CHECKPOINT)
    found = follow(box, *LAUNCH, "--max-restarts", 1, *arguments, "zero3-nan", faults="kill")
    assert "stopped being finite" in found.result.err and 0 < resumed_steps(found.result)[0] <= 6
    assert found.results()["zero3-nan", 0] == unbroken(*arguments, "zero3")["zero3", 0]


@soak
def test_checkpoint_refuses_shards_that_it_cannot_use(box):
    def refusal(procs):
        (box.work / "zero2-disk.done0").unlink(missing_ok=True)
        (box.work / "zero2-disk.done1").unlink(missing_ok=True)
        return follow(box, "run", "--procs", procs, CHECKPOINT, "zero2-disk", code=1).result.err

    follow(box, "run", "--procs", 2, CHECKPOINT, "zero2-disk", pause=0)
    assert "Use 2 ranks, or another folder" in refusal(1)
    edit(box.work / CHECKPOINT, "Checkpoint(model=model,", "Checkpoint(model=model.module,")
    assert "model= must be the engine" in refusal(2)


@soak
def test_what_keeps_further_state_is_named(box):
    box.script("""
        import torch
        from torch.distributed.optim import ZeroRedundancyOptimizer
        from torch.nn import Linear
        import deepspeed
        from deepspeed.moe.layer import MoE
        from paceline.train import Checkpoint

        deepspeed.ops.__compatible_ops__ = {}
        deepspeed.init_distributed("gloo")

        def engine(model):
            optimizer, config = torch.optim.AdamW(model.parameters()), {"train_batch_size": 1}
            return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], None

        def overlapped(model):
            given = model.parameters(), torch.optim.AdamW
            return model, ZeroRedundancyOptimizer(*given, overlap_with_ddp=True)

        for model, optimizer in [
            overlapped(Linear(2, 2)),
            engine(MoE(2, Linear(2, 2), num_experts=2)),
            engine(deepspeed.PipelineModule([Linear(2, 2)], num_stages=1)),
        ]:
            try:
                Checkpoint(model=model, optimizer=optimizer)
            except ValueError as error:
                print(error)
    """)
    out = box.run("train.py").out
    for feature in ("overlap_with_ddp", "mixture of experts", "PipelineEngine"):
        assert f"{feature} is not covered" in out


def test_a_step_of_several_groups_or_of_two_optimisers_counts_once(box):
    box.script("""
        import torch
        from torch.distributed.optim import ZeroRedundancyOptimizer
        import deepspeed

        deepspeed.ops.__compatible_ops__ = {}
        torch.distributed.init_process_group("gloo")
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.AdamW([{"params": [x]} for x in model.parameters()])
        config = {"train_batch_size": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 9}}
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        for _ in range(5):
            engine.backward(engine(torch.ones(2)).sum())
            engine.step()
        other = ZeroRedundancyOptimizer(torch.nn.Linear(2, 2).parameters(), torch.optim.AdamW)
        other.step()
    """)
    box.run("train.py")
    assert box.json("status")["steps"] == 6
