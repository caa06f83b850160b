"""`paceline.train.Checkpoint` and `metric`."""

import json
import os
import re
import shutil
import signal
import sys

import pytest
import torch

from paceline.train import Checkpoint, metric
from support.mounts import with_a_tmpfs
from support.sandbox import BIN, ROOT, wait_for


class Trainer:
    """One process, with dropout, a scheduler and a parameter that gets no gradient."""

    def __init__(self, folder, **options):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1))
        self.model.unused = torch.nn.Parameter(torch.ones(1))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}
        self.checkpoint = Checkpoint(**parts, folder=folder, **options)
        self.batches = self.checkpoint.batches(10, 4)

    def train_to(self, steps):
        while self.checkpoint.steps < steps:
            batch = torch.tensor(next(iter(self.batches)), dtype=torch.float32)
            self.optimizer.zero_grad()
            self.model(batch[:, None].repeat(1, 2)).square().sum().backward()
            self.optimizer.step()
            self.schedule.step()
            self.checkpoint.step()
        return self.model[1].weight.tolist()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("pause", [0, 7])
def test_a_resumed_run_is_the_unbroken_one_and_the_last_few_are_kept(tmp_path, background, pause):
    expected = Trainer(tmp_path / "whole").train_to(12)
    first = Trainer(tmp_path / "parts", every=2, keep=2, background=background)
    first.train_to(pause)
    first.checkpoint.save()
    assert not first.checkpoint.resumed
    assert len(list((tmp_path / "parts").iterdir())) == (2 if pause else 1)
    second = Trainer(tmp_path / "parts")
    assert (second.checkpoint.resumed, second.checkpoint.epoch) == (True, pause // 3)
    assert second.train_to(12) == expected


@pytest.mark.parametrize("stored", ["checkpoint-format-1", "release-1/checkpoints"])
def test_a_checkpoint_stored_in_format_1_opens_whole(tmp_path, stored):
    shutil.copytree(ROOT / "tests/fixtures" / stored, tmp_path / "stored")
    expected = Trainer(tmp_path / "whole").train_to(12)
    resumed = Trainer(tmp_path / "stored")
    assert resumed.checkpoint.steps == 7
    assert resumed.train_to(12)[0] == pytest.approx(expected[0], abs=1e-6)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"damage")


@pytest.mark.parametrize("harm", [overwrite, os.remove, lambda path: os.truncate(path, 0)])
def test_a_damaged_checkpoint_is_never_loaded_and_the_one_before_it_is(tmp_path, harm):
    expected = Trainer(tmp_path / "whole").train_to(4)
    Trainer(tmp_path / "sound", every=1, keep=2).train_to(3)
    for name in os.listdir(tmp_path / "sound/checkpoint-000003"):
        folder = shutil.copytree(tmp_path / "sound", tmp_path / f"damaged-{name}")
        harm(folder / "checkpoint-000003" / name)
        with pytest.warns(UserWarning, match=f"checkpoint-000003/{name} is damaged"):
            resumed = Trainer(folder)
        assert resumed.checkpoint.steps == 2 and resumed.train_to(4) == expected
        shutil.rmtree(folder / "checkpoint-000002")
        with pytest.raises(RuntimeError, match="no earlier checkpoint is left"):
            Trainer(folder)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["$paceline run", sys.executable])
def test_a_last_save_that_fails_in_the_background_is_an_error_that_names_the_disk(
    box, need, launcher
):
    box.script("""
        import torch
        from paceline.train import Checkpoint
        Checkpoint(model=torch.nn.Linear(512, 512), every=1, folder="small", background=True).step()
    """)
    (box.work / "small").mkdir()
    result = with_a_tmpfs(box, need, "small", "256k", f"{launcher} train.py || echo status $?")
    assert "status 1" in result.out and f"the disk at {box.work}/small has 0." in result.err


