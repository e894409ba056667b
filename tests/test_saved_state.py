"""The Callbacks' state in a Trainer's checkpoints."""

from pathlib import Path

import pytest
import torch
from helpers import fit
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from models import Plain, batches, mlp, same_state
from test_model_pruning import METHODS, zeros
from torch import nn

from regrow.callbacks import BCAP, GenerateAndTest, WeightPruner
from regrow.criteria import Gradient, Magnitude, Refit
from regrow.engine.ranking import Ranking
from regrow.errors import InputError, SettingWarning
from regrow.merging import LeastSquares
from regrow.models import load

STORED = Path(__file__).parent / "stored" / "format-1-callbacks"


def pruner(layers, criterion=None, amount=9):
    return WeightPruner(criterion or Gradient(0.9), every=3, amount=amount, seed=1, layers=layers)


def run(*callbacks, folder=None, model=None, **settings):
    model = model or Plain(mlp(), torch.optim.Adam)
    savers = [ModelCheckpoint(folder, "{epoch}", save_top_k=-1)] if folder else []
    fit(model, *callbacks, *savers, data=batches(), max_epochs=4, enable_checkpointing=bool(folder), **settings)
    return model


RELEASED = METHODS | {"named": lambda: [pruner("*.0", Magnitude(), 5), pruner(["network.3"])]}


def released_moments(refit, state, units):
    """Refit's in that release, which centred a pair of units by their own means."""
    mass = state["mass"]
    mean, shared = state["mean"] / mass, torch.minimum(mass[:, None], mass[..., None])
    return (state["r"] - shared * mean[:, None] * mean[..., None]).numpy()


@pytest.mark.parametrize("name", [name for name in RELEASED if name != "updates"])
def test_a_checkpoint_of_format_1_resumes_to_that_releases_weights(name, budgets_on_fitted_data, monkeypatch):
    """`stored` has a checkpoint after two epochs, and the weights after four. Never regenerate them."""
    monkeypatch.setattr(Refit, "_moments", released_moments)
    callbacks = RELEASED[name]()
    for callback in callbacks:
        if isinstance(callback, WeightPruner):
            callback.ranking = Ranking("global", None, guard=False)  # That release had no guard.
    model = run(*callbacks, ckpt_path=STORED / f"{name}.ckpt")
    torch.testing.assert_close(model.state_dict(), torch.load(STORED / "final.pt")[name], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("layers", [None, "network", nn.Linear, ["network.6", "*.[03]"]])
def test_any_spelling_of_the_same_layers_resumes(layers, tmp_path):
    straight = run(pruner("network.*"), folder=tmp_path)
    assert same_state(run(pruner(layers), ckpt_path=tmp_path / "epoch=1.ckpt"), straight)


@pytest.mark.parametrize("make", [pruner, lambda layers: GenerateAndTest(Gradient(), every=3, layers=layers)])
def test_other_layers_are_refused(make, tmp_path):
    run(make("network.0"), folder=tmp_path)
    with pytest.raises(InputError, match=r"from other layers than it has now: network\.[03]\.weight"):
        run(make("network.3"), ckpt_path=tmp_path / "epoch=1.ckpt")


def test_two_pruners_resume_in_any_order_and_a_third_may_join(tmp_path):
    straight = run(pruner("network.0"), pruner("network.3", amount=5), folder=tmp_path)
    resumed = [WeightPruner(Magnitude(), 100, layers="network.6"), pruner("network.3", amount=5), pruner("network.0")]
    assert same_state(run(*resumed, ckpt_path=tmp_path / "epoch=1.ckpt"), straight)
    assert [zeros(each) for each in resumed] == [0, 25, 45]


def test_two_pruners_of_the_same_layers_share_the_masks(tmp_path):
    def pruners():
        return pruner(None), WeightPruner(Magnitude(), every=4, amount=2)

    straight = run(*(both := pruners()), folder=tmp_path)
    assert [zeros(each) for each in both] == [5 * 9 + 4 * 2] * 2
    assert same_state(run(*pruners(), ckpt_path=tmp_path / "epoch=1.ckpt"), straight)


def test_a_run_keeps_its_layers_when_one_is_frozen_before_it_resumes(tmp_path):
    run(pruner(None), folder=tmp_path)
    model = load(tmp_path / "epoch=1.ckpt", Plain(mlp(), torch.optim.Adam)).train()
    frozen = model.network[3].requires_grad_(False).weight.clone()
    run(resumed := pruner(None), model=model, ckpt_path=tmp_path / "epoch=1.ckpt")
    assert torch.equal(model.network[3].weight, frozen)
    assert torch.equal(resumed.masks["network.3.weight"], frozen != 0)


class Logging(Plain):
    def on_train_epoch_end(self):
        self.log("score", 1.0)


@pytest.mark.parametrize("ending", [{"max_steps": 6}, {"max_steps": 8}, {"max_epochs": 2}, {"max_epochs": 9}], ids=str)
@pytest.mark.parametrize("saver", [{}, {"save_last": True, "monitor": "score"}, {"save_weights_only": True}], ids=str)
def test_the_last_checkpoint_holds_the_merged_model(ending, saver, tmp_path):
    """Nine epochs end by early stopping."""
    saver, stopper = ModelCheckpoint(tmp_path, **saver), EarlyStopping("score", patience=2)
    callbacks = BCAP(LeastSquares(widths=[6, 5])), saver, stopper
    fit(model := Logging(mlp()), *callbacks, data=batches(), enable_checkpointing=True, **ending)
    assert model.network[3].weight.shape == (5, 6)
    assert same_state(load(saver.last_model_path or saver.best_model_path, Plain(mlp())), model)


def test_merging_after_pruning_leaves_true_masks_and_says_what_it_cost(tmp_path):
    def callbacks():
        return WeightPruner(Magnitude(), 2, sparsity=0.7, end=4), BCAP(LeastSquares(widths=[3, 3]))

    with pytest.warns(SettingWarning, match="Merging took the sparsity from 70.0%"):
        model = run(*(first := callbacks()), folder=tmp_path)
    assert all(torch.equal(model.get_parameter(name) != 0, mask) for name, mask in first[0].masks.items())
    assert same_state(run(*callbacks(), ckpt_path=tmp_path / "epoch=3.ckpt"), model)
