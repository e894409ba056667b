"""Rows, N:M patterns and the guard of a global ranking, against plain sorting."""

import pytest
import torch
from architectures import build, logits
from models import batches, mlp
from test_anchored import matrices, train
from torch import nn
from transformers.pytorch_utils import Conv1D

import regrow
from regrow.callbacks import WeightPruner
from regrow.criteria import Gradient, Magnitude
from regrow.errors import InputError
from regrow.generators import RandomGrowth


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3))


def largest(rows, count):
    return rows.abs() >= rows.abs().sort(dim=-1).values[..., -count, None]


@pytest.mark.parametrize("every", [1, 4])
def test_each_row_keeps_its_largest(path, every):
    network = train(wide(), batches((8,)), WeightPruner(Magnitude(), every, sparsity=0.75, end=4, scope="row"))
    for weight, first in zip(matrices(network), matrices(wide()), strict=True):
        assert torch.equal(weight != 0, largest(first, first.shape[1] // 4))


@pytest.mark.parametrize("growth", [None, RandomGrowth(0.3)])
def test_rows_differ_by_one_weight_at_most(growth):
    pruner = WeightPruner(Magnitude(), 1, sparsity=0.55, end=3, scope="row", growth=growth)
    train(mlp(), batches(), pruner, lr=0.01)
    for mask in pruner.masks.values():
        assert mask.sum(1).max() - mask.sum(1).min() <= 1
        assert int((~mask).sum()) == pytest.approx(0.55 * mask.numel(), abs=1)


@pytest.mark.parametrize("settings", [{}, {"end": 4}, {"end": 4, "scope": "row"}, {"amount": 30, "scope": "layer"}])
@pytest.mark.parametrize("kept", [1, 2])
def test_a_pattern_keeps_the_largest_of_each_four(path, kept, settings):
    network = train(wide(), batches((8,)), WeightPruner(Magnitude(), 1, pattern=f"{kept}:4", **settings))
    for weight, first in zip(matrices(network), matrices(wide()), strict=True):
        assert torch.equal(weight != 0, largest(first.unflatten(1, (-1, 4)), kept).flatten(1))


def test_a_pattern_runs_along_the_inputs_of_a_transposed_weight():
    train(network := nn.Sequential(Conv1D(3, 8)), batches((8,)), WeightPruner(Magnitude(), 1, pattern="2:4"))
    assert (network[0].weight.view(2, 4, 3).count_nonzero(dim=1) == 2).all()


def test_a_pattern_runs_along_a_convolutions_input_channels():
    first = (network := nn.Sequential(nn.Conv1d(8, 3, 3), nn.Flatten()))[0].weight.clone()
    train(network, batches((8, 3)), WeightPruner(Magnitude(), 1, pattern="2:4"))
    assert torch.equal(network[0].weight.mT != 0, largest(first.mT.unflatten(2, (2, 4)), 2).flatten(2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pattern": "4:2"}, "0 < N < M"),
        ({"pattern": "2:4", "sparsity": 0.8}, "means a sparsity of 0.5"),
        ({"pattern": "2:4", "growth": RandomGrowth()}, "would break the pattern"),
        ({"pattern": "2:4"}, r"lack: 0 \(6\), 3 \(10\)"),
    ],
)
def test_a_pattern_that_cannot_hold_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        train(mlp(), batches(), WeightPruner(Magnitude(), 1, **settings))


@pytest.mark.parametrize("guard", [True, False])
def test_a_global_ranking_does_not_empty_a_layer_of_small_weights(path, guard):
    network = mlp()
    network[3].weight.data *= 1e-4
    train(network, batches(), pruner := WeightPruner(Magnitude(), 1, sparsity=0.7, end=4, guard=guard))
    assert sum(int((~mask).sum()) for mask in pruner.masks.values()) == 133
    assert all(mask.any(dim=1).all() for mask in pruner.masks.values()) is guard
    assert bool(pruner.masks["3.weight"].any()) is guard


def test_no_convolution_of_a_resnet_is_stripped():
    (network, x), pruner = build("ResNet"), WeightPruner(Gradient(), 1, sparsity=0.9, end=1, anchor=False)
    optimizer = torch.optim.SGD(network.parameters(), 0)
    with regrow.attach(network, optimizer, pruner):
        logits(network, x).square().mean().backward()
        optimizer.step()
    assert min(mask.float().mean() for mask in pruner.masks.values()) >= 0.02
