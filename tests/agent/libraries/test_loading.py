"""What a restore holds in memory, and its way to a GPU, for which a stand-in takes CUDA's place."""

import threading
import types

import pytest
import torch

from paceline.agent.libraries.torch import loading

SIZE = 64
"""Of each of two layers, in MiB. One is frozen, and Adam has two moments of the other."""

SCRIPT = """
    import os, sys, torch
    import torch.distributed as dist

    def mebibytes(name):
        with open("/proc/self/status") as file:
            return next(int(x.split()[1]) >> 10 for x in file if x.startswith(name))

    def layers():
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(2)))
        model[0].requires_grad_(False)
        return model

    def watch_the_restore():
        training = sys.modules["_paceline.state.training"].Training
        check, before = training.check, mebibytes("RssAnon")

        def checked(self):
            if self.start.snapshot:
                print("holds", mebibytes("RssAnon") - before)
                training.reached = count_views
            check(self)

        def count_views(*_):
            with open("/proc/self/maps") as file:
                print("views", sum("snapshots" in x and " rw-p " in x for x in file))
            sys.exit()

        training.check = checked

    def die_once_a_snapshot_is_whole():
        if os.environ["PACELINE_ATTEMPT"] == "0":
            slot = sys.modules["_paceline.state.store.shared_memory"].Slot
            real = slot.set_header
            slot.set_header = lambda x, header: (
                real(x, header) or (header.is_everywhere and os.kill(os.getpid(), 9))
            )
"""
OWN_LOOP = """
    from paceline.agent import emit
    from paceline.train import Checkpoint
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model = layers()
    if sys.argv[1] == "fsdp":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))
    optimizer = torch.optim.Adam(model[1].parameters())
    emit.library("torch.own_loop")
    watch_the_restore(), die_once_a_snapshot_is_whole()
    checkpoint = Checkpoint(model=model, optimizer=optimizer)
    while True:
        optimizer.zero_grad()
        model(torch.ones(4096)).sum().backward()
        optimizer.step()
        checkpoint.step()
"""
LIGHTNING = """
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.layers(batch).sum()

        def configure_optimizers(self):
            watch_the_restore(), die_once_a_snapshot_is_whole()
            return torch.optim.Adam(self.layers[1].parameters())

    module = Module()
    module.layers = layers()
    lightning.Trainer(
        max_epochs=-1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    ).fit(module, torch.utils.data.DataLoader(torch.ones(1000, 4096)))
"""


@pytest.mark.slow
@pytest.mark.quick_exit
@pytest.mark.parametrize("case", ["plain", "fsdp", "lightning"])
def test_a_restore_takes_memory_for_the_moments_alone_and_keeps_no_view(box, case):
    box.script(SCRIPT + (LIGHTNING if case == "lightning" else OWN_LOOP))
    options = ["--resume"] if case == "lightning" else []
    result = box.run(*options, "--procs", 1, "--max-restarts", 1, "train.py", case)
    (held,) = (int(x.split()[1]) for x in result.lines() if x.startswith("holds"))
    assert 1.5 * SIZE < held < 2.5 * SIZE and "views 0" in result.lines(), result


@pytest.fixture
def staged(monkeypatch):
    """The threads that have asked for pinned memory."""
    threads = []

    def pinned():
        threads.append(threading.current_thread())
        if len(threads) == 1:
            raise RuntimeError("CUDA error: out of memory")
        return torch.empty(loading._PIECE, dtype=torch.uint8)

    monkeypatch.setattr(loading, "_cuda", types.SimpleNamespace(synchronize=id, set_device=id))
    monkeypatch.setattr(loading, "_gpu_of", lambda _: 0)
    monkeypatch.setattr(loading, "_pinned", pinned)
    monkeypatch.setattr(loading, "_PIECE", 256)
    return threads


def test_tensors_of_any_layout_reach_a_gpu_through_staging(staged):
    sources = [
        torch.randn(100, 301),
        torch.randn(100, 301).bfloat16().T,
        torch.randn(4, 5, 6, 7).to(memory_format=torch.channels_last),
        torch.randn(1000) > 0,
        torch.randn(()),
        torch.randn(0, 3),
    ]
    pairs = [(torch.zeros_like(x), x) for x in sources]
    pairs += [(torch.zeros(x.shape, dtype=x.dtype), loading.Uncopied(x)) for x in sources]
    pairs += [(torch.nn.Parameter(torch.zeros(x.shape, dtype=torch.float64)), x) for x in sources]
    pairs.append((torch.zeros(100, 602)[:, ::2], sources[0]))
    loading.copy_all(pairs)
    assert len(staged) == 4 and threading.current_thread() not in staged
    for target, source in pairs:
        assert torch.equal(target, loading.values_of(source).to(target.dtype))


def test_a_tensor_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"was \[1\], and is now \[3\]"):
        loading.copy_all([(torch.zeros(3), torch.ones(1))])
