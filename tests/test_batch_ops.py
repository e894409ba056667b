"""The sums over one mini-batch, against their definitions in float64, on shapes that fill no whole tile."""

import pytest
import torch

from regrow.ops import selection
from regrow.ops.batch import FORMS, Update, column_means


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("examples", "groups", "positions", "outputs", "inputs"),
    [
        (1, 1, 1, 1, 1),
        (7, 1, 1, 13, 70),
        (300, 1, 1, 6, 500),
        (3, 1, 9, 11, 33),
        (2, 1, 700, 5, 100),
        (4, 3, 5, 2, 7),
        (4, 3, 1, 2, 7),
    ],
)
def test_an_update_by_each_examples_gradient(path, form, dtype, examples, groups, positions, outputs, inputs):
    torch.manual_seed(0)
    slopes, x = torch.randn(examples, groups, positions, outputs), torch.randn(examples, groups, positions, inputs)
    weights, trace = torch.randn(groups * outputs, inputs), torch.randn(groups * outputs, inputs, dtype=dtype)
    each = torch.einsum("egpo,egpi->egoi", slopes.double(), x.double()).flatten(1, 2) * weights
    expected = 0.9 * trace.double() + 0.3 * FORMS[form](each).sum(dim=0)
    Update(trace, 0.9, form, weights, 0.3).by_gradients(slopes, x)
    torch.testing.assert_close(trace.double(), expected, rtol=1e-4, atol=1e-6 * expected.abs().max())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(1, 1), (5, 1024), (3, 2500)])
def test_column_means(path, form, shape):
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(column_means(rows, form)[0], FORMS[form](rows.double()).mean(dim=0).float())


@pytest.mark.parametrize("count", [0, 1, 2, 17, 40])
def test_the_lowest_scores_with_ties_to_the_lower_index(path, count):
    scores = torch.randint(5, (3, 40), generator=torch.Generator().manual_seed(0)).float()
    expected = scores.argsort(dim=1, stable=True)[:, :count]
    assert torch.equal(selection.lowest(scores, count).sort().values, expected.sort().values)
