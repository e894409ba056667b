"""The anchored criteria: their formulas against NumPy in float64, and their safety beside `Magnitude`."""

import copy
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import fit, small_prune_task
from models import Plain, batches, mlp, same_state
from torch import nn
from torch.nn import functional

import regrow
from regrow.callbacks import WeightPruner
from regrow.criteria import Activation, Criterion, Dropout, Gradient, Magnitude, Mixed, Signed
from regrow.ops import random

CRITERIA = {kind.__name__: kind() for kind in (Activation, Gradient, Dropout, Signed)}
CRITERIA |= {"Mixed": Mixed(0.3), "no labels": Signed(labels=False)}
LOSSES = {
    "cross-entropy": functional.cross_entropy,
    "squared error": lambda f, y: functional.mse_loss(f, functional.one_hot(y, f.shape[1]).float()),
}
each_criterion = pytest.mark.parametrize("name", CRITERIA)


def train(network, data, *pruners, loss="cross-entropy", scale=1.0, lr=0.0):
    optimizer = torch.optim.Adam(network.parameters(), lr) if lr else torch.optim.SGD(network.parameters(), 0)
    with regrow.attach(network, optimizer, *pruners):
        for x, y in data:
            optimizer.zero_grad()
            (scale * LOSSES[loss](network(x), y)).backward()
            optimizer.step()
    return network


def matrices(network):
    return [layer.weight for layer in network if isinstance(layer, nn.Linear)]


def flat(tensors):
    return np.concatenate([tensor.detach().double().numpy().ravel() for tensor in tensors])


def anchored(sizes, network, steps):
    scores, bounds = [], np.cumsum([w.numel() for w in matrices(network)])[:-1]
    for size, w in zip(np.split(sizes, bounds), np.split(abs(flat(matrices(network))), bounds), strict=True):
        score = w * np.clip(size / size.sum() / (w / w.sum()), 0.01, 100) ** (0.15 * steps / (steps + 10))
        scores.append(score * w.sum() / score.sum())
    return np.concatenate(scores)


def reference(name, network, data, count):
    """The scores after four batches, with decay 0.9."""
    w, sums = flat(matrices(network)), 0
    for x, y in data:
        losses = functional.cross_entropy(network(x), y, reduction="none")
        g = -w * np.stack([flat(torch.autograd.grad(loss, matrices(network), retain_graph=True)) for loss in losses])
        pulls = (network(x).softmax(1) - functional.one_hot(y, 3)).norm(dim=1, keepdim=True).detach().numpy()
        sums = 0.9 * sums + 0.1 * np.stack([abs(g), g, (g / pulls) ** 2]).mean(axis=1)
    if name == "Gradient":
        return anchored(sums[0], network, 4)
    t = sums[1] / np.sqrt(sums[2])
    weight = 1 / (1 + 3) / (1 + 10 * count / len(w) + count / 1e4)
    return anchored(np.sqrt(sums[2]), network, 4) * np.exp(weight * np.tanh(t / np.sqrt(np.mean(t**2))))


def dropout_reference(network, data):
    w, totals, masses = flat(matrices(network)), np.zeros(190), np.zeros(190)
    for step, (x, _) in enumerate(data):
        for dropped in random.subsets(random.keys([5], "dropout"), 20 * step, 20, 3, torch.arange(190)[None])[0]:
            twin = copy.deepcopy(network)
            nn.utils.vector_to_parameters(torch.tensor(w).float().index_fill(0, dropped.long(), 0), matrices(twin))
            totals[dropped] = 0.9 * totals[dropped] + 0.1 * (twin(x) - network(x)).abs().sum(1).mean().item()
            masses[dropped] = 0.9 * masses[dropped] + 0.1
    means = np.divide(totals, masses, out=np.zeros(190), where=masses > 0)
    measured, trust = np.maximum(0, 1 + 3 * (means * masses.sum() / totals.sum() - 1)), masses / (masses + 0.1 * 3**2)
    return anchored(trust * measured + (1 - trust) * abs(w) / abs(w).mean(), network, 4)


@pytest.mark.parametrize("count", [5, 40, 95, 170])
@pytest.mark.parametrize("name", ["Gradient", "Signed", "Dropout"])
def test_the_weights_of_least_reference_score_go(path, name, count):
    criterion = {"Gradient": Gradient(0.9), "Signed": Signed(0.9), "Dropout": Dropout(0.016, 0.9, 20)}[name]
    network, data = mlp(nn.Tanh), batches()
    scores = dropout_reference(network, data) if name == "Dropout" else reference(name, network, data, count)
    train(network, data, WeightPruner(criterion, every=4, amount=count, seed=5, guard=False))
    assert set(np.flatnonzero(flat(matrices(network)) == 0)) == set(scores.argsort()[:count])


