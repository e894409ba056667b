import copy
import subprocess
import sys

import pytest
import torch
from helpers import fit
from lightning import Callback
from models import SHAPES, Plain, Watched, batches, convnet, mlp, seeded
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from regrow.callbacks import Decorrelator, GenerateAndTest, WeightPruner
from regrow.criteria import Activation, Contribution, Dropout, Gradient, Magnitude, Refit
from regrow.estimators import AllPairs, RandomPairs
from regrow.generators import Screened
from regrow.models import export


def newest(replacer, name):
    born = replacer.state["born"][name][0]
    return (born == born.max()).nonzero()[:, 0].tolist()


def test_a_new_channel_starts_afresh_and_nothing_else_changes():
    model, before = Watched(convnet(), torch.optim.Adam), {}

    def snapshot(trainer):
        state = trainer.optimizers[0].state
        moments = {
            f"{name} {key}": state[p][key]
            for name, p in model.network.named_parameters()
            for key in ("exp_avg", "exp_avg_sq")
        }
        return copy.deepcopy(model.network.state_dict() | moments)

    class Before(Callback):
        def setup(self, trainer, *_, **__):
            model.after_update = lambda: before.update(snapshot(trainer))

    replacer = GenerateAndTest(Magnitude(), every=4, layers="network.0")
    after = snapshot(fit(model, Before(), replacer, data=batches((2, 6, 6)), max_epochs=1))
    new = newest(replacer, "network.0")
    assert new == sorted(before["3.weight"].abs().sum((0, 2, 3)).argsort()[:2].tolist())
    assert 0 < after["0.weight"][new].abs().max() < 18**-0.5
    for name, value in before.items():
        if name.startswith("3.weight"):
            value[:, new] = 0
        elif name[0] in "01" and value.dim():
            value[new] = after[name][new] if name == "0.weight" else float(name in ("1.weight", "1.running_var"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("criterion", [Activation(0.99), Contribution(0.99)], ids=type)
def test_units_of_different_ages_and_equal_usefulness_score_equally(monkeypatch, criterion):
    network = nn.Sequential(nn.Linear(6, 5), nn.Sigmoid(), nn.Linear(5, 3))

    class Equalise(Callback):
        def on_train_batch_start(self, *_):
            (nn.init.ones_(network[0].weight), nn.init.zeros_(network[0].bias), nn.init.ones_(network[2].weight))

    replacer, scores = GenerateAndTest(criterion, every=7), []
    score = replacer.criterion.utility
    monkeypatch.setattr(replacer.criterion, "utility", lambda *given: scores.append(score(*given)) or scores[-1])
    fit(Plain(network, lr=0), Equalise(), replacer, data=batches(count=8), max_epochs=14)
    utility = scores[1][0]
    assert replacer.history.step.tolist() == [7, 14]
    torch.testing.assert_close(utility, utility.mean().expand(5), rtol=1e-4, atol=0)


def test_young_units_are_spared():
    replacer = GenerateAndTest(Magnitude(), every=2, maturity=5, layers="network.0")
    fit(Plain(mlp()), replacer, data=batches(), max_steps=10)
    assert sorted(replacer.state["born"]["network.0"][0].tolist()) == [0, 0, 0, 0, 6, 6, 8, 8, 10, 10]


def with_copy(make):
    """Unit 7 is a scaled copy of unit 2, and both matter much."""
    network = make()
    with torch.no_grad():
        network[0].weight[7], network[0].bias[7] = 2 * network[0].weight[2], 2 * network[0].bias[2]
        network[3].weight[:, [2, 7]] *= 10
    return network


@pytest.mark.parametrize("make", [mlp, convnet])
@pytest.mark.parametrize("estimator", [AllPairs(0.8), RandomPairs(45, 10**6, 0.8)], ids=type)
def test_the_decorrelator_finds_a_useful_copy(make, estimator):
    replacer = GenerateAndTest(Activation(), every=30, share=0.1, layers="network.0")
    fit(
        Plain(with_copy(make), lr=0),
        replacer,
        Decorrelator(estimator),
        data=batches(SHAPES[make], 640, 64),
        max_steps=30,
    )
    assert newest(replacer, "network.0") in ([2], [7])


@pytest.mark.parametrize("make", [mlp, convnet])
def test_refit_replaces_a_copy_without_changing_the_outputs(make):
    network, data = with_copy(make).eval(), batches(SHAPES[make], 256, 64)
    if make is convnet:
        network[1].weight.data[7] = 1
    x = next(iter(data))[0]
    expected, replacer = network(x), GenerateAndTest(Refit(0.9, 1e-6), every=4, share=0.1, layers="network.0")
    fit(Plain(network, lr=0), replacer, data=data, max_epochs=1)
    assert newest(replacer, "network.0") in ([2], [7])
    torch.testing.assert_close(network(x), expected, rtol=1e-3, atol=1e-4)


def test_screening_finds_the_missing_feature():
    """The class is the sign of input 0, which no unit reads."""
    x = torch.randn(512, 6, generator=torch.Generator().manual_seed(0))
    network, replacer = (mlp(nn.Tanh, sizes=(6, 5)), GenerateAndTest(Magnitude(), Screened(300), every=1, seed=0))
    network[0].weight.data[:, 0] = 0
    network[0].weight.data[:, 1:3] = 0
    fit(Plain(network, lr=0), replacer, data=DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), 512), max_epochs=1)
    new = network[0].weight[newest(replacer, "network.0")[0]].abs()
    assert new[0] > 4 * new[1:3].max()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.outer, self.head = (nn.Conv1d(c, 4, 1) for c in (2, 4, 4, 4))
        self.last = nn.Linear(12, 3)

    def forward(self, x):
        x = self.stem(x)
        h = self.inner(x)
        x = self.head(x + self.outer(h * torch.sigmoid(h)))
        return self.last(nn.functional.dropout(x, 0.1, self.training).view(x.size(0), -1)).log_softmax(1)


