from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import fit
from reference.features import Learner

from regrow.callbacks import Decorrelator, GenerateAndTest
from regrow.criteria import Activation, Dropout, Gradient, Ideal, Random, Signed, Traced
from regrow.data.teacher import Teacher, random_features
from regrow.estimators import AllPairs, RandomPairs
from regrow.ops import random
from regrow.tasks import Synthetic
from regrow.views import View

DECAY, EVERY = 0.98, 300


def per_step(task, index, share, quota, extra):
    seed, d, m = task.seeds[index], task.features, task.inputs

    def new(purpose, count):
        return random_features(random.keys([seed], purpose), count, m)[0].numpy()

    learner = Learner(new("first features", d), task.lr, task.l2, task.normaliser[1], DECAY)
    xs = task.teacher(0, task.steps)[0][index].double()
    ys = ((xs @ task.teacher.incoming[index].double().T).sigmoid() - 0.5) @ task.teacher.outgoing[index].double()
    errors, mse, decorrelated, saved = [], [], 0, 0
    for step, (x, y) in enumerate(zip(xs.numpy(), ys.numpy(), strict=True), 1):
        errors.append(learner.step(x, y))
        if step % EVERY == 0:
            mse.append(np.mean(np.square(errors[-EVERY:])))
            key = random.keys([seed], f"order of the pairs of the learner at {step}")
            pairs = sorted(
                learner.correlated_pairs(), key=lambda p: random.at(key, torch.tensor(p[0] * d + p[1])).item()
            )
            chosen = learner.choose(share, pairs, int(saved := saved % 1 + quota), extra)
            decorrelated += learner.decorrelated
            learner.replace(chosen, new(f"new units of the learner at {step}", len(chosen)))
    return learner, mse, decorrelated


@pytest.mark.parametrize("window", [7, 129, 10_000])
@pytest.mark.parametrize(("features", "inputs", "l2"), [(10, 1, 0.0), (25, 5, 0.1), (41, 3, 0.0), (70, 35, 0.01)])
def test_a_run_equals_the_per_step_version(path, window, features, inputs, l2):
    task = Synthetic(
        [0, 5], 4 * EVERY, features, 13, inputs, lr=0.003, l2=l2, normaliser_decay=DECAY,
        variance_floor=0.1 if inputs < 10 else 0.23, log_every=EVERY, window=window,
    )  # fmt: skip
    decorrelator, replacer = (
        Decorrelator(AllPairs(DECAY), 0.1),
        GenerateAndTest(Activation(DECAY), None, EVERY, newborn="median"),
    )
    fit(task, *([decorrelator, replacer] if window == 7 else [replacer, decorrelator]))
    for index in range(2):
        learner, mse, decorrelated = per_step(task, index, 0.2, features / 10, False)
        assert learner.floored
        assert decorrelated or inputs > 10
        np.testing.assert_array_equal(task.incoming[index].T[:features], learner.incoming)
        np.testing.assert_allclose(task.history.values()[:, 0, index], mse, 1e-3)
        for ours, theirs in [
            (task.weights[index, :features], learner.w),
            (task.mean[index, :features], learner.mu),
            (task.variance[index, :features], learner.var),
            (replacer.state["criterion"]["trace"][index], learner.utility),
            (decorrelator.state["the learner"]["r"][index], learner.r),
        ]:
            np.testing.assert_allclose(ours, theirs, 1e-3, 2e-5)


def test_the_share_can_come_on_top(path):
    task = Synthetic([0], 4 * EVERY, 20, 13, 2, normaliser_decay=DECAY, log_every=EVERY)
    fit(
        task,
        GenerateAndTest(Activation(DECAY), None, EVERY, newborn="median"),
        Decorrelator(AllPairs(DECAY), 0.1, True),
    )
    learner, _, decorrelated = per_step(task, 0, 0.2, 2, True)
    assert decorrelated == 8
    np.testing.assert_array_equal(task.incoming[0].T[:20], learner.incoming)


def test_an_unused_share_on_top_replaces_nothing():
    task = Synthetic([0, 1], 100, 20)
    fit(task, GenerateAndTest(Activation(), every=100), Decorrelator(AllPairs(), extra=True))
    assert (task.born == 100).sum(1).tolist() == [4, 4]


