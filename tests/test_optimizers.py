"""The update rules on the plasticity tasks."""

import numpy as np
import pytest
import torch
from helpers import fit
from lightning.pytorch.callbacks import ModelCheckpoint
from reference import optimizers as reference
from scipy import stats

from regrow import optimizers
from regrow.callbacks import GenerateAndTest, Reinitializer
from regrow.criteria import Activity, Adaptable, Contribution, Gradient
from regrow.data.drifting import PermutedImages
from regrow.errors import InputError
from regrow.ops import directions, noise, random
from regrow.ops.online import Descent
from regrow.ops.perceptron import Perceptron
from regrow.tasks import PermutedMnist, SlowRegression
from regrow.views import Needs

RULES = {
    "L2Init": {"strength": 0.5},
    "ShrinkAndPerturb": {"shrink": 0.3, "sigma": 0.5},
    "WeightClipping": {"bound": 0.8},
    "UPGD": {"decay": 0.9, "shrink": 0.3, "sigma": 0.5},
    "Adam": {"betas": (0.8, 0.95), "eps": 1e-3},
    "Decorrelated": {"rank": 3, "every": 20, "decay": 0.6, "max_gain": 3, "anneal": 0.7},
}


def matrices(task, index):
    return [block[index].T.double() for block in task.network.blocks(task.flat)]


def per_step(name, lr, weights, seed, l2=0.0, **settings):
    """A function that takes the reference's step, with the draws that the seed has."""
    settings = RULES.get(name, {}) | settings
    if name == "Decorrelated":
        sizes = [(w.shape[1], min(w.shape[1], settings["rank"] + 4)) for w in weights]
        keys = [random.keys([seed], f"directions of layer {n}") for n in range(len(weights))]
        bases = [directions.random_basis(key, 1, *size)[0, 0] for key, size in zip(keys, sizes, strict=True)]
        settings = settings | {"l2": l2, "bases": bases}
    rule = getattr(reference, name)(lr, **settings)

    def step(weights, activation, x, y):
        outputs, gradients, inputs = reference.gradients_of(weights, activation, x, y)
        draws = [noise.normal_like(w[None], (seed,), n, rule.t + 1)[0] for n, w in enumerate(weights)]
        return outputs, rule.step(weights, gradients, inputs, draws)

    return step


def digits(data_dir, seeds=(2, 5), steps=130, **settings):
    given = {"task_length": 50, "hidden": [35, 7], "lr": 0.002, "init": "torch", "centred": True} | settings
    return PermutedMnist(seeds, steps, data_dir=data_dir, **given)


def examples(task, index, length):
    for start in range(0, task.steps, length):
        x, y = task.stream(start, min(start + length, task.steps))
        yield from zip(x[index, :, None], y[index, :, None], strict=True)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("kind", ["digits", "regression"])
def test_a_rule_equals_its_per_step_version(path, data_dir, name, kind):
    l2, activation = 0.5 * (name == "Decorrelated"), "relu" if kind == "digits" else "tanh"
    first = {"first_gain": 1.5, "first_l2": 0.2} if name == "Decorrelated" else {}
    if kind == "digits":
        task = digits(data_dir, window=17, l2=l2)
    else:
        task = SlowRegression([2, 5], 130, log_every=50, hidden=[6], activation=activation, lr=0.004, l2=l2)
    weights = matrices(task, 1)
    step, errors = per_step(name, task.lr, weights, 5, l2, **first), []
    fit(task, getattr(optimizers, name)(**RULES[name], **first))
    for x, y in examples(task, 1, 50):
        outputs, weights = step(weights, activation, x, y)
        errors.append(100.0 * (outputs.argmax() != y) if kind == "digits" else (outputs[0] - y).square())
    for ours, theirs in zip(matrices(task, 1), weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)
    np.testing.assert_allclose(task.history.values()[:2, 0, 1], np.reshape(errors[:100], (2, 50)).mean(axis=1), 1e-3)


class Undeclared(Adaptable):
    needs = Needs.INPUTS


