"""The table of architectures against methods in docs/models.md, cell by cell."""

import copy
from pathlib import Path

import pytest
import torch
from architectures import NAMES, build, logits
from models import same_state
from torch import nn

import regrow
from regrow import criteria
from regrow.callbacks import Decorrelator, GenerateAndTest, WeightPruner
from regrow.estimators import RandomPairs
from regrow.merging import LeastSquares, merge_units
from regrow.models import export

ROWS = [
    line.split("|")[1:-1] for line in (Path(__file__).parents[1] / "docs/models.md").read_text("utf-8").splitlines()
]
TABLE = {row[0].strip(): [cell.split()[0] for cell in row[1:]] for row in ROWS if row and row[0].strip() in NAMES}
CRITERIA = [criteria.Magnitude(), criteria.Activation(), criteria.Gradient(), criteria.Dropout(), criteria.Signed()]


def train(network, x, *callbacks, steps=2, lr=0.01):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(network.parameters(), lr)
    with regrow.attach(network, optimizer, *callbacks) if callbacks else torch.enable_grad():
        for _ in range(steps):
            optimizer.zero_grad()
            (logits(network, x) - 1).square().mean().backward()
            optimizer.step()


@pytest.mark.parametrize("criterion", [*CRITERIA, criteria.Signed(labels=False)], ids=type)
@pytest.mark.parametrize("name", NAMES)
def test_every_criterion_prunes_all_that_is_no_embedding(name, criterion):
    network, x = build(name)
    train(network, x, pruner := WeightPruner(criterion, every=2, sparsity=0.5, end=2, scope="layer"))
    tables = {id(module.weight) for module in network.modules() if isinstance(module, nn.Embedding)}
    weights = {
        key: p for key, p in network.named_parameters() if "weight" in key and p.dim() > 1 and id(p) not in tables
    }
    assert pruner.masks.keys() == weights.keys()
    assert all(int((weight == 0).sum()) == weight.numel() // 2 for weight in weights.values())
    assert TABLE[name][0] == str(len(weights))


@pytest.mark.parametrize("name", NAMES)
def test_watching_changes_no_bit(name):
    (plain, x), (watched, _) = build(name), build(name)
    train(plain, x)
    train(watched, x, WeightPruner(criteria.Signed(), 9), GenerateAndTest(criteria.Contribution(), every=9))
    assert same_state(plain, watched)


@pytest.mark.parametrize("name", NAMES)
def test_new_units_are_silent_and_export_cuts_them_out(name):
    network, x = build(name)
    replacer = GenerateAndTest(criteria.Contribution(), every=2, share=0.25)
    train(network, x, replacer, Decorrelator(RandomPairs(5)), lr=0)
    expected, fresh = logits(network.eval(), x), dict(build(name)[0].named_parameters())
    small = export(network, x)
    torch.testing.assert_close(logits(small, x), expected, rtol=1e-4, atol=1e-5)
    cut = [
        key
        for key in replacer.history.layer
        if small.get_parameter(f"{key}.weight").numel() < fresh[f"{key}.weight"].numel()
    ]
    for key in cut:
        weight, first = network.get_parameter(f"{key}.weight"), fresh[f"{key}.weight"]
        weight.data[(weight != first) & (weight != 0)] += 1
    torch.testing.assert_close(logits(network, x), expected, rtol=1e-4, atol=1e-5)
    assert TABLE[name][1:3] == [str(len(replacer.history)), str(len(cut))]


@pytest.mark.parametrize("name", NAMES)
def test_merging_narrows_every_group(name):
    network, x = build(name)
    expected = logits(network.eval(), x)
    groups = merge_units(copy.deepcopy(network), [x], LeastSquares(share=0), forward=logits)
    assert TABLE[name][3] == str(len(groups))
    merged = merge_units(network, [x], LeastSquares(widths=[each.before - 1 for each in groups]), forward=logits)
    assert all(each.after == each.before - 1 for each in merged)
    assert (logits(network, x) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("name", NAMES)
def test_the_sequential_refit_does_no_harm_where_it_is_fitted(name):
    """In the ViT, a stage ends between a reader and its residual sum."""
    errors = []
    for sequential in True, False:
        network, x = build(name)
        x = torch.randn(48, *x.shape[1:]) if x.is_floating_point() else torch.randint(1, 50, (48, 6))
        expected = logits(network.eval(), x)
        merge_units(network, [x], LeastSquares(share=0.25, sequential=sequential), forward=logits)
        errors.append((logits(network, x) - expected).norm() / expected.norm())
    assert errors[0] <= 1.2 * errors[1] + 1e-4
