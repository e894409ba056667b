"""What no optimizer trains is left alone, and what was pruned before stays pruned."""

import copy

import pytest
import torch
from helpers import fit
from lightning.pytorch.callbacks import LambdaCallback
from models import Plain, batches, mlp, same_state, seeded
from test_model_pruning import METHODS, zeros
from torch import nn

from regrow.callbacks import GenerateAndTest, WeightPruner
from regrow.criteria import Activation, Gradient, Magnitude, Random
from regrow.errors import InputError, SettingWarning


@seeded
def on_a_backbone():
    backbone = nn.Sequential(nn.Linear(6, 9), nn.LayerNorm(9), nn.Linear(9, 9), nn.ReLU(), nn.Linear(9, 6), nn.ReLU())
    return nn.Sequential(backbone.requires_grad_(False), mlp())


@pytest.mark.parametrize("name", METHODS)
def test_a_frozen_backbone_is_left_alone(name):
    fit(model := Plain(on_a_backbone()), *(callbacks := METHODS[name]()), data=batches(), max_epochs=3)
    assert same_state(model.network[0], on_a_backbone()[0])
    assert any(len(callback.history) for callback in callbacks)


class WithTarget(Plain):
    def __init__(self, optimized):
        super().__init__(mlp())
        self.target, self.optimized = mlp(), optimized

    def training_step(self, batch):
        with torch.no_grad():
            targets = self.target(batch[0] + 1)
        return nn.functional.mse_loss(self(batch[0]), targets)

    def configure_optimizers(self):
        return torch.optim.SGD((self if self.optimized else self.network).parameters(), 0.1)


@pytest.mark.parametrize("optimized", [False, True], ids=["outside the optimizer", "inside it"])
@pytest.mark.parametrize("layers", [None, nn.Linear])
@pytest.mark.parametrize("kind", [Magnitude, Gradient])
def test_a_target_network_is_left_alone_and_out_of_the_count(optimized, layers, kind):
    pruner = WeightPruner(kind(), 1, sparsity=0.5, end=4, layers=layers)
    callbacks = pruner, GenerateAndTest(kind(), every=3, layers=layers)
    trainer = fit(model := WithTarget(optimized), *callbacks, data=batches(), max_epochs=1)
    assert same_state(model.target, mlp())
    assert (zeros(pruner), trainer.callback_metrics["regrow/sparsity"]) == (95, 0.5)


def test_frozen_layers_are_pruned_when_they_are_named():
    pruner = WeightPruner(Activation(), 1, sparsity=0.5, end=2, scope="layer", layers=["network.0.2", "network"])
    fit(Plain(on_a_backbone()), pruner, data=batches(), max_epochs=1)
    assert {name: int((~mask).sum()) for name, mask in pruner.masks.items() if "network.0" in name} == {
        "network.0.2.weight": 41
    }
    with pytest.raises(InputError, match="name them in `layers`"):
        fit(Plain(mlp().requires_grad_(False)), WeightPruner(Magnitude(), 1), data=batches(), max_epochs=1)


def test_units_whose_readers_are_frozen_stay():
    model = Plain(mlp())
    model.network[6].requires_grad_(False)
    fit(model, replacer := GenerateAndTest(Magnitude(), every=1), data=batches(), max_epochs=1)
    assert set(replacer.history.layer) == {"network.0"}


@pytest.mark.parametrize("scope", ["global", "layer"])
def test_a_layer_that_is_frozen_on_the_way_changes_no_more(scope):
    model, kept = Plain(mlp()), []

    def freeze(trainer, _):
        if trainer.current_epoch == 0:
            kept.append(copy.deepcopy(model.network[3].requires_grad_(False)))

    pruner = WeightPruner(Random(), 1, sparsity=0.8, end=12, scope=scope)
    callbacks = pruner, GenerateAndTest(Random(), every=5), LambdaCallback(on_train_epoch_end=freeze)
    fit(model, *callbacks, data=batches(), max_epochs=3)
    assert same_state(model.network[3], kept[0])
    assert zeros(pruner) - int((~pruner.masks["network.3.weight"]).sum()) == 72


def test_a_layer_that_begins_to_learn_later_is_named():
    model = Plain(on_a_backbone())
    thaw = LambdaCallback(on_train_epoch_end=lambda *_: model.network[0][4].requires_grad_(True))
    with pytest.warns(SettingWarning, match=r"network\.0\.4\.weight was frozen"):
        fit(model, WeightPruner(Magnitude(), 1), thaw, data=batches(), max_epochs=2)


def pruned():
    fit(model := Plain(mlp()), WeightPruner(Magnitude(), 1, 95, 0.5), data=batches(), max_steps=1)
    return Plain(copy.deepcopy(model.network), torch.optim.Adam)


def zero_pattern(model):
    return torch.cat([layer.weight.flatten() for layer in model.network[::3]]) == 0


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"every": 2, "amount": 10}, [105, 115]),
        ({"every": 2, "sparsity": 0.9, "end": 4}, [161, 171]),
        ({"every": 2, "sparsity": 0.3, "end": 4}, [95, 95]),
        ({"every": 100}, [95, 95]),
    ],
)
def test_a_new_pruner_keeps_the_zeros_and_carries_on_from_them(settings, counts):
    model, seen = pruned(), []
    before, count = zero_pattern(model), LambdaCallback(on_train_batch_end=lambda *_: seen.append(zeros(pruner)))
    fit(model, pruner := WeightPruner(Gradient(), **settings), count, data=batches(), max_epochs=1)
    assert zero_pattern(model)[before].all()
    assert seen[1::2] == counts


def test_the_zeros_can_be_let_go():
    fit(model := pruned(), WeightPruner(Magnitude(), 100, keep_zeros=False), data=batches(), max_epochs=1)
    assert zero_pattern(model).sum() < 50


@pytest.mark.parametrize("make", [pruned, lambda: Plain(mlp())])
@pytest.mark.parametrize("initialise", [nn.init.zeros_, nn.init.eye_])
def test_a_layer_of_zeros_or_an_identity_was_not_pruned(make, initialise):
    model = make()
    initialise(model.network[6].weight)
    fit(model, pruner := WeightPruner(Magnitude(), 100), data=batches(), max_epochs=1)
    assert pruner.masks["network.6.weight"].all()
    assert model.network[6].weight.count_nonzero() > 10
