"""Where mergers stop, what they measure and what they report."""

import copy
import math

import numpy as np
import pytest
import torch
from models import mlp
from torch import nn

from regrow.errors import InputError, SettingWarning
from regrow.merging import Grouped, LeastSquares, Merger, Pairwise, WeightNorm, merge_units
from regrow.merging.applying import Merging
from regrow.merging.calibration import measure
from regrow.merging.merger import Hidden, Limit, Plan
from regrow.merging.model import groups_of
from regrow.merging.moments import Moments, Sample
from regrow.merging.validation import validated_plan

BY_ANGLE = pytest.mark.parametrize("kind", [Grouped, Pairwise])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fan(degrees, norms=None):
    """Units whose activation vectors lie in a plane, at these angles. Each is louder than the one before."""
    norms = 1 + np.arange(len(degrees)) / 100 if norms is None else np.array(norms)
    h = norms * np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    return Hidden(np.zeros(len(degrees)), h.T @ h, np.eye(len(degrees)), has_bias=True)


def plan_of(merger, layer):
    return merger.plan(layer, merger.limit(layer, 0, len(layer)))


@BY_ANGLE
@pytest.mark.parametrize(
    ("settings", "degrees", "kept"),
    [
        ({"angle": 20.3, "budget": 0}, [0, 20.2, 90, 110.4], [1, 2, 3]),
        ({"angle": 180}, [0, 180], [1]),
        ({"angle": 0}, [0, 0, 1], [1, 2]),
        ({"angle": 5}, [0, 178], [0, 1]),
        ({"angle": 5, "opposite": True}, [0, 178], [1]),
        ({"budget": 100}, [0, 44.9, 120, 165.1], [1, 2, 3]),
        ({"widths": [1]}, [0, 179.9], [1]),
        ({"budget": 1e-5}, [0, 0.05, 90, 90.45], [1, 2, 3]),
        ({"budget": 5e-5}, [0, 0.45, 90, 90.95], [1, 2, 3]),
        ({"budget": 0}, [0, 10], [0, 1]),
        ({"angle": 20}, [0, 10, 11], [2]),
    ],
)
def test_units_merge_within_the_angle(kind, settings, degrees, kept):
    assert plan_of(kind(keep=0, **settings), fan(degrees)).kept.tolist() == kept


@BY_ANGLE
@pytest.mark.parametrize(("opposite", "angle", "factor"), [(False, 170, 0.25), (True, 170, -0.25), (True, 10, 0.25)])
def test_the_factor_is_negative_only_if_opposite_units_are_asked_for(kind, opposite, angle, factor):
    plan = plan_of(kind(widths=[1], opposite=opposite), fan([0, angle], norms=[0.1, 0.4]))
    assert plan.coefficients.tolist() == [[pytest.approx(factor)]]


@BY_ANGLE
@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_may_take_a_cosine_past_1(kind, sign):
    covariance = np.array([[1, sign * (1 + 1e-15)], [sign * (1 + 1e-15), 1]])
    assert plan_of(kind(widths=[1]), Hidden(np.zeros(2), covariance, np.eye(2), has_bias=True)).kept.tolist() == [0]


@BY_ANGLE
@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_a_merge_that_is_exact_but_for_rounding_is_free_at_any_scale(kind, size):
    layer = fan([0, 1e-5, 90, 90.2], norms=size * np.array([1, 2, 1, 2]))
    assert plan_of(kind(budget=0), layer).kept.tolist() == [1, 2, 3]


@BY_ANGLE
@pytest.mark.parametrize(("width", "silent_kept"), [(2, 0), (3, 1), (4, 2)])
def test_silent_units_go_first_and_only_as_far_as_the_width_asks(kind, width, silent_kept):
    plan = plan_of(kind(widths=[width]), fan([0, 0, 0, 1, 0], norms=[0, 0, 0, 1, 2]))
    assert plan.kept.tolist() == [*range(3 - silent_kept, 5)]
    assert not plan.coefficients.any()


