"""These run when REGROW_DATA_DIR is set."""

import numpy as np
import pytest
import torch

from regrow.data.classification import Thyroid
from regrow.data.mnist import EvenOdd, load_digits


@pytest.fixture
def regrow(regrow, real_data):
    regrow.data_dir = real_data
    return regrow


def test_the_inputs_are_bilinear_halves_with_the_known_statistics(real_data):
    images, labels = load_digits(real_data)[:2]
    halves = torch.nn.functional.interpolate(images[:, None] / 255, 14, mode="bilinear").flatten(1)
    np.testing.assert_allclose([halves.mean(), halves.std()], [0.1307, 0.2801], atol=1e-4)
    data = EvenOdd(real_data).train
    np.testing.assert_allclose(data[torch.arange(500)], (halves[:500] - halves.mean()) / halves.std(), atol=1e-4)
    assert torch.equal(data.labels == 1, labels % 2 == 1)


def test_trained_networks_are_accurate_and_criteria_beat_chance(regrow):
    line = "task=mnist_prune runs=2 task.epochs=5 steps=1e5 schedule.every=1000 callbacks.pruner.amount=30"
    settings = {"random": "", "magnitude": "", "signed": "pruner.decay=0.9999 pruner.curvature=8"}  # A fast schedule's.
    runs = {name: regrow.result(f"{line} pruner={name} {more}").metrics for name, more in settings.items()}
    assert runs["random"].groupby("seed").test_error_pct.first().max() < 4
    last = {name: metrics.groupby("seed").test_rmse.last().mean() for name, metrics in runs.items()}
    assert last["signed"] < last["magnitude"] < last["random"] - 0.1


def test_the_first_permuted_task_is_learnt(regrow):
    assert 90 < regrow.result("task=permuted_mnist task.tasks=1 runs=1").metrics.accuracy_pct.item() < 95


def test_thyroid_has_its_published_majority_class(real_data):
    assert (Thyroid(real_data).test[1] == 2).double().mean() == pytest.approx(0.927, abs=5e-4)