def test_misuse_is_explained(tmp_path):
    model = torch.nn.Linear(1, 1)
    with pytest.raises(TypeError, match="evry= is not an option"):
        Checkpoint(model=model, folder=tmp_path, evry=3)
    with pytest.raises(TypeError, match="snapshots= takes True or False"):
        Checkpoint(model=model, folder=tmp_path, snapshots=model)
    with pytest.raises(TypeError, match=r"metric\(loss=...\) needs one number"):
        metric(loss=torch.ones(2))
    Checkpoint(model=model, folder=tmp_path).save()
    with pytest.raises(RuntimeError, match=r"cannot load the checkpoint .*Size mismatch"):
        Checkpoint(model=torch.nn.Linear(2, 1), folder=tmp_path)
    (tmp_path / "checkpoint-000001/paceline.json").write_text('{"format": 2}')
    with pytest.raises(RuntimeError, match="later release"):
        Checkpoint(model=model, folder=tmp_path)


# The weight counts the steps, so a checkpoint that mixes two moments shows.
COUNTER = """
    import json, os, sys, time, torch, torch.distributed as dist
    from paceline.train import Checkpoint

    dist.init_process_group("gloo")
    model = torch.nn.Linear(1, 1000, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    checkpoint = Checkpoint(model=parallel, optimizer=optimizer, **json.loads(sys.argv[1]))
    assert (model.weight + checkpoint.steps).abs().max() < 0.01 * (1 + checkpoint.steps)
    print("from", checkpoint.steps, "at", dist.get_world_size())
    loader = torch.utils.data.DataLoader(range(203), batch_sampler=checkpoint.batches(203, 6))
    last = None
    while checkpoint.epoch != last:
        for batch in loader:
            optimizer.zero_grad()
            parallel(torch.ones(1, 1)).sum().backward()
            optimizer.step()
            print("trained", checkpoint.epoch, *batch.tolist())
            checkpoint.step()
        done = torch.tensor(int(os.path.exists("done")))
        dist.all_reduce(done)
        last = checkpoint.epoch if done else None
    checkpoint.save()
    dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.quick_exit
def test_regroups_neither_skip_nor_repeat_a_sample(box):
    box.script(COUNTER)
    launcher = box.start("--nodes", "1:3", "--name", "job", "train.py", "{}")
    for nodes, then in ((3, 2), (2, 1), (1, 2), (2, None)):
        wait_for(
            lambda n=nodes: (
                re.findall(r"at (\d)\n(?:.*\n){9}", launcher.so_far().out)[-1:] == [str(n)]
            )
        )
        if then:
            box.paceline("scale", "job", then)
    box.mark("done")
    result = launcher.finish()
    epochs = {}
    for epoch, *samples in map(str.split, re.findall(r"trained (.*)", result.out)):
        epochs.setdefault(epoch, []).extend(map(int, samples))
    assert all(sorted(samples) == list(range(203)) for samples in epochs.values())
    assert len(set(re.findall(r"from (\d+)", result.out))) >= 4 and box.json("why") is None


@pytest.mark.slow
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.quick_exit
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(box, background):
    box.script(COUNTER)
    options = json.dumps({"every": 1, "keep": 1, "background": background})
    launcher = box.start("--procs", 2, "--max-restarts", 6, "train.py", options)
    for kill in range(6):
        launcher.wait_for("[0] from", kill + 1)
        launcher.wait_for("[0] trained", launcher.so_far().out.count("[0] trained") + 3)
        os.kill(box.json("status")["workers"][kill % 2]["pid"], signal.SIGKILL)
    launcher.wait_for("[0] from", 7)
    box.mark("done")
    result = launcher.finish()
    starts = list(map(int, re.findall(r"\[0\] from (\d+)", result.out)))
    assert starts == sorted(set(starts)) and result.err.count("killed by SIGKILL") == 6
    folder = box.json("status")["output_dir"] + "/checkpoints"
    assert len(os.listdir(folder)) == 1


@pytest.mark.slow
def test_under_torchrun_a_sigterm_saves_at_one_step_and_plain_python_resumes(box):
    box.script(COUNTER)
    launcher = box.background(BIN / "torchrun", "--nproc-per-node", 2, "train.py", "{}")
    launcher.wait_for("trained", 10)
    os.kill(launcher.pid, signal.SIGTERM)
    steps = launcher.finish(None).out.count("trained") / 2
    box.mark("done")
    alone = {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(box.port),
    }
    assert f"from {steps:g} at 1" in box.execute(sys.executable, "train.py", "{}", env=alone).out


@pytest.mark.slow
@pytest.mark.quick_exit
def test_ranks_that_do_not_share_the_folder_keep_whole_checkpoints_in_rank_0s(box):
    box.script(COUNTER.replace("**json", "folder=f'disk{min(dist.get_rank(), 1)}', **json"))
    box.mark("done")
    options = json.dumps({"every": 10, "background": True})
    assert "rank 1 does not share" in box.run("--procs", 3, "train.py", options).err
    assert len(os.listdir(box.work / "disk0")) == 3
    # A later start does not wait again to see whether the folder is shared.
    endless = "from paceline.train import _nodes\n_nodes._LAG = 3600\n"
    box.script(endless + (box.work / "train.py").read_text())
    assert box.run("--procs", 3, "train.py", options).out.count("from 34 at 3") == 3
    assert not [path for path in box.work.glob("disk1/**/*") if path.is_file()]


@pytest.mark.slow
@pytest.mark.quick_exit
def test_each_node_uses_its_own_path_to_the_default_folder(box):
    apart = """
    import os
    from paceline.train import _nodes
    os.environ["PACELINE_OUTPUT_DIR"], _nodes._LAG = "disk" + os.environ["RANK"], 0"""
    box.script(apart + COUNTER)
    box.mark("done")
    assert "rank 1 does not share" in box.run("--procs", 2, "train.py", "{}").err
    assert (box.work / "disk1/checkpoints").is_dir()
    assert list(box.work.glob("disk0/checkpoints/checkpoint-*"))


def test_on_sagemaker_the_checkpoint_in_s3_stays_until_a_newer_one_is_there(tmp_path, monkeypatch):
    def start_an_instance():
        config.unlink(missing_ok=True)
        config.write_text(json.dumps({"LocalPath": str(tmp_path / "synced")}))
        for mark in folder.glob("*/*.sagemaker-*"):
            mark.unlink()
        return Trainer(folder, every=1, keep=1)

    def kept():
        return sorted(int(name[-6:]) for name in os.listdir(folder))

    config, folder = tmp_path / "input/config/checkpointconfig.json", tmp_path / "synced/mine"
    config.parent.mkdir(parents=True)
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(tmp_path))
    start_an_instance().train_to(1)
    (folder / "checkpoint-000001/paceline.json").unlink()
    with pytest.warns(UserWarning, match="never reached S3"):
        trainer = start_an_instance()
    assert not trainer.checkpoint.resumed
    trainer.train_to(3)
    assert kept() == [1, 2, 4], "the damaged one, the first on its way, and the newest"
    for path in list((folder / "checkpoint-000004").iterdir()):
        path.with_name(f"{path.name}.sagemaker-uploaded").touch()
    trainer.train_to(5)
    (folder / "checkpoint-000007").mkdir()
    (folder / "checkpoint-000007/__0_0.distcp.sagemaker-uploading").touch()  # is no part of it
    trainer.train_to(6)
    assert kept() == [4, 5, 7]
    start_an_instance().train_to(9)
    assert kept() == [7, 8, 10]


@pytest.mark.slow
def test_the_elastic_example(box):
    script = ROOT / "examples/elastic/train.py"
    launcher = box.start("--nodes", "1:3", "--name", "job", script, "--epochs", 60)
    launcher.wait_for("epoch 10/")
    box.paceline("scale", "job", 2)
    result = launcher.finish()
    assert re.search(r"2 workers, from step [1-9]", result.out)
    assert box.json("status")["metrics"]["accuracy"] >= 0.95
