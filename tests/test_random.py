import itertools
from collections import Counter

import pytest
import scipy.stats
import torch

from regrow.data.teacher import random_features
from regrow.ops import random, use_kernels

KEYS = random.keys(range(3), "test")


def test_bits_are_splitmix64():
    """The generator's published first outputs for the state 1234567."""
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [value % 2**64 for value in random.at(torch.tensor(1234567), torch.arange(1, 4)).tolist()] == expected


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.uniform(KEYS, 10**12, 999, 10.0),
        lambda: random.integers(KEYS, 5, 999, random.LARGEST_BOUND),
        *(
            lambda size=size: random.subsets(KEYS, 7, 300, size, torch.arange(60).view(3, 20))
            for size in (1, 3, 11, 19, 20)
        ),
        lambda: random.subsets(KEYS, 0, 3000, 5, torch.arange(6000).view(3, 2000)),
    ],
)
def test_both_paths_draw_the_same(draw):
    with use_kernels(False):
        defined = draw()
    assert torch.equal(draw(), defined)


def test_a_draw_depends_on_its_seed_and_position_alone(path):
    whole = random.integers(KEYS, 0, 100, 60000)
    assert torch.equal(random.integers(random.keys([1], "test"), 40, 60, 60000)[0], whole[1, 40:])
    assert not torch.equal(whole[0], whole[1])


def test_single_draws_are_uniform():
    assert scipy.stats.kstest(random.uniform(KEYS, 0, 20000, 3.0).flatten(), "uniform", (-3, 6)).pvalue > 0.01
    assert scipy.stats.chisquare(random.integers(KEYS, 0, 20000, 97).flatten().bincount()).pvalue > 0.01


@pytest.mark.parametrize("size", [1, 3, 6])
def test_subsets_are_uniform_and_without_replacement(path, size):
    members = [2, 3, 5, 7, 11, 13, 17]
    rows = random.subsets(KEYS, 0, 5000, size, torch.tensor([members] * 3)).flatten(0, 1).tolist()
    counts = Counter(tuple(sorted(row)) for row in rows)
    assert set(counts) == set(itertools.combinations(members, size))
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.01


def test_features_read_a_uniform_number_of_uniformly_chosen_inputs():
    weights = random_features(KEYS, 5000, 5).flatten(0, 1)
    used = weights != 0
    assert used.sum(1).min() == 1
    for counts in used.sum(1).bincount()[1:], used.sum(0):
        assert scipy.stats.chisquare(counts.numpy()).pvalue > 0.01
    assert scipy.stats.kstest(weights[used], "uniform", (-1, 2)).pvalue > 0.01