@pytest.mark.parametrize(
    ("settings", "first_width", "expected"),
    [
        ({"budget": 0.5}, 41, (10, 5, False)),
        ({"epsilon": 3, "keep": 0.07}, 100, (30, 7, False)),
        ({"epsilon": 0}, 10, (0, 2, False)),
        ({"keep": 0}, 10, (0.02, 1, False)),
        ({"budget": 0, "keep": 1}, 50, (0, 10, False)),
        ({"widths": [1, 4], "keep": 0.9}, 10, (math.inf, 4, True)),
    ],
)
def test_the_limit_of_a_layer_of_10_units_with_a_variance_of_20(settings, first_width, expected):
    layer = Hidden(np.ones(10), 2 * np.eye(10), np.eye(10), has_bias=True)
    assert Grouped(**settings).limit(layer, 1, first_width) == pytest.approx(expected, abs=1e-9)


def test_only_a_merger_that_nothing_else_stops_has_a_budget():
    mergers = Grouped(), Grouped(angle=1), Grouped(epsilon=1), LeastSquares(widths=[1])
    assert [merger.budgeted for merger in mergers] == [True, False, False, False]
    assert LeastSquares().budget == pytest.approx(Grouped().budget / 10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Grouped(angle=180.5), "at most 180"),
        (lambda: Grouped(angle=5, widths=[2]), "combined with widths"),
        (lambda: WeightNorm(None), "Give it widths"),
        (lambda: merge_units(mlp(), [torch.ones(2, 6)], Grouped(widths=[2])), "one for each of: 0, 3"),
        (lambda: merge_units(mlp(), []), "no batches"),
    ],
)
def test_what_cannot_work_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


class Truncate(Merger):
    def plan(self, layer, limit):
        assert not limit.forced, "With a budget, a merger keeps its own bounds, such as the widest angle."
        kept, removed = np.split(np.arange(len(layer)), [limit.fewest])
        return Plan(kept, removed, np.zeros((len(removed), len(kept))), centred=False)


@pytest.mark.parametrize(
    ("records", "error", "removed"),
    [(100, 200, 100), (100, 199, 97), (300, 134, 100), (300, 133, 97), (100, 0.7, 0), (100, 7, 3), (7, 1e4, 100)],
)
def test_no_more_units_go_than_pass_on_held_out_records_with_a_margin(records, error, removed):
    """Each unit costs 1 there, and nothing on the other records. With n of them, n / (n + 100) of the limit is left."""
    layer = Hidden(np.zeros(101), np.eye(101) / 4, np.eye(101), has_bias=True)
    sample = Sample(layer.mean, layer.covariance, 4 * records, Sample(layer.mean, np.eye(101), records))
    assert len(validated_plan(Truncate(), layer, sample, Limit(error, 1, False)).removed) == removed


def test_a_trial_counts_a_shift_in_the_held_out_mean():
    layer, mean = Hidden(np.zeros(2), np.eye(2), np.eye(2), has_bias=True), np.array([0, 1.0])
    sample = Sample(layer.mean, layer.covariance, 400, Sample(mean, np.eye(2), 100))
    plans = [validated_plan(Truncate(), layer, sample, Limit(error, 1, False)) for error in (3.9, 4.1)]
    assert [len(plan.removed) for plan in plans] == [0, 1]


def test_six_held_out_records_are_too_few():
    layer = fan([0, 0])
    sample = Sample(layer.mean, layer.covariance, 24, Sample(layer.mean, layer.covariance, 6))
    with pytest.warns(SettingWarning, match="24 records are too few"):
        assert validated_plan(Truncate(), layer, sample, Limit(1e9, 1, False)).kept.tolist() == [0, 1]
    assert validated_plan(Truncate(), layer, sample._replace(held_out=None), Limit(0, 1, False)).kept.tolist() == [0]


def test_a_constant_unit_has_no_variance_at_all_and_half_precision_loses_nothing():
    h, moments = torch.randn(300, 2).bfloat16(), Moments()
    h[:, 0] = 0.3
    moments.add(h[:5], torch.zeros(5, dtype=torch.bool))
    with torch.autocast("cpu"):
        moments.add(h)
    _, covariance, records, held_out = moments.statistics()
    assert (covariance[0].tolist(), records, held_out) == ([0, 0], 300, None)
    assert covariance[1, 1] == pytest.approx(h[:, 1].double().var(correction=0).item(), rel=1e-5)


