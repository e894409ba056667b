"""What `Refit` hands over, where units have different ages and the inputs drift."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import regrow
from regrow.callbacks import GenerateAndTest
from regrow.criteria import Refit
from regrow.ops import regression


def run(network, replacer, batches):
    """Yields each step's hidden values, and the network before any event."""
    optimizer = torch.optim.SGD(network.parameters(), 0)
    with regrow.attach(network, optimizer, replacer):
        for x in batches:
            network(x).sum().backward()
            yield network[:2](x).detach().double().numpy(), copy.deepcopy(network)
            optimizer.step()


def test_a_hand_over_is_the_ridge_regression_in_which_a_unit_sat_at_its_mean_before_its_birth():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    replacer = GenerateAndTest(Refit(0.95), every=10, share=0.2, maturity=25)
    batches = (torch.randn(5, 4) / 3 + np.sin(step / 9) for step in range(60))
    values, networks = zip(*run(network, replacer, batches), strict=True)
    *earlier, (_, [removed]) = replacer.history[["step", "units"]].values
    h, weights = np.concatenate(values), (0.95 ** np.arange(60)[::-1]).repeat(5)
    for step, [unit] in earlier:
        h[: 5 * step, unit] = np.average(h[5 * step :, unit], weights=weights[5 * step :])
    covariances, kept = np.cov(h.T, aweights=weights), np.arange(6) != removed
    ridges = np.diag(1e-3 * np.maximum(covariances.diagonal(), covariances.diagonal().mean()))
    coefficients = np.linalg.solve((covariances + ridges)[kept][:, kept], covariances[kept, removed])
    before = networks[-1][2].weight.detach().numpy()
    assert len(earlier) == 3
    gained = network[2].weight.detach().numpy() - before
    np.testing.assert_allclose(gained[:, kept], np.outer(before[:, removed], coefficients), atol=1e-3)


@pytest.mark.parametrize("count", [1, 3])
def test_the_units_go_whose_removal_in_turn_leaves_the_least_error(count):
    torch.manual_seed(1)
    network = nn.Sequential(nn.Linear(4, 10), nn.Tanh(), nn.Linear(10, 3))
    replacer = GenerateAndTest(Refit(0.9999, ridge=1e-7), every=4, share=count / 10)
    values, networks = zip(*run(network, replacer, 2 * torch.randn(4, 50, 4)), strict=True)
    h = np.concatenate(values) - np.concatenate(values).mean(axis=0)
    y, kept = h @ networks[0][2].weight.detach().numpy().T, set(range(10))
    for _ in range(count):
        kept.remove(min(kept, key=lambda unit: np.linalg.lstsq(h[:, sorted(kept - {unit})], y)[1].sum()))
    assert set(replacer.history.units[0]) == set(range(10)) - kept


def test_a_nearly_silent_unit_is_handed_no_huge_weights():
    """Unit 1 is a faint copy of unit 0, and may wake up."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2))
    with torch.no_grad():
        network[0].bias.fill_(1)
        network[0].weight[1], network[0].bias[1] = 1e-4 * network[0].weight[0], 1e-4
        network[2].weight[:, 0], network[2].weight[:, 1] = 1e-4, 5
    replacer, before = GenerateAndTest(Refit(0.9), every=5, share=0.2), network[2].weight.clone()
    list(run(network, replacer, torch.randn(5, 16, 4)))
    assert replacer.history.units[0] == (0,)
    assert (network[2].weight - before).abs().max() < 1e-3


class FirstUnit(Refit):
    def utility(self, state, units, eligible, count):
        return torch.arange(units.count).expand_as(eligible).double()


class FirstUnitAfterRanking(FirstUnit):
    def utility(self, state, units, eligible, count):
        Refit.utility(self, state, units, eligible, count)
        return super().utility(state, units, eligible, count)


def test_a_hand_over_needs_no_ranking_and_an_event_takes_one_inverse():
    weights = []
    for kind in FirstUnit, FirstUnitAfterRanking:
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
        with mock.patch.object(regression, "inverse", wraps=regression.inverse) as inverse:
            list(run(network, GenerateAndTest(kind(0.9), every=5, share=0.2), torch.randn(10, 16, 4)))
        assert inverse.call_count == 2
        weights.append(network.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
