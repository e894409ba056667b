"""Rewiring on a user's torch model."""

import pytest
import torch
from helpers import fit
from models import Plain, batches, mlp
from test_layer_kinds import KINDS
from torch import nn

import regrow
from regrow import prune_weights
from regrow.callbacks import GenerateAndTest, WeightPruner
from regrow.criteria import Magnitude, NetWorth, Saliency
from regrow.criteria.anchored import Anchored
from regrow.errors import InputError
from regrow.generators import CorrelationGrowth, RandomGrowth


def train(net, pruner, loss, steps=1, lr=0.0):
    optimizer = torch.optim.SGD(net.parameters(), lr)
    with regrow.attach(net, optimizer, pruner):
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    return pruner


def one_event(net, loss):
    """The first layer's traces of curvature and of growth."""
    growth = CorrelationGrowth(decay=0, newborn="zero")
    state = train(net, WeightPruner(NetWorth(0), 1, growth=growth), loss).state
    return state["criterion"]["trace"][3, 0], state["growth"]["trace"][0]


def squared_correlation(sums, inputs):
    """[units, inputs], for [N, units] and [N, inputs]."""
    return torch.corrcoef(torch.cat([sums, inputs], dim=1).T)[: sums.shape[1], sums.shape[1] :].square()


def test_a_users_model_is_rewired_by_the_same_parts():
    growth = CorrelationGrowth(0.2, steps=2, values="lecun")
    pruner = WeightPruner(NetWorth(step_size=0.001), 2, amount=95, sparsity=0.5, scope="adaptive", growth=growth)
    fit(model := Plain(mlp()), pruner, data=batches(), max_steps=8)
    assert sum(int(mask.sum()) for mask in pruner.masks.values()) == 95
    assert all(torch.equal(model.get_parameter(name) != 0, mask) for name, mask in pruner.masks.items())
    assert pruner.history.added.sum() == 3 * 19


def test_each_group_of_a_convolution_meets_its_own_inputs(path):
    torch.manual_seed(0)
    layer, x, pulls = nn.Conv1d(4, 6, 2, groups=2), torch.randn(5, 4, 4), torch.randn(5, 6, 3)
    sums, slopes = (each.detach().mT.reshape(15, 2, 3).unbind(1) for each in (layer(x), pulls))
    inputs = x.unfold(2, 2, 1).transpose(1, 2).reshape(15, 2, 4).unbind(1)
    curvature, growth = one_event(layer, lambda: (layer(x) * pulls).sum() / 5)
    expected = [d.square().mean(0).outer(h.square().mean(0)) for d, h in zip(slopes, inputs, strict=True)]
    torch.testing.assert_close(curvature, torch.cat(expected).flatten())
    expected = [squared_correlation(*own) for own in zip(sums, inputs, strict=True)]
    torch.testing.assert_close(growth, torch.cat(expected).flatten(), rtol=0.01, atol=1e-5)


@pytest.mark.parametrize("crossed", [False, True])
def test_attentions_queries_and_keys_meet_their_own_inputs(crossed):
    torch.manual_seed(0)
    layer, x = nn.MultiheadAttention(4, 2, batch_first=True), torch.randn(5, 3, 4)
    y = torch.randn(5, 6, 4) if crossed else x
    parts = zip((x, y, y), layer.in_proj_weight.detach().chunk(3), strict=True)
    expected = torch.cat(
        [squared_correlation(own.flatten(0, 1) @ matrix.T, own.flatten(0, 1)) for own, matrix in parts]
    )
    growth = one_event(layer, lambda: layer(x, y, y)[0].square().mean())[1]
    torch.testing.assert_close(growth[:48], expected.flatten(), rtol=0.01, atol=1e-5)


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_layer_is_rewired_or_refused_at_once(name):
    torch.manual_seed(0)
    make, shape = KINDS[name]
    net, x = make(), torch.randn(5, *shape) if shape else torch.randint(7, (5, 6))
    if not shape:
        pruner = WeightPruner(Magnitude(), 100, growth=CorrelationGrowth(), layers=nn.Embedding)
        with pytest.raises(InputError, match="is an embedding"):
            train(net, pruner, lambda: net(x).square().mean())
        return
    pruner = WeightPruner(NetWorth(), 1, sparsity=0.5, end=1, growth=CorrelationGrowth(0.4))
    train(net, pruner, lambda: net(x).square().mean(), 3, 0.01)
    assert pruner.history.added.sum() > 0
    assert pruner.state["growth"]["trace"].isfinite().all()
    assert sum(int((~mask).sum()) for mask in pruner.masks.values()) == round(
        pruner.state["growth"]["trace"].numel() / 2
    )


def test_a_pruned_model_can_be_rewired_with_no_more_pruning():
    torch.manual_seed(0)
    net, x = nn.Linear(20, 5), torch.randn(8, 20)
    [before] = prune_weights(net, [], Magnitude(), 0.9, refit=False).values()
    pruner = WeightPruner(Magnitude(), 1, amount=0, growth=RandomGrowth(0.04))
    [after] = train(net, pruner, lambda: net(x).square().mean(), 10, 0.1).masks.values()
    assert (after.sum(), torch.equal(before, after)) == (10, False)
    assert pruner.history.added.sum() == 4  # Each event's share is 0.4 of a weight.


@pytest.mark.parametrize(("guard", "left"), [(True, range(8, 13)), (False, [0])])
def test_an_adaptive_scope_leaves_something_of_each_layer(guard, left):
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(8, 16)
    settings = {"sparsity": 0.7, "end": 5, "scope": "adaptive", "growth": RandomGrowth(0.2), "guard": guard}
    pruner = train(net, WeightPruner(NetWorth(step_size=1), 1, **settings), lambda: net(x).square().mean(), 30)
    first, second = (int(mask.sum()) for mask in pruner.masks.values())
    assert first + second == 192
    assert second in left


def test_a_correlation_over_one_example_is_refused():
    layer = nn.Linear(4, 3)
    with pytest.raises(InputError, match="at least 3 examples"):
        one_event(layer, lambda: layer(torch.ones(1, 4)).sum())


def test_one_shot_has_no_adaptive_scope():
    with pytest.raises(InputError, match="scope must be one of global, layer, row,"):
        prune_weights(mlp(), batches(), Magnitude(), 0.5, scope="adaptive")


class Counting(Magnitude):
    def at_event(self, trace, view, count):
        return self.utility(trace, view) ** (1 / (1 + count))


@pytest.mark.parametrize("user", [GenerateAndTest, Anchored])
@pytest.mark.parametrize("kind", [NetWorth, Saliency, Counting])
def test_a_criterion_that_scores_at_events_is_refused_where_only_its_utility_is_read(kind, user):
    with pytest.raises(InputError, match=f"{kind.__name__} scores single weights .* which {user.__name__} never"):
        user(kind())
