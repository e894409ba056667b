import copy
import itertools
import math

import numpy as np
import pytest
import scipy.sparse.csgraph
import torch
from helpers import fit
from lightning.pytorch.callbacks import ModelCheckpoint
from models import Plain, batches, mlp, transformer
from torch import nn

from regrow.callbacks import BCAP
from regrow.errors import InputError, SettingWarning
from regrow.merging import Grouped, LeastSquares, Pairwise, WeightNorm, merge_units
from regrow.merging.merger import Hidden
from regrow.merging.moments import Moments
from regrow.models import load
from regrow.ops import regression

MERGERS = [Grouped, Pairwise, LeastSquares]


def activations(seed, units=14, records=200):
    rng = np.random.default_rng(seed)
    return np.maximum(rng.normal(size=(records, 3)) @ rng.normal(size=(3, units)) + 0.3, 0), rng.normal(size=(4, units))


def merged(merger, h, w):
    layer = Hidden(h.mean(0), np.cov(h.T, bias=True), w, True)
    plan = merger.plan(layer, merger.limit(layer, 0, len(layer)))
    gain, shift, error = plan.changes(layer)
    outputs = h[:, plan.kept] @ (w[:, plan.kept] + gain).T + shift
    assert error == pytest.approx(np.square(outputs - h @ w.T).sum(1).mean(), 1e-9, 1e-9)
    return plan.kept.tolist(), outputs


def direct_bcap(h, w, epsilon, exact):
    """BCAP (Brantley 2016) on the activation vectors themselves."""
    norms, units = np.linalg.norm(h, axis=0), h.shape[1]
    angles = np.degrees(np.arccos(np.clip(h.T @ h / np.outer(norms, norms), -1, 1)))

    def fold(weights, keeper, unit):
        weights[:, keeper] += norms[unit] / norms[keeper] * weights[:, unit]
        weights[:, unit] = 0

    def within(weights):
        return np.square(h @ (weights - w).T).sum(1).mean() / units <= epsilon

    best = w.copy()
    if exact:
        for i, j in sorted(itertools.combinations(range(units), 2), key=angles.__getitem__):
            if angles[i, j] <= 45 and best[:, i].any() and best[:, j].any():
                fold(trial := best.copy(), *sorted((i, j), key=lambda unit: -norms[unit]))
                if not within(trial):
                    break
                best = trial
    for angle in [] if exact else np.arange(0.5, 45.1, 0.5):
        trial, groups = w.copy(), scipy.sparse.csgraph.connected_components(angles <= angle)[1]
        for unit in range(units):
            if (keeper := max(np.flatnonzero(groups == groups[unit]), key=norms.__getitem__)) != unit:
                fold(trial, keeper, unit)
        best = trial if within(trial) else best
    return np.flatnonzero(best.any(0)).tolist(), h @ best.T


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("epsilon", [0.003, 0.1, 100])
@pytest.mark.parametrize("kind", [Grouped, Pairwise])
def test_bcap_equals_a_direct_implementation(seed, epsilon, kind):
    h, w = activations(seed)
    kept, outputs = merged(kind(epsilon=epsilon, keep=0), h, w)
    expected_kept, expected = direct_bcap(h, w, epsilon, kind is Pairwise)
    assert sorted(kept) == expected_kept
    np.testing.assert_allclose(outputs, expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_least_squares_equals_greedy_refitting(seed, monkeypatch):
    monkeypatch.setattr(regression, "_BLOCK", 4)
    h, w = activations(seed)

    def refit(units):
        design = np.column_stack([h[:, units], np.ones(len(h))])
        return design @ np.linalg.lstsq(design, h @ w.T)[0]

    expected = list(range(14))
    while len(expected) > 4:
        expected.remove(min(expected, key=lambda i: np.square(refit([j for j in expected if j != i]) - h @ w.T).sum()))
    kept, outputs = merged(LeastSquares(widths=[4]), h, w)
    assert kept == expected
    np.testing.assert_allclose(outputs, refit(expected), atol=1e-4)


@pytest.mark.parametrize("kind", MERGERS)
@pytest.mark.parametrize("budget", [1e-3, 3e-2])
def test_the_budget_is_relative_and_is_kept(kind, budget):
    h, w = activations(0, 60)
    kept, outputs = merged(kind(budget=budget), h, w)
    assert len(kept) < 60
    assert np.square(outputs - h @ w.T).sum(1).mean() <= budget * (h @ w.T).var(0).sum()
    assert merged(kind(budget=budget), h * 100, w * 7)[0] == kept


@pytest.mark.parametrize("kind", [*MERGERS, WeightNorm])
def test_given_widths_are_met_at_any_depth(kind):
    network = mlp(sizes=(6, 20, 20, 20, 20), dropout=0.5)
    reports = merge_units(network, batches(), kind(widths=[3, 19, 1, 25]))
    assert [report.after for report in reports] == [layer.out_features for layer in network[:-1:3]] == [3, 19, 1, 20]
    assert network.training
    assert network(torch.zeros(2, 6)).shape == (2, 3)


def test_streamed_moments_equal_those_of_all_the_data():
    h, moments = torch.randn(1000, 300, generator=torch.Generator().manual_seed(0)) + 1000, Moments()
    for part in h.split(64):
        moments.add(part)
    mean, covariance, *_ = moments.statistics()
    np.testing.assert_allclose(mean, h.double().mean(0), 1e-9)
    np.testing.assert_allclose(covariance, h.double().T.cov(correction=0), atol=1e-6)


def test_the_records_that_are_not_held_out_have_their_own_moments():
    h, moments = torch.randn(40, 3, 5, dtype=torch.float64) + 2, Moments(hold_out=True)
    for part in h.split(7):
        moments.add(part)
    rest = h[torch.arange(1, 41) * (5**0.5 - 1) / 2 % 1 >= 0.25].flatten(0, 1)
    mean, covariance, records, _ = (whole := moments.statistics()).without(whole.held_out)
    assert records == len(rest) == 87
    np.testing.assert_allclose(mean, rest.mean(0))
    np.testing.assert_allclose(covariance, rest.T.cov(correction=0))


@pytest.mark.parametrize("kind", MERGERS)
@pytest.mark.parametrize("rows", [32, 64, 200, 4000])
@pytest.mark.parametrize(("inputs", "budget"), [(30, 1e-4), (3, 1e-3), (6, 3e-2)])
def test_the_budget_holds_on_new_data(kind, rows, inputs, budget):
    torch.manual_seed(rows)
    network, x = nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 20)), torch.randn(20000, inputs)
    expected = network(x)
    [report] = merge_units(network, [torch.randn(rows, inputs)], kind(budget=budget))
    assert (network(x) - expected).square().mean(0).sum() <= 1.25 * budget * expected.var(0).sum()
    assert report.after < 128 or inputs == 30 or rows < 4000


