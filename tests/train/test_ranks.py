"""What `paceline.train` must get right between real ranks."""

import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.quick_exit]

UNEVEN = """
    import copy, os, torch
    from torch import nn
    from paceline.train import Checkpoint, distribute

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    x, y = torch.randn(11, 2, 3, 3), torch.randn(11, 2, 2, 2)

    def train(model, optimizer, inputs, targets):
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return whole(norm).item()

    def whole(tensor):
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    for strategy, workers in [("ddp", 0), ("ddp", 1), ("fast_ddp", 0), ("fsdp", 0)]:
        os.environ["PACELINE_STRATEGY"] = strategy
        layout = torch.contiguous_format if strategy == "fsdp" else torch.channels_last
        network = nn.Conv2d(2, 2, 2).to(memory_format=layout)
        alone = copy.deepcopy(network)
        optimizer = torch.optim.AdamW(alone.parameters(), 0.1, fused=True)
        expected = [train(alone, optimizer, *b) for b in [*zip(x.split(5), y.split(5))] * 2]
        model = distribute(network)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
        checkpoint = Checkpoint(model=model, folder=f"{strategy}{workers}", snapshots=False)
        loader = torch.utils.data.DataLoader(
            list(zip(x, y)), batch_sampler=checkpoint.batches(11, 5, seed=None), num_workers=workers
        )
        norms = []
        while checkpoint.epoch < 2:
            for batch in loader:
                norms.append(train(model, optimizer, *batch))
                checkpoint.step()
        torch.testing.assert_close(norms, expected)
        torch.testing.assert_close(whole(network.weight), alone.weight)
        print("same")
"""


def test_uneven_batches_and_channels_last_give_the_gradients_of_one_process(box):
    box.script(UNEVEN)
    assert box.run("--procs", 2, "train.py").lines(0) == ["same"] * 4


def test_a_loss_that_accounts_for_the_other_ranks_is_not_weighted_again(box):
    box.script("""
        import copy, torch, torch.distributed as dist
        from torch.nn.functional import cross_entropy
        from torch.utils.checkpoint import checkpoint as recomputed
        from paceline.train import Checkpoint

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        torch.set_default_dtype(torch.float64)
        x, y = torch.randn(6, 4), torch.randint(3, (6,))

        def by_the_count_of_all_ranks(model, i):
            count = torch.tensor(len(i))
            dist.all_reduce(count)
            (cross_entropy(model(x[i]), y[i], reduction="sum") * 2 / count).backward()

        def by_a_constant_with_a_decay(model, i):
            total = cross_entropy(model(x[i]), y[i], reduction="none").sum()
            (total / 1.5 + 0 * model.module.weight.square().sum()).backward()

        def with_its_own_correction(model, i):
            (cross_entropy(model(x[i]), y[i]) * len(i) / 1.5).backward()

        def by_its_own_count(model, i):
            (cross_entropy(model(x[i]), y[i], reduction="sum") / len(i)).backward()

        def a_scaled_mean(model, i):
            (cross_entropy(model(x[i]), y[i], reduction="none").mean() * 4 / 4).backward()

        def normalised_before_its_sum(model, i):
            weights = torch.ones(len(i)) / len(i)
            ((cross_entropy(model(x[i]), y[i], reduction="none") * weights).sum() / 1).backward()

        def with_a_term_on_one_rank(model, i):
            loss = cross_entropy(outputs := model(x[i]), y[i])
            (loss + 0 * outputs.mean() if len(i) == 1 else loss).backward()

        def in_an_activation_checkpoint(model, i):
            def head(outputs):
                calls.append(1)
                return cross_entropy(outputs, y[i], reduction="sum") / torch.tensor(len(i))

            calls = []
            recomputed(head, model(x[i]), use_reentrant=False).backward()
            assert len(calls) == 2

        for name, backward in list(globals().items())[-8:]:
            alone = torch.nn.Linear(4, 3)
            model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
            checkpoint = Checkpoint(model=model, folder=name, snapshots=False)
            for at, indices in enumerate(checkpoint.batches(6, 3, seed=None)):
                backward(model, indices)
                loss = cross_entropy(alone(x.split(3)[at]), y.split(3)[at])
                (expected,) = torch.autograd.grad(loss, alone.weight)
                torch.testing.assert_close(model.module.weight.grad, expected, msg=name)
                model.zero_grad()
                checkpoint.step()
            print("same")
    """)
    assert box.run("--procs", 2, "train.py").lines(0) == ["same"] * 8