def test_sizes_that_a_criterion_does_not_declare_are_retraced_or_refused(path):
    def traces(kind, *callbacks):
        fit(SlowRegression([2, 5], 130, hidden=[6]), replacer := GenerateAndTest(kind()), *callbacks)
        return replacer.state["criterion of hidden layer 1"]["trace"]

    torch.testing.assert_close(traces(Undeclared), traces(Adaptable), rtol=1e-4, atol=0)
    with pytest.raises(InputError, match=r"Add Needs\.INCOMING_SIZES"):
        traces(Undeclared, optimizers.Adam())


@pytest.mark.parametrize("name", [None, *RULES])
def test_the_sizes_of_the_weights_are_those_that_each_example_met(path, data_dir, name):
    task = digits(data_dir, steps=35, l2=0.5 * (name == "Decorrelated"))
    weights = matrices(task, 0)
    step = per_step(name or "Sgd", task.lr, weights, 2, task.l2)
    fit(task, GenerateAndTest(Adaptable()), *([getattr(optimizers, name)(**RULES[name])] if name else []))
    for t, (x, y) in enumerate(examples(task, 0, 50), -task.view.start):
        for n in range(2) if t >= 0 else ():
            np.testing.assert_allclose(task.view.record.incoming(n)[0, t], weights[n][:, :-1].abs().sum(1), 1e-3)
            np.testing.assert_allclose(task.view.record.outgoing(n)[0, t], weights[n + 1][:, :-1].abs().sum(0), 1e-3)
        weights = step(weights, "relu", x, y)[1]


def test_a_background_changes_only_the_rounding_even_under_strong_decay():
    torch.manual_seed(0)
    x, y, found = torch.randn(2, 300, 21).clamp(min=-0.5), torch.randint(3, (2, 300)).float(), []
    for background in 0.0, -0.5:
        network = Perceptron((21, 33, 3), "sigmoid", background)
        flat = torch.zeros(2, network.size)
        for block in network.blocks(flat):
            block.copy_(random.uniform(torch.tensor([1, 2]), 0, block[0].numel()).view(block.shape))
        found.append((Descent(network, 0.02, 0.5).run(flat, x, y)[:3], flat))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", RULES)
def test_a_seed_has_the_same_bits_alone_and_after_a_resume(data_dir, tmp_path, name):
    def methods():
        return getattr(optimizers, name)(**RULES[name]), GenerateAndTest(Adaptable(), rate=0.003, maturity=10)

    fit(whole := digits(data_dir, steps=150), *methods())
    saver = ModelCheckpoint(tmp_path, save_last=True)
    fit(digits(data_dir, [5], 100), *methods(), saver, enable_checkpointing=True)
    fit(resumed := digits(data_dir, [5], 150), *methods(), ckpt_path=saver.last_model_path)
    assert torch.equal(resumed.flat[0], whole.flat[1])


def test_the_noise_is_standard_normal_and_uncorrelated(path):
    draws = torch.stack([noise.normal_like(torch.empty(1, 12, 5), (0,), 0, step).flatten() for step in range(2000)])
    assert stats.kstest(draws[:, 7], "norm").pvalue > 0.01
    np.testing.assert_allclose(torch.cat([draws[1:], draws[:-1]], dim=1).T.cov(), np.eye(120), atol=0.11)
    table = noise.table((0,), 8192, torch.device("cpu"))[0].double()
    np.testing.assert_allclose([table[:8192] @ table[lag:][:8192] / 8192 for lag in (0, 1, 300)], [1, 0, 0], atol=2e-4)


def test_a_subclass_is_stepped_by_its_own_formula():
    class Frozen(optimizers.L2Init):
        def adjust(self, layers, step):
            for layer in layers:
                layer.gradients.zero_()

    before = (task := SlowRegression([0], 20, log_every=20)).flat.clone()
    fit(task, Frozen())
    assert torch.equal(task.flat, before)


def test_a_new_unit_starts_without_adams_moments(path):
    task, adam = SlowRegression([0], 30, log_every=30, activation="tanh"), optimizers.Adam()
    fit(task, adam, replacer := GenerateAndTest(Contribution(), every=30))
    (weights, bias), (onward, _) = task.network.layers(adam.memory[0])
    new = torch.arange(5) == replacer.history.units[0][0]
    for moments in weights.abs().sum(dim=2), bias, onward[:, 0]:
        assert torch.equal(moments == 0, new.expand(2, -1))


