"""The Decorrelator and its estimators, on correlations that are set by hand."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from helpers import plain_loop
from models import batches, mlp

from regrow.callbacks import Decorrelator, GenerateAndTest, Reinitializer, WeightPruner
from regrow.criteria import Magnitude
from regrow.errors import InputError
from regrow.estimators import AllPairs, RandomPairs
from regrow.ops import random
from regrow.optimizers import Decorrelated
from regrow.views import Needs

CPU = torch.device("cpu")


def layer(count, seeds=1):
    return SimpleNamespace(name="a", draw_name="a", count=count, seeds=tuple(range(seeds)))


def trained(decorrelator, steps, every=100):
    replacer = GenerateAndTest(Magnitude(), every=every, layers="0", seed=0)
    plain_loop(mlp(), [replacer, decorrelator], batches(count=8 * steps), epochs=1)
    return replacer, decorrelator.state["0"]


@pytest.mark.parametrize("estimator", [AllPairs(0.5), RandomPairs(45, 100, 0.5)], ids=type)
def test_a_replaced_unit_loses_its_correlations_and_statistics_and_the_others_keep_theirs(estimator):
    _, undisturbed = trained(Decorrelator(estimator, seed=0), steps=3)
    replacer, state = trained(Decorrelator(estimator, seed=0), steps=3, every=3)
    new = replacer.state["born"]["0"][0] == 3
    involved = new[state["pairs"][0]].any(dim=1) if "pairs" in state else new | new[:, None]
    assert new.sum() == 2
    for name, cleared in {"r": involved, "mass": new, "mean": new, "variance": new}.items():
        assert undisturbed[name][0, cleared].any()
        assert torch.equal(state[name][0], undisturbed[name][0].masked_fill(cleared, 0))


def test_each_seed_forgets_its_own_units():
    state = {"r": torch.ones(2, 2), "pairs": torch.tensor([[[0, 1], [1, 2]], [[0, 2], [0, 1]]])}
    RandomPairs().forget(state, torch.tensor([[True, False, False], [False, False, True]]))
    assert state["r"].tolist() == [[0, 1], [0, 1]]


def test_a_pair_is_correlated_above_the_threshold_with_either_sign():
    r = torch.tensor([[1, 0.5, -0.75], [0.5, 1, 0.75], [-0.75, 0.75, 1]])
    pairs = torch.tensor([[0, 1], [0, 2], [1, 2]])
    states = {"r": torch.stack([0 * r, r])}, {"r": torch.stack([0 * r, r])[:, *pairs.T], "pairs": pairs.expand(2, 3, 2)}
    for kind, state in zip((AllPairs, RandomPairs), states, strict=True):
        assert kind(threshold=0.5).correlated(state).tolist() == [[1, 0, 2], [1, 1, 2]]


def expected_offer(utility, mature, pairs, count, quota, extra):
    """Shah 2023, Alg. 3, among the mature units. `pairs` are in the order of their visit."""
    ranked = sorted((unit for unit in range(len(utility)) if mature[unit]), key=lambda unit: (utility[unit], unit))
    quota = quota if extra else min(quota, count)
    useless, removed, spared = ranked[: count if extra else count - quota], [], []
    for pair in pairs:
        if all(unit in ranked and unit not in useless + removed for unit in pair) and len(removed) < quota:
            lower, higher = sorted(pair, key=ranked.index)
            if lower not in spared:
                removed.append(lower)
                spared.append(higher)
    rest = [unit for unit in ranked if unit not in useless + removed + spared] + sorted(set(spared) - set(removed))
    return sorted(useless + removed + ([] if extra else rest[: count - len(useless + removed)]))


@pytest.mark.parametrize("extra", [False, True])
@pytest.mark.parametrize(
    ("share", "quota", "count"), [(0.05, 1, 3), (0.3, 3, 2), (0.25, 3, 5), (0.21, 2, 5), (0.5, 5, 7)]
)
def test_the_offer_equals_a_visit_of_each_seeds_pairs_in_turn(share, quota, count, extra):
    units, generator = layer(10, seeds=20), torch.Generator().manual_seed(0)
    utility, mature = torch.randint(6, (20, 10), generator=generator), torch.rand(20, 10, generator=generator) < 0.8
    linked = (torch.rand(20, 10, 10, generator=generator) < 0.25).triu(1)
    linked[-1] = False
    decorrelator = Decorrelator(AllPairs(), share, extra)
    decorrelator.state = {"a": {"r": (linked | linked.mT).float()}}
    offered, most = decorrelator.offer(units, utility.float().masked_fill(~mature, torch.inf), mature, count, 7, 2)
    assert most == count + quota * extra
    for seed, key in enumerate(random.keys(units.seeds, "order of the pairs of a at 7")):
        draws = random.at(key, torch.arange(100)).view(10, 10).tolist()
        pairs = sorted(linked[seed].nonzero().tolist(), key=lambda pair: draws[pair[0]][pair[1]])
        expected = expected_offer(utility[seed].tolist(), mature[seed].tolist(), pairs, count, quota, extra)
        assert offered[seed].nonzero()[:, 0].tolist() == expected


def test_a_decorrelator_that_has_stopped_asks_for_nothing_and_learns_nothing():
    decorrelator = Decorrelator(RandomPairs(5, every=3), stop=2, seed=0)
    assert [decorrelator.needs(step) for step in (2, 3)] == [Needs.INPUTS, Needs.NOTHING]
    assert [decorrelator.next_event(step) for step in (1, 2)] == [3, None]
    for stop, every in (2, 2), (3, 3), (0, 1):
        _, state = trained(Decorrelator(RandomPairs(5, every, 0.5, 0.99), stop=stop, seed=0), steps=4)
        assert state["mass"].unique().tolist() == [1 - 0.5**stop]
        assert torch.equal(state["pairs"], RandomPairs(5).initial(first_layer(), CPU)["pairs"])


def first_layer(seed=0):
    return SimpleNamespace(draw_name="0", count=10, seeds=(seed,))


@pytest.mark.parametrize(("steps", "stop", "drawn_again"), [(2, None, False), (3, None, True), (3, 3, True)])
def test_pairs_are_drawn_again_after_each_period_from_the_decorrelators_own_seed(steps, stop, drawn_again):
    estimator = RandomPairs(5, every=2)
    _, state = trained(Decorrelator(estimator, stop=stop, seed=4), steps)
    expected = estimator.initial(first_layer(4), CPU)
    first = expected["pairs"].clone()
    if drawn_again:
        estimator.refresh(expected, first_layer(4), 2)
    assert torch.equal(state["pairs"], expected["pairs"])
    assert torch.equal(state["pairs"], first) != drawn_again


def test_the_next_draw_is_at_the_next_multiple_of_the_period():
    assert [RandomPairs(every=10).next_event(step) for step in (0, 9, 10, 25)] == [10, 10, 20, 30]


@pytest.mark.parametrize("count", [2, 5, 6])
def test_as_many_pairs_as_there_are_is_each_pair_once(count):
    pairs = [list(pair) for pair in itertools.combinations(range(count), 2)]
    (estimator := RandomPairs(len(pairs))).check(layer(count))
    assert sorted(estimator.initial(layer(count), CPU)["pairs"][0].tolist()) == pairs
    with pytest.raises(InputError, match=f"more than the {len(pairs)} pairs"):
        RandomPairs(len(pairs) + 1).check(layer(count))


@pytest.mark.parametrize(("estimator", "widest", "seeds"), [(AllPairs(), 2**13, 2), (RandomPairs(), 2**16, 1)])
def test_a_layer_too_wide_to_track_is_refused(estimator, widest, seeds):
    estimator.check(layer(widest, seeds))
    with pytest.raises(InputError, match="Use fewer"):
        estimator.check(layer(widest + 1, seeds))


def test_a_run_checks_its_layers_and_needs_something_that_replaces():
    with pytest.raises(InputError, match="more than the 45 pairs"):
        trained(Decorrelator(RandomPairs(46)), steps=1)
    for other in WeightPruner(Magnitude(), 1), Reinitializer(), Decorrelated():
        with pytest.raises(InputError, match="needs one GenerateAndTest"):
            plain_loop(mlp(), [other, Decorrelator(AllPairs())], batches(), epochs=1)


def test_the_defaults_are_the_thesiss():
    ideal, sampled, decorrelator = AllPairs(), RandomPairs(), Decorrelator(AllPairs())
    assert (ideal.decay, ideal.threshold) == (sampled.decay, sampled.threshold) == (0.999, 0.85)
    assert (sampled.pairs, sampled.every, decorrelator.share, decorrelator.extra) == (25, 5000, 0.05, False)
