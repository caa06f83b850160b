"""What a `Checkpoint` keeps beside the model, and whose folder it takes. With no runner."""

import argparse
import copy
import signal

import pytest
import torch

import paceline
from paceline.agent.state import identity
from paceline.train import Checkpoint
from paceline.train._tenancy import Tenancy


@pytest.fixture(autouse=True)
def _a_process_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PACELINE_OUTPUT_DIR", raising=False)
    monkeypatch.setattr(Tenancy, "_holders", {})
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


def train(until, folder=None, lr=0.1, width=1, seed=0, every=None):
    torch.manual_seed(seed)
    model = torch.nn.Linear(2, width)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    noise, losses = torch.Generator().manual_seed(1), []
    checkpoint = Checkpoint(
        model=model, optimizer=optimizer, folder=folder, every=every, s=by_epoch
    )
    average, began = copy.deepcopy(model), checkpoint.steps
    batches = checkpoint.batches(8, 2)
    while checkpoint.steps < until:
        for _ in batches:
            loss = model(torch.randn(2, generator=noise)).square().sum()
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            losses.append(loss.item())
            average.weight.data.lerp_(model.weight.data, 0.1)
            checkpoint.step()
            if checkpoint.steps == until:
                break
        else:
            by_epoch.step()
    if every is None:
        checkpoint.save()
    return began, losses, average.weight.tolist(), optimizer.param_groups[0]["lr"]


def test_variables_from_before_and_objects_from_after_it_are_kept():
    expected = train(10, "whole")
    train(6, "parts")
    assert train(10, "parts") == (6, *expected[1:])


def test_a_save_at_an_epochs_last_step_does_not_skip_what_follows_the_epoch():
    expected = train(10, "whole")
    train(7, "parts", every=4)
    assert train(10, "parts")[1:] == expected[1:]


def test_a_new_rate_takes_effect_at_the_resumed_step_of_its_schedule(capsys):
    train(6, "parts")
    assert train(7, "parts", lr=0.02)[-1] == pytest.approx(0.01)
    assert "lr was 0.1, and is now 0.02" in capsys.readouterr().err


def test_each_model_has_a_default_folder_of_its_own_also_when_the_script_skips_one():
    def script(folds):
        Tenancy._holders.clear()
        began = []
        for fold in (argparse.Namespace(number=x) for x in folds):
            began += [train(2 + fold.number)[0]]
        return began

    assert script([0, 1]) == [0, 0]
    assert script([1, 2]) == [3, 0]
    Tenancy._holders.clear()
    assert train(2, width=3)[0] == 0


def test_two_models_in_one_given_folder_are_an_error():
    train(3, "shared")
    with pytest.raises(RuntimeError, match="has taken no step"):
        train(3, "shared", seed=1)
    both = [Checkpoint(model=torch.nn.Linear(1, 1), folder="other", every=2) for _ in range(2)]
    with pytest.raises(RuntimeError, match="two Checkpoints are saving"):
        for checkpoint in both * 2:
            checkpoint.step()


def test_paceline_is_no_part_of_the_script_wherever_it_is_installed(tmp_path, monkeypatch):
    """Or a `Checkpoint` would save its own wish to stop, and stop again after the resume."""
    file = str(tmp_path / "paceline/train/_checkpoint.py")
    assert identity.is_the_scripts(file)
    monkeypatch.setattr(paceline, "__path__", [str(tmp_path / "paceline")])
    assert not identity.is_the_scripts(file)