@pytest.mark.parametrize(("make", "shape"), [*SHAPES.items(), (seeded(Residual), (2, 3))])
@pytest.mark.parametrize("criterion", [Magnitude(), Dropout(0.1, 0.9)], ids=type)
def test_export_keeps_the_outputs_and_drops_dead_units(make, shape, criterion):
    model, data = Plain(make()), batches(shape)
    fit(model, WeightPruner(criterion, every=1, amount=1000, sparsity=0.9, start=3), data=data, max_epochs=2)
    x = next(iter(data))[0]
    exported = export(model, x[:2])
    with torch.no_grad():
        torch.testing.assert_close(exported(x), model.eval()(x), rtol=0, atol=1e-5)
    assert sum(p.numel() for p in exported.parameters()) < sum(p.numel() for p in model.parameters())


def test_export_moves_a_constant_unit_into_the_bias():
    network, x = mlp(nn.Sigmoid), torch.randn(5, 6)
    network[0].weight.data[[1, 4]] = 0
    network[3].bias = None
    exported = export(network, x)
    assert exported[0].out_features == exported[3].in_features == 8
    torch.testing.assert_close(exported(x), network(x), rtol=0, atol=1e-6)


def test_an_export_made_during_training_loads_without_this_package(tmp_path):
    class Exporting(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            torch.save(
                [export(model, torch.zeros(1, 6)) for model in (pl_module, pl_module.network)], tmp_path / "models.pt"
            )

    fit(Plain(mlp()), WeightPruner(Gradient(), 1, 40), Exporting(), data=batches(), max_epochs=1)
    program = (
        "import sys, torch; sys.modules.update(regrow=None, lightning=None, models=None)\n"
        "for model in torch.load(sys.argv[1], weights_only=False): assert model(torch.zeros(2, 6)).shape == (2, 3)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "models.pt"], check=True)
