"""What a checkpoint on disk gives back, and which ones are kept."""

import json
import math
import os

import pytest
import torch
from torch import nn

from paceline.train import Checkpoint, _checksums
from paceline.train._folder import Folder
from paceline.train._storage import Extras, Storage


class Changing:
    def __init__(self, folder):
        torch.manual_seed(0)
        self.model = model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1))
        model[0].requires_grad_(False)
        model.register_buffer("bank", torch.zeros(1))
        model.register_buffer("late", None)
        model[1].register_buffer("large", torch.zeros(300_000), persistent=False)
        model[1].register_buffer("growing", torch.zeros(1), persistent=False)
        self.optimizer = torch.optim.AdamW(model[1:].parameters(), 0.1)
        self.checkpoint = Checkpoint(model=model, optimizer=self.optimizer, folder=folder)

    def train_to(self, steps):
        model = self.model
        while (step := self.checkpoint.steps) < steps:
            if step == 2:
                model[0].requires_grad_(True)
                self.optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.03})
                model.late = torch.ones(2)
            if step in (3, 6):
                model[1].requires_grad_(step == 6)
            model.bank = torch.cat([model.bank, torch.rand(1)])
            model[1].growing = torch.cat([model[1].growing, torch.rand(1)])
            model[1].large[7] += 1
            self.optimizer.zero_grad()
            model(torch.rand(2)).square().sum().backward()
            self.optimizer.step()
            self.checkpoint.step()
        self.checkpoint.save()
        return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def test_groups_buffers_and_frozen_layers_come_back_after_every_step(tmp_path):
    expected = Changing(tmp_path / "whole").train_to(8)
    for steps in range(1, 9):
        found = Changing(tmp_path / "parts").train_to(steps)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_script_may_add_a_restored_group_again(tmp_path):
    Changing(tmp_path).train_to(3)
    resumed = Changing(tmp_path)
    resumed.optimizer.add_param_group({"params": resumed.model[0].parameters()})
    assert [group["lr"] for group in resumed.optimizer.param_groups] == [0.1, 0.03]


def test_an_edit_to_what_is_frozen_holds_and_a_missing_layer_is_refused(tmp_path):
    Checkpoint(model=nn.Linear(1, 1), folder=tmp_path).save()
    model = nn.Linear(1, 1).requires_grad_(False)
    assert Checkpoint(model=model, folder=tmp_path).resumed and not model.weight.requires_grad
    with pytest.raises(RuntimeError, match="it has bias, which the model lacks"):
        Checkpoint(model=nn.Linear(1, 1, bias=False), folder=tmp_path)


@pytest.mark.parametrize("background", [False, True])
def test_moments_have_the_strides_of_their_parameter(tmp_path, background):
    def train_to(folder, steps):
        torch.manual_seed(0)
        model = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
        options = {"folder": tmp_path / folder, "every": 2, "background": background}
        checkpoint = Checkpoint(model=model, optimizer=optimizer, **options)
        while checkpoint.steps < steps:
            optimizer.zero_grad()
            (model(torch.randn(2, 4, 6, 6)) - 1).square().mean().backward()
            optimizer.step()
            checkpoint.step()
        checkpoint._storage.wait()
        assert optimizer.state[model.weight]["exp_avg"].stride() == model.weight.stride()
        return model.weight

    train_to("parts", 2)
    assert torch.equal(train_to("parts", 4), train_to("whole", 4))


def start(folder, weights=(), keep=2):
    """Saves one step for each of these weights."""
    model = nn.Linear(1, 1)
    checkpoint = Checkpoint(model=model, folder=folder, every=1, keep=keep)
    found = checkpoint.steps, model.weight.item()
    for weight in weights:
        nn.init.constant_(model.weight, weight)
        checkpoint.step()
    return found


def kept(folder):
    return sorted(int(name[-6:]) for name in os.listdir(folder))


@pytest.mark.parametrize("on_sagemaker", [False, True])
def test_the_last_finite_checkpoint_is_kept_and_loaded(tmp_path, monkeypatch, on_sagemaker):
    folder = tmp_path / "synced"
    if on_sagemaker:
        config = tmp_path / "input/config/checkpointconfig.json"
        config.parent.mkdir(parents=True)
        config.write_text(json.dumps({"LocalPath": str(folder)}))
        monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(tmp_path))
    start(folder, [1, 2, math.nan, math.inf, math.nan], keep=1)
    assert kept(folder) == ([1, 2, 5] if on_sagemaker else [2, 5])
    assert _checksums.read_facts(folder / "checkpoint-000005")["finite"] is False
    with pytest.warns(UserWarning, match="checkpoint-000005 has weights that are not finite"):
        assert start(folder) == (2, 2)


@pytest.mark.parametrize("is_marked", [False, True])
def test_with_no_finite_checkpoint_training_starts_afresh(tmp_path, is_marked):
    start(tmp_path, [math.nan])
    if not is_marked:
        path = tmp_path / "checkpoint-000001/paceline.json"
        facts = json.loads(path.read_text())
        del facts["finite"], facts["checksum"]  # 52fe9bd wrote neither
        path.write_text(json.dumps(facts))
    with pytest.warns(UserWarning, match="not finite"):
        steps, weight = start(tmp_path)
    assert steps == 0 and math.isfinite(weight)


def test_infinities_that_the_script_has_set_are_no_divergence(tmp_path):
    for resumed in (False, True):
        model = nn.Linear(2, 1)
        model.weight.data[0, 0] = -math.inf
        checkpoint = Checkpoint(model=model, folder=tmp_path)
        assert checkpoint.resumed == resumed
        checkpoint.save()


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize("damaged", [2, 3])
def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path, damaged):
    start(tmp_path, [1, 2, 3], keep=3)
    (tmp_path / f"checkpoint-00000{damaged}/others.pt").write_text("")
    start(tmp_path, [4], keep=3)
    assert kept(tmp_path) == [1, 2, 3, 4]
    start(tmp_path, [5, 6], keep=3)
    assert kept(tmp_path) == [4, 5, 6]


def test_extras_carry_an_origin_and_parts(tmp_path):
    def storage():
        return Storage(Folder(tmp_path, 3), nn.Linear(1, 1), None)

    position = {"steps": 1, "epoch": 0, "samples": 0}
    storage().save(Extras(position, {}, {"a": 1}, {"seed": [1]}, {1, 2}), False)
    loaded = storage().load(tmp_path / "checkpoint-000001")
    assert loaded == Extras(position, {}, {"a": 1}, {"seed": [1]}, {1, 2})
    assert _checksums.read_facts(tmp_path / "checkpoint-000001")["origin"] == {"seed": [1]}