@functools.cache
def trained(loss):
    """Ten noisy clusters, in inputs of unequal sizes that are never negative. Also gives batches, and a test set."""
    torch.manual_seed(0)
    centres, labels = torch.randn(10, 60), torch.randint(10, (14800,))
    inputs = (centres[labels] + torch.randn(len(labels), 60)).relu() * torch.rand(60)
    network = nn.Sequential(nn.Linear(60, 100), nn.ReLU(), nn.Linear(100, 50), nn.ReLU(), nn.Linear(50, 10))
    data = list(zip(inputs[2000:].split(32), labels[2000:].split(32), strict=True))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for x, y in data:
        optimizer.zero_grad()
        LOSSES[loss](network(x), y).backward()
        optimizer.step()
    return network, data, (inputs[:2000], labels[:2000])


def accuracy(criterion, loss, every, end, sparsity, lr=0.0, anchor=None):
    network, data, (x, y) = trained(loss)
    pruner = WeightPruner(criterion, every, sparsity=sparsity, end=end, seed=0, anchor=anchor)
    network = train(copy.deepcopy(network), data[: end + 20 * bool(lr)], pruner, loss=loss, lr=lr)
    return 100 * (network(x).argmax(1) == y).float().mean().item()


@each_criterion
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("schedule", [(3, 3, 0.5), (4, 40, 0.8, 3e-3)], ids=["at once", "cubic"])
def test_it_is_within_a_point_of_magnitude(name, loss, schedule):
    """At 90% this small network collapses, and a jitter of 3% in |w| alone moves its accuracy by several points."""
    assert accuracy(CRITERIA[name], loss, *schedule) > accuracy(Magnitude(), loss, *schedule) - 1


@pytest.mark.parametrize("name", ["Signed", "Dropout"])
def test_the_published_formula_is_not(name):
    arguments = "squared error", 3, 3, 0.5
    assert accuracy(CRITERIA[name], *arguments, anchor=False) < accuracy(Magnitude(), *arguments) - 2


@each_criterion
def test_the_scale_of_the_loss_changes_nothing(name):
    def pruned(scale):
        return train(mlp(), batches(), WeightPruner(CRITERIA[name], 1, sparsity=0.8, end=4, seed=0), scale=scale)

    assert same_state(pruned(2**-10), pruned(1))
    assert same_state(pruned(2**16), pruned(1))


@pytest.mark.parametrize("kind", [Gradient, Signed])
def test_without_evidence_it_is_magnitude(kind):
    silent, magnitude = (train(mlp(), batches(), WeightPruner(own(), 4, 95), scale=0) for own in (kind, Magnitude))
    assert same_state(silent, magnitude)


@pytest.mark.parametrize(
    ("kind", "amount", "anchor"), [(Signed, 1, False), (Signed, 2, True), (Dropout, 100, False), (Dropout, 101, True)]
)
def test_a_streaming_task_anchors_beyond_the_published_amounts(kind, amount, anchor):
    def trace(**settings):
        pruner = WeightPruner(kind(), every=30, amount=amount, **settings)
        fit(small_prune_task([0], 20, [8, 4], steps=30), pruner)
        return pruner.state["criterion"]["trace"]

    assert torch.equal(trace(), trace(anchor=anchor))
    assert not torch.equal(trace(), trace(anchor=not anchor))


def test_a_users_criterion_is_ranked_as_written_and_may_ask_for_the_count():
    counts = []

    class Largest(Gradient):
        def utility(self, trace, view):
            return -view.weights.abs()

    class Counting(Criterion):
        utility = Largest.utility

        def at_event(self, trace, view, count):
            counts.append(count)
            return super().at_event(trace, view, count)

    for criterion in Largest(), Counting():
        network = train(mlp(), batches(), WeightPruner(criterion, every=2, sparsity=0.8, end=4, guard=False))
        assert set(np.flatnonzero(flat(matrices(network)))) == set(abs(flat(matrices(mlp()))).argsort()[:38])
    assert counts == [133, 19]


@pytest.mark.parametrize("kind", [Signed, Dropout])
def test_a_trace_of_format_1_carries_on_in_the_published_form(kind, tmp_path):
    """The stored trace is one [S, W] tensor, as these criteria's were. A later checkpoint keeps the form too."""

    def resume(checkpoint, epochs, **settings):
        model, pruner = Plain(mlp(), torch.optim.Adam), WeightPruner(kind(), every=3, amount=9, seed=1, **settings)
        fit(model, pruner, data=batches(), max_epochs=epochs, ckpt_path=checkpoint)
        model.trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        assert pruner.state["criterion"]["trace"].shape == (1, 190)
        return model

    stored = Path(__file__).parent / "stored" / "format-1-callbacks" / "gradient.ckpt"
    resume(stored, 3)
    assert same_state(resume(tmp_path / "3.ckpt", 4), resume(stored, 4, anchor=False))