def test_accelerate_and_fabric_lose_no_sample_or_refuse(box):
    box.script("""
        import pytest, torch
        from accelerate import Accelerator
        from accelerate.data_loader import prepare_data_loader
        from accelerate.utils import gather_object
        from lightning.fabric import Fabric
        from torch.utils.data import DataLoader
        from paceline.train import Checkpoint

        accelerator = Accelerator(cpu=True)
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        checkpoint = Checkpoint(model=torch.nn.Linear(1, 1), snapshots=False)
        plain = DataLoader(range(22), batch_sampler=checkpoint.batches(22, 4))
        own = fabric.setup_dataloaders(plain, use_distributed_sampler=False)
        for epoch, loader in enumerate([accelerator.prepare(plain), own], 1):
            assert len(loader) == 6
            seen = []
            for batch in loader:
                seen += batch.tolist()
                checkpoint.step()
            assert sorted(gather_object(seen)) == list(range(22)) and checkpoint.epoch == epoch
        with pytest.raises(TypeError, match="use_distributed_sampler=False"):
            fabric.setup_dataloaders(plain)
        whole = DataLoader(torch.arange(22), sampler=checkpoint.batches(22, 4), batch_size=None)
        with pytest.raises(RuntimeError, match="use_distributed_sampler=False"):
            list(fabric.setup_dataloaders(whole))
        if accelerator.is_main_process:
            with pytest.raises(RuntimeError, match="dispatch_batches=False"):
                list(prepare_data_loader(plain, put_on_device=True, dispatch_batches=True))
        accelerator.wait_for_everyone()
    """)
    box.run("--procs", 2, "train.py")


def test_each_rank_gets_its_own_state_back_and_another_world_size_is_refused(box):
    box.script("""
        import torch, torch.distributed as dist
        from torch import nn
        from torch.nn.parallel import DistributedDataParallel as DDP
        from paceline.train import Checkpoint
        from paceline.train._folder import Folder
        from paceline.train._storage import Extras, Storage
        from pathlib import Path

        dist.init_process_group("gloo")
        rank = dist.get_rank()

        def train_to(folder, steps):
            torch.manual_seed(rank)
            net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1 + rank))
            net.register_buffer("bank", torch.zeros(300_000))
            own = ["1.weight", "1.bias", "2.weight", "2.bias", "bank"]
            DDP._set_params_and_buffers_to_ignore_for_model(net, own)
            model = DDP(net)
            optimizer = torch.optim.Adam(model.parameters(), 0.1)
            options = {"folder": folder, "every": 1, "background": True, "snapshots": False}
            checkpoint = Checkpoint(model=model, optimizer=optimizer, **options)
            while checkpoint.steps < steps:
                optimizer.zero_grad()
                model(torch.rand(2)).square().sum().backward()
                optimizer.step()
                net.bank = torch.cat([net.bank, torch.rand(1 + rank)])
                checkpoint.step()
            checkpoint.save()
            return net.state_dict()

        train_to("parts", 2)
        torch.testing.assert_close(train_to("parts", 4), train_to("whole", 4), rtol=0, atol=0)
        storage = Storage(Folder(Path("extras"), 1), DDP(nn.Linear(1, 1)), None)
        storage.save(Extras({"steps": 1, "epoch": 0, "samples": 0}, {}, {}, None, [rank]), False)
        assert storage.load(Path("extras/checkpoint-000001")).parts == [rank]
        dist.destroy_process_group()
    """)
    box.run("--procs", 2, "train.py")
    box.script("""
        import pytest, torch
        from pathlib import Path
        from paceline.train import Checkpoint
        from paceline.train._folder import Folder
        from paceline.train._storage import Storage

        model = torch.nn.Linear(1, 1)
        with pytest.raises(RuntimeError, match="differs between the 2 ranks .* Use 2 ranks"):
            Checkpoint(model=model, folder="parts")
        storage = Storage(Folder(Path("extras"), 1), model, None)
        loaded = storage.load(Path("extras/checkpoint-000001"))
        assert (loaded.parts, loaded.own) == ([0], None)
    """)
    box.execute(sys.executable, "train.py")