def test_correlated_pct_counts_mature_features(path):
    task = Synthetic([1], 16_000, 12, 5, 4, maturity=9000, log_every=4000)
    learner, expected = Learner(task.incoming[0].T[:12].numpy(), 0.01, 0), []
    for step, x in enumerate(task.teacher(0, task.steps)[0][0].double().numpy(), 1):
        learner.step(x, 0)
        expected += [learner.correlated_pct(9000)] * (step % 4000 == 0)
    fit(task)
    assert np.isnan(expected[1])
    assert 0 < expected[-1] < 100
    np.testing.assert_allclose(task.history.values()[:, 1, 0], expected)


def test_the_teacher_is_standardised_or_raw(path):
    standardised, raw = (Teacher((0,), 1, 5, 10.0, choice) for choice in ("standardised", "raw"))
    x, y = raw(0, 20_000)
    np.testing.assert_allclose(y, (x @ raw.incoming.mT).sigmoid()[..., 0] * raw.outgoing, atol=1e-6)
    assert (standardised(0, 20_000)[1] / raw.outgoing).square().mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("kind", [Activation, Gradient, Ideal, Signed])
def test_fast_sums_equal_their_definitions(path, kind):
    class Defined(Traced):
        def window_sum(self, view):
            if kind is Ideal:
                return View.ablation_sum(view, self.decay)
            return View.trace_sum(view, self.decay, *kind().terms)

    replacers = [GenerateAndTest(criterion(0.99), every=300) for criterion in (kind, Defined)]
    for replacer in replacers:
        fit(Synthetic([0, 1], 700, l2=0.1), replacer)
    np.testing.assert_allclose(*(replacer.state["criterion"]["trace"] for replacer in replacers), 1e-3, 1e-6)


@pytest.mark.parametrize("criterion", [Random(), Dropout(0.1)], ids=["random", "dropout"])
def test_other_criteria_replace_the_share(path, criterion):
    fit(task := Synthetic([0, 1], 600), GenerateAndTest(criterion, every=300))
    assert (task.born == 600).sum(1).tolist() == [5, 5]


def test_random_with_all_pairs_is_ideal(path):
    tasks = [Synthetic([0, 1], 30_000, 10, inputs=2) for _ in range(3)]
    for task, estimators in zip(tasks, ([AllPairs()], [RandomPairs(45, every=10**9)], []), strict=True):
        fit(task, GenerateAndTest(Activation(), every=6000), *map(Decorrelator, estimators))
    assert torch.equal(tasks[0].incoming, tasks[1].incoming)
    assert not torch.equal(tasks[0].incoming, tasks[2].incoming)


def test_a_decorrelator_that_is_off_changes_nothing():
    tasks = [Synthetic([0, 1], 30_000, 10, inputs=2) for _ in range(3)]
    for task, stop in zip(tasks[:2], (5999, 6000), strict=True):
        fit(task, GenerateAndTest(Activation(), every=6000), Decorrelator(AllPairs(), stop=stop))
    fit(tasks[2], GenerateAndTest(Activation(), every=6000))
    assert [torch.equal(task.incoming, tasks[2].incoming) for task in tasks[:2]] == [True, False]


@pytest.mark.parametrize("features", [5, 6])
def test_resampling_keeps_correlated_pairs_and_refills_uniformly(features):
    units, estimator = (Synthetic(range(1500), features=features, teacher_features=1).units[0], RandomPairs(4, 10))
    state = estimator.initial(units, torch.device("cpu"))
    state["pairs"][:] = torch.tensor([[0, 1], [0, 2], [1, 2], [3, 4]])
    state["r"][:] = torch.tensor([0.3, -0.9, 0.84, 0.85], dtype=torch.float64)
    estimator.refresh(state, units, 10)
    assert state["r"].unique(dim=0).tolist() == [[0, -0.9, 0, 0.85]]
    assert all(len({tuple(pair) for pair in row}) == 4 for row in state["pairs"].tolist())
    counts = Counter(map(tuple, state["pairs"].flatten(0, 1).tolist()))
    assert counts.pop((0, 2)) == counts.pop((3, 4)) == 1500
    assert len(counts) == features * (features - 1) // 2 - 2
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.01


def test_a_diverged_seed_is_marked_and_leaves_the_others_alone(path):
    def run(seeds):
        task = Synthetic(seeds, 30_000, 25, lr=0.083, log_every=5000)
        fit(task, GenerateAndTest(Activation(), every=5000, newborn="median"), Decorrelator(RandomPairs()))
        return task.history.values()

    together = run(range(8))
    diverged = np.isinf(together[-1, 0])
    assert 0 < diverged.sum() < 8
    assert np.isinf(together[-1, :, diverged]).all()
    np.testing.assert_allclose(run(np.flatnonzero(~diverged).tolist()), together[..., ~diverged], 0 if path else 0.1)