def test_padding_counts_for_nothing():
    x, mask = torch.randn(40, 5, 6), torch.arange(5).expand(40, 5) < 3
    padded = {"x": x.where(mask[..., None], 9.0), "attention_mask": mask.long()}
    merge_units(first := mlp(), [padded], LeastSquares(0.1), forward=lambda model, batch: model(batch["x"]))
    merge_units(second := mlp(), [x[:, :3]], LeastSquares(0.1))
    assert second[0].out_features < 10
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_a_budget_that_cannot_be_checked_merges_nothing():
    with pytest.warns(SettingWarning, match="8 records are too few"):
        assert [report.after for report in merge_units(mlp(), [torch.randn(8, 6)], LeastSquares())] == [10, 10]


def redundant(activation, factor):
    """In both layers, unit 1 has `factor` times the sums of unit 0."""
    network = mlp(activation, dropout=0.3).eval()
    for layer in network[0], network[3]:
        layer.bias.data.abs_()
        layer.weight.data[1], layer.bias.data[1] = factor * layer.weight[0], factor * layer.bias[0]
    return network


@pytest.mark.parametrize("kind", MERGERS)
@pytest.mark.parametrize(
    ("activation", "factor", "options"),
    [
        (nn.GELU, 1, {}),
        (nn.ReLU, 3.5, {}),
        (nn.ReLU, 0, {}),
        (nn.Tanh, -1, {"opposite": True}),
        (nn.Sigmoid, -1, {"opposite": True, "centred": True}),
        (nn.Sigmoid, 0, {"centred": True}),
    ],
    ids=["duplicate", "scaled", "dead", "opposite", "complement", "constant"],
)
def test_redundant_units_merge_without_a_change(kind, activation, factor, options):
    network, x = redundant(activation, factor), torch.randn(50, 6)
    expected = network(x)
    reports = merge_units(network, batches(count=512), kind(widths=[9, 9], **({} if kind is LeastSquares else options)))
    assert all(report.relative_error < 1e-6 for report in reports)
    torch.testing.assert_close(network(x), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", MERGERS)
def test_defaults_take_the_free_merges(kind):
    assert all(report.after < 10 for report in merge_units(redundant(nn.ReLU, 2), batches(count=512), kind()))


@pytest.mark.parametrize("kind", MERGERS)
def test_defaults_never_collapse_a_layer(kind):
    """Fresh sigmoid units on one input are all alike. The settings of Brantley 2016 leave one."""
    widths = []
    for merger in kind(), kind(epsilon=0.01, keep=0):
        model = Plain(mlp(nn.Sigmoid, sizes=(1, 100)))
        fit(model, BCAP(merger, every=1), data=batches((1,)), max_epochs=6)
        widths.append(model.network[0].out_features)
    assert widths[0] >= 10
    assert widths[1] == 1


def test_the_optimizer_keeps_the_live_parameters_and_their_moments():
    network = mlp(lambda: nn.Sequential(nn.BatchNorm1d(10), nn.PReLU(10)))
    optimizer = torch.optim.Adam(
        [{"params": network[:3].parameters()}, {"params": network[3:].parameters(), "lr": 0.1}]
    )
    loss = network(torch.randn(8, 6)).square().sum()
    loss.backward()
    optimizer.step()
    old = copy.deepcopy((network, optimizer.state[network[3].weight]))
    merge_units(network, batches(), LeastSquares(widths=[7, 4]), optimizers=[optimizer])
    live = list(map(id, network.parameters()))
    assert [id(p) for group in optimizer.param_groups for p in group["params"]] == live
    assert sorted(map(id, optimizer.state)) == sorted(live)
    first, second = (
        torch.isin(old[0][n].weight[:, 0] if n == 0 else old[0][4][0].running_mean, now)
        for n, now in [(0, network[0].weight[:, 0]), (3, network[4][0].running_mean)]
    )
    assert torch.equal(optimizer.state[network[3].weight]["exp_avg_sq"], old[1]["exp_avg_sq"][second][:, first])
    network(torch.randn(8, 6)).sum().backward()
    optimizer.step()


def test_the_schedule_goes_on_and_the_checkpoint_loads(tmp_path):
    class Scheduled(Plain):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)]

    model, callbacks = (Scheduled(mlp()), [BCAP(Pairwise(widths=[6, 5]), start=2), ModelCheckpoint(tmp_path, "last")])
    trainer = fit(model, *callbacks, data=batches(), max_epochs=4, enable_checkpointing=True)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05 * (1 + math.cos(math.pi / 2)) / 2)
    x = torch.randn(4, 6)
    assert torch.equal(load(tmp_path / "last.ckpt", Plain(mlp()))(x), model(x))
    assert [merged.after for merged in callbacks[0].merges] == [6, 5]


def test_it_merges_when_a_step_limit_ends_training():
    fit(model := Plain(transformer()), BCAP(LeastSquares(widths=[4])), data=batches((4, 6)), max_steps=6)
    assert model.network[0].linear2.in_features == 4


@pytest.mark.parametrize(
    ("network", "layers", "message"),
    [
        (mlp(lambda: nn.LayerNorm(10)), None, r"network\.0 cannot be merged: they pass through LayerNorm"),
        (mlp(lambda: nn.Softmax(1)), None, r"network\.0 cannot be merged: they pass through Softmax"),
        (mlp(), "network.6", r"network\.6 cannot be merged: it is an output layer"),
        (mlp(), "network.1", r"network\.1 matches no layer"),
        (nn.Linear(6, 3), None, "no hidden layer"),
    ],
)
def test_a_layer_that_cannot_be_merged_is_refused_by_name(network, layers, message):
    model = Plain(network)
    model.training_step = lambda batch: pytest.fail("training began")
    with pytest.raises(InputError, match=message):
        fit(model, BCAP(layers=layers), data=batches(), max_epochs=1)