def test_the_moments_of_two_processes_are_those_of_all_their_records(monkeypatch):
    ours, theirs = torch.randn(12, 3).double(), torch.randn(20, 3).double() + 5
    pairs = [(ours, theirs)]
    pairs.append(tuple(h[torch.arange(1, len(h) + 1) * (5**0.5 - 1) / 2 % 1 < 0.25] for h in (ours, theirs)))
    sent = []
    for own, other in pairs:
        total = len(own) + len(other)
        deviations = other - torch.cat([own, other]).mean(0)
        sent += [len(other), other.sum(0) / total, deviations.T @ deviations / total]
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: tensor.add_(sent.pop(0)))
    (moments := Moments(hold_out=True)).add(ours)
    whole = moments.statistics(distributed=True)
    for sample, h in zip((whole, whole.held_out), map(torch.cat, pairs), strict=True):
        assert sample.records == len(h)
        np.testing.assert_allclose(sample.mean, h.mean(0))
        np.testing.assert_allclose(sample.covariance, h.T.cov(correction=0))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("merger", [LeastSquares(widths=[3]), Pairwise(widths=[3], centred=True), WeightNorm([3])])
def test_the_report_has_the_measured_change(merger, bias):
    network, x = nn.Sequential(nn.Linear(4, 6), nn.Sigmoid(), nn.Linear(6, 2, bias)), torch.randn(50, 4)
    before = network(x).detach()
    [report] = merge_units(network, iter(x.split(20)), merger)
    change = network(x).detach() - before
    error = change.square().sum(1).mean().item()
    variance = before.var(0, correction=0).sum().item()
    assert report[1:] == pytest.approx((6, 3, error / 6, error / variance), rel=1e-3)
    assert (change.mean(0).abs().max() < 1e-6) == (bias and not isinstance(merger, WeightNorm))


def test_without_a_bias_least_squares_fits_no_constant():
    network, x = nn.Sequential(nn.Linear(4, 6), nn.Sigmoid(), nn.Linear(6, 2, False)).double(), torch.randn(50, 4)
    before = network(x := x.double()).detach()
    merge_units(network, [x], LeastSquares(widths=[3]))
    torch.testing.assert_close(network[2].weight.T, torch.linalg.lstsq(network[:2](x), before)[0], rtol=0, atol=1e-4)


def test_the_baseline_deletes_the_units_of_smallest_outgoing_norm_and_mends_nothing():
    network = nn.Sequential(nn.Linear(4, 5), nn.Sigmoid(), nn.Linear(5, 1))
    network[2].weight.data[0], bias = torch.tensor([-5.0, 1, 4, -2, 3]), network[2].bias.item()
    merge_units(network, [torch.randn(8, 4)], WeightNorm([3]))
    assert (network[2].weight.tolist(), network[2].bias.item()) == ([[-5, 4, 3]], bias)


@pytest.mark.parametrize(("activation", "error"), [(nn.Sigmoid(), math.inf), (nn.Threshold(9, 0), 0)], ids=type)
def test_a_change_to_a_layer_that_does_not_vary_has_no_finite_share(activation, error):
    network = nn.Sequential(nn.Linear(4, 5), activation, nn.Linear(5, 2))
    [report] = merge_units(network, [torch.ones(1, 4)], WeightNorm([3]))
    assert (report.after, report.relative_error) == (3, error)


def test_a_diverged_layer_is_left_and_the_one_before_it_is_merged():
    network = mlp()
    network[6].weight.data[0, 0] = torch.nan
    first, second = merge_units(network, [torch.randn(20, 6)], WeightNorm([4, 4]))
    assert (first.after, second[:3], np.isnan(second[3:]).all()) == (4, ("3", 10, 10), True)