def test_redo_equals_its_per_step_version(path, data_dir):
    task = digits(data_dir, steps=100, window=30)
    weights, traces, ages = matrices(task, 1), [0, 0], [torch.zeros(35), torch.zeros(7)]
    fit(task, GenerateAndTest(Activity(0.9), every=20, threshold=0.3))
    replaced, sgd = 0, reference.Sgd(task.lr)
    for t, (x, y) in enumerate(examples(task, 1, 50), 1):
        _, gradients, inputs = reference.gradients_of(weights, "relu", x, y)
        weights = sgd.step(weights, gradients, inputs, None)
        for n in 1, 0:
            traces[n], ages[n] = 0.9 * traces[n] + 0.1 * inputs[n + 1].x[0, :-1].abs(), ages[n] + 1
            if t % 20 == 0:
                scores = traces[n] / (1 - 0.9 ** ages[n])
                dormant = (scores <= 0.3 * scores.mean()).nonzero()[:, 0]
                keys = random.keys([5], f"new units of hidden layer {n + 1} at {t}")
                weights[n][dormant, :-1] = task.units[n].draw(keys, len(dormant))[0].double()
                weights[n][dormant, -1] = weights[n + 1][:, dormant] = traces[n][dormant] = ages[n][dormant] = 0
                replaced += len(dormant)
    assert replaced > 20
    for ours, theirs in zip(matrices(task, 1), weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("window", [7, 2000])
def test_selective_reinitialisation_equals_its_per_step_version(path, window):
    task = SlowRegression([2, 5], 100, log_every=35, hidden=[6], activation="tanh", window=window)
    weights, sgd, redrawn = matrices(task, 1), reference.Sgd(task.lr), 0
    fit(task, Reinitializer(every=25, threshold=0.1, steps=10))
    recent, limits = [], [5 / 3 * (3 / 20) ** 0.5, (3 / 6) ** 0.5]
    for t, (x, y) in enumerate(examples(task, 1, 100), 1):
        recent = [*recent[-9:], reference.gradients_of(weights, "tanh", x, y)[1]]
        weights = sgd.step(weights, recent[-1], None, None)
        draws = random.uniform(random.keys([5], f"new weights at {t}"), 0, 126)[0].double().split([120, 6])
        for n, w in enumerate(own[:, :-1] for own in weights) if t % 25 == 0 else ():
            utility = (w * sum(gradients[n] for gradients in recent)[:, :-1]).abs()
            chosen = utility <= 0.1 * utility.mean()
            w[chosen], redrawn = limits[n] * draws[n].view(w.shape)[chosen], redrawn + chosen.sum()
    assert redrawn > 20
    for ours, theirs in zip(matrices(task, 1), weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_labels_can_be_permuted_in_place_of_the_pixels(path):
    images = torch.arange(60)[:, None].expand(-1, 4).byte()
    stream, mappings = PermutedImages((0,), images, torch.arange(60) % 10, 50, "labels", -1.0), set()
    for task in range(3):
        x, y = (part[0] for part in stream(50 * task, 50 * task + 50))
        shown = ((x[:, 0] + 1) * 127.5).round().long()
        mapping = set(zip((shown % 10).tolist(), y.tolist(), strict=True))
        assert len(shown.unique()) == 50
        assert len(mapping) == len(y.unique()) == 10
        mappings.add(frozenset(mapping))
    assert len(mappings) == 3


@pytest.mark.parametrize(
    ("settings", "methods", "message"),
    [
        ({}, lambda: [optimizers.Adam(), optimizers.L2Init()], "one optimizer"),
        ({"connections": 50}, lambda: [optimizers.Decorrelated()], "dense plasticity tasks"),
        ({}, lambda: [optimizers.UPGD(layers="0")], "Drop `layers`"),
        ({}, lambda: [optimizers.Adam(), GenerateAndTest(Gradient(), every=10)], "only optimizer=sgd and decorrelated"),
        ({}, lambda: [GenerateAndTest(Activity(), rate=0.1, threshold=0.1)], "no `rate` or `share`"),
        ({}, lambda: [Reinitializer(every=5, steps=6)], "Lower `steps`"),
    ],
)
def test_what_cannot_work_is_refused(settings, methods, message):
    with pytest.raises(InputError, match=message):
        fit(SlowRegression([0], 20, log_every=20, **settings), *methods())
