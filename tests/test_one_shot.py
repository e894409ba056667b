"""`prune_weights`, against scores by autograd and an exact solution of each row's least squares."""

import copy

import pytest
import torch
from architectures import NAMES, build, logits
from models import same_state
from test_anchored import CRITERIA, LOSSES, trained
from test_layer_kinds import KINDS
from test_ranking import largest, wide
from torch import nn

import regrow
from regrow.criteria import Activation, Gradient, Magnitude
from regrow.errors import InputError, SettingWarning
from regrow.models.blocks import Chain


def squares(model, x):
    return logits(model, x).square().mean()


@pytest.mark.parametrize("kind", [Activation, Gradient])
def test_all_batches_weigh_the_same(path, kind):
    network, x = wide(), torch.randn(30, 8) * torch.rand(30, 8)
    weight = network[2].weight.detach().clone()
    slopes = [torch.autograd.grad(squares(network, each), network[2].weight)[0] for each in x.split(1)]
    sizes = network[:2](x).abs().mean(0) if kind is Activation else torch.stack(slopes).abs().mean(0)
    masks = regrow.prune_weights(network, x.split(10), kind(0.1), 0.5, forward=squares, refit=False, anchor=False)
    assert torch.equal(masks["2.weight"], largest(weight * sizes, 6))
    assert torch.equal(network[2].weight, weight * masks["2.weight"])


def test_the_anchored_activation_spares_the_weights_of_a_very_large_input():
    layer, x = wide()[0], torch.randn(50, 8) * torch.tensor([1000.0, *[1] * 7])
    layer.weight.data[:, 0] = 0.2 * layer.weight.abs().mean()
    assert regrow.prune_weights(layer, [x], Activation(), 0.5)["weight"][:, 0].all()


def test_the_refit_solves_each_rows_ridge_regression():
    layer, x = wide()[0].double(), torch.randn(40, 8).double() @ torch.rand(8, 8).double()
    first, gram = layer.weight.detach().clone(), x.T @ x
    gram.diagonal().mul_(1.005 + 8 / 40)
    mask = regrow.prune_weights(layer, [x], Magnitude(), 0.5)["weight"]
    for row, old, kept in zip(layer.weight.detach(), first, mask, strict=True):
        best = torch.zeros_like(old).masked_scatter(kept, torch.linalg.solve(gram[kept][:, kept], gram[kept] @ old))
        assert (row - old) @ gram @ (row - old) <= 1.03 * (best - old) @ gram @ (best - old)
        assert not row[~kept].any()


@pytest.mark.parametrize("name", ["transposed, grouped, dilated", "own padding", "gpt-2, sequence", "self-attention"])
def test_the_refit_lowers_the_change_in_each_kind_of_layer(name):
    torch.manual_seed(0)
    net, x = KINDS[name][0](), torch.randn(300, *KINDS[name][1]) + 2
    changes = []
    for refit in False, True:
        regrow.prune_weights(twin := copy.deepcopy(net), [x], Magnitude(), 0.5, refit=refit)
        changes.append((twin(x) - net(x)).norm())
    assert changes[1] < 0.97 * changes[0]


@pytest.mark.parametrize("name", NAMES)
def test_it_prunes_each_architecture_and_leaves_all_else_alone(name):
    network, x = build(name)
    buffers, state = copy.deepcopy(list(network.buffers())), torch.get_rng_state()
    masks = regrow.prune_weights(network, [x], Gradient(), 0.5, forward=squares, scope="layer")
    assert all(int((~mask).sum()) == mask.numel() // 2 for mask in masks.values())
    assert not any(network.get_parameter(key)[~mask].any() for key, mask in masks.items())
    assert all(map(torch.equal, buffers, network.buffers()))
    assert all(p.requires_grad and p.grad is None for p in network.parameters())
    assert network.training
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["BERT", "GPT-2", "Llama", "ViT"])
def test_going_block_by_block_changes_nothing(name, monkeypatch):
    (whole, x), (staged, _), stops, passes = build(name), build(name), [], Chain.passes
    monkeypatch.setattr(Chain, "passes", lambda chain, stop: stops.append(stop) or passes(chain, stop))
    settings = {"pattern": "2:4", "layers": [nn.Linear, nn.MultiheadAttention] if name == "ViT" else None}
    regrow.prune_weights(whole, x.split(2), Activation(), **settings, blockwise=False)
    assert not stops
    regrow.prune_weights(staged, x.split(2), Activation(), **settings)
    assert stops == [1, 2, 1, 2]
    assert same_state(whole, staged)


@pytest.mark.parametrize("name", CRITERIA)
@pytest.mark.parametrize("loss", LOSSES)
def test_every_criterion_is_within_a_point_of_magnitude(name, loss):
    network, data, (x, y) = trained(loss)

    def accuracy(criterion):
        twin = copy.deepcopy(network)
        regrow.prune_weights(
            twin, data[:4], criterion, 0.5, forward=lambda m, batch: LOSSES[loss](m(batch[0]), batch[1])
        )
        return (twin(x).argmax(1) == y).float().mean()

    assert accuracy(CRITERIA[name]) > accuracy(Magnitude()) - 0.01


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_without_gradients_serves_the_activation_criterion(mode):
    x = torch.randn(20, 8)
    regrow.prune_weights(plain := wide(), [x], Activation(), 0.5)
    regrow.prune_weights(network := wide(), [x], Activation(), 0.5, forward=mode()(lambda model, batch: model(batch)))
    assert same_state(network, plain)


def test_earlier_zeros_stay_and_exclude_spares_a_layer():
    network, x = wide(), torch.randn(20, 8)
    first = regrow.prune_weights(network, [x], Magnitude(), 0.25, exclude="2")["0.weight"]
    assert network[2].weight.all()
    assert not regrow.prune_weights(network, [x], Activation(), 0.5)["0.weight"][~first].any()


def test_a_layer_that_cannot_be_refitted_is_named():
    with pytest.warns(SettingWarning, match="not refitted.*weight_ih_l0"):
        regrow.prune_weights(nn.GRU(4, 4), [torch.randn(5, 2, 4)], Activation(), 0.5)


@pytest.mark.parametrize(
    ("batches", "criterion", "settings", "message"),
    [
        ([], Activation(), {"sparsity": 0.5}, "`batches` is empty"),
        ([torch.ones(2, 8)], Activation(), {}, "sparsity"),
        ([torch.ones(2, 8)], Gradient(), {"sparsity": 0.5}, "needs a loss"),
        ([torch.ones(2, 8)], Gradient(), {"sparsity": 0.5, "forward": lambda m, x: m(x)}, "mean loss"),
        ([torch.full((2, 8), torch.nan)], Activation(), {"sparsity": 0.5}, "not finite"),
        (
            [torch.ones(2, 8)],
            Gradient(),
            {"sparsity": 0.5, "forward": lambda m, x: m(x).sum() + torch.nan},
            "not finite",
        ),
        ([{"x": torch.ones(2, 8)}], Activation(), {"sparsity": 0.5}, "is a dict"),
    ],
)
def test_bad_input_is_named_and_the_model_is_kept(batches, criterion, settings, message):
    with pytest.raises(InputError, match=message):
        regrow.prune_weights(network := wide(), batches, criterion, **settings)
    assert same_state(network, wide())