def test_a_layer_that_no_given_optimizer_trains_is_left():
    optimizer = torch.optim.SGD((network := mlp())[3:].parameters())
    reports = merge_units(network, [torch.randn(20, 6)], WeightNorm([4]), optimizers=[optimizer])
    assert [report.layer for report in reports] == ["3"]


def test_an_average_is_refitted_on_its_own_activations():
    network, x = mlp(nn.Tanh, sizes=(6, 5)).double(), torch.randn(40, 6).double()
    average = copy.deepcopy(network)
    average[0].weight.data += torch.randn(5, 6) / 4
    before = average(x).detach()
    merge_units(network, iter(x.split(10)), LeastSquares(widths=[3]), averages=average)
    design = nn.functional.pad(average[:2](x), (0, 1), value=1)
    assert torch.equal(average[0].bias, network[0].bias)
    torch.testing.assert_close(average(x), design @ torch.linalg.lstsq(design, before)[0], rtol=0, atol=1e-4)


class Forked(nn.Sequential):
    def forward(self, x):
        return torch.cat([self[1](h := self[0](x).sigmoid()), self[2](h)], 1)


@pytest.mark.parametrize("bias", [True, False])
def test_each_reader_gets_its_own_part_of_the_refit(bias):
    network, x = Forked(nn.Linear(4, 5), nn.Linear(5, 2), nn.Linear(5, 3, bias)).double(), torch.randn(40, 4).double()
    before, offset = network(x).detach(), nn.functional.pad(network[1].bias.detach(), (0, 3))
    merge_units(network, [x], LeastSquares(widths=[3]))
    design = nn.functional.pad(network[0](x).sigmoid(), (0, int(bias)), value=1)
    expected = design @ torch.linalg.lstsq(design, before - offset)[0] + offset
    torch.testing.assert_close(network(x), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("others", "mask_shape"), [({"decoder_input_ids": 0}, (8, 5)), ({}, (8, 4))])
def test_a_mask_of_other_tokens_is_ignored(others, mask_shape):
    x = torch.randn(8, 5, 6)
    batch = {"x": x, "attention_mask": torch.zeros(mask_shape)} | others
    merger = LeastSquares(widths=[4, 4])
    reports = merge_units(mlp(), [batch], merger, forward=lambda model, batch: model(batch["x"]))
    assert reports == merge_units(mlp(), [x], merger)


def test_single_examples_and_empty_batches_count_as_their_rows():
    x, merger = torch.randn(12, 6), Pairwise(widths=[4])
    [apart], [together] = (merge_units(mlp(sizes=(6, 9)), data, merger) for data in ([x[:2], x[:0], *x[2:]], [x]))
    assert apart[1:] == pytest.approx(together[1:], rel=1e-3)


def test_the_default_merges_twins_on_one_batch_of_many_examples():
    network = mlp(nn.Tanh, sizes=(6, 5))
    network[0].weight.data[1], network[0].bias.data[1] = network[0].weight[0], network[0].bias[0]
    assert merge_units(network, [torch.randn(100, 6)])[0].after == 4


def test_a_stream_of_batches_is_not_held_in_memory():
    seen = []

    def stream():
        for place in range(3):
            seen.append(place)
            yield torch.randn(4, 6)

    merge_units(mlp(), stream(), WeightNorm([4, 4]), forward=lambda model, x: (seen.append("run"), model(x))[1])
    assert seen[-5:] == ["run", 1, "run", 2, "run"]


def test_a_later_merge_keeps_a_share_of_the_first_width_and_names_the_units_in_order():
    network, x, merger, heard = mlp(nn.Tanh, sizes=(6, 10)), torch.randn(400, 6), LeastSquares(100), {}
    biases, groups = network[0].bias.tolist(), groups_of(network, x, merger)
    statistics = measure(network, groups, [x])
    Merging(groups, merger, first_widths={"0": 40}, on_merge=heard.__setitem__).merge(statistics)
    assert (statistics["0"].held_out.records, network[0].out_features) == (pytest.approx(100, abs=2), 4)
    assert heard == {"0": tuple(unit for unit, bias in enumerate(biases) if bias not in network[0].bias.tolist())}
