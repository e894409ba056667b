"""The sparse learner and its rewiring, against masked matrices in float64."""

import math

import numpy as np
import pytest
import torch
from commands import same_bits
from helpers import fit
from reference import rewiring

from regrow.callbacks import DeepR, WeightPruner
from regrow.criteria import Activation, Dropout, Gradient, Magnitude, NetWorth, Random, Signed
from regrow.data.multitask import JoinedImages
from regrow.errors import SettingWarning
from regrow.generators import CorrelationGrowth, GradientGrowth, RandomGrowth
from regrow.jobs import load_network
from regrow.ops import selection
from regrow.streams.sparse import SparseLearner, random_counts, random_positions
from regrow.tasks import MultiMnist
from regrow.views import Term

MULTI = "task=multi_mnist task.tasks=2 task.hidden=6 task.connections=900 task.log_every=200 steps=600 "
MULTI += "schedule.every=100 runs=2"
OURS = f"{MULTI} growth.steps=70"


def learner_and_window(sizes=(20, 7, 5, 6), targets=2, activation="leaky_relu", biased=True, l2=0.1):
    torch.manual_seed(0)
    positions = random_positions([0, 1], sizes, random_counts(sizes, sizes[0] * sizes[1] // 2))
    learner = SparseLearner([0, 1], sizes, positions, [0.7] * 3, activation, biased, 0.05, l2)
    x, y = torch.randn(2, 21, sizes[0]), torch.randint(3, (2, 21, targets)).float()
    reference = rewiring.Network(learner, 1)
    return (
        learner,
        reference,
        learner.descend(0, x, y),
        list(zip(x[1].double().numpy(), y[1].double().numpy(), strict=True)),
    )


def by_entry(learner, by_slot, seed=1):
    flat = np.zeros(sum(learner.areas))
    flat[learner.positions()[seed]] = by_slot[seed, learner.mask[seed]]
    return flat


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation": "relu", "biased": False, "l2": 0},
        {"sizes": (9, 1), "targets": 1},
        {"sizes": (30, 5, 1), "targets": 1, "activation": "sigmoid"},
        {"sizes": (300, 3, 4), "targets": 1, "activation": "tanh"},
    ],
)
def test_a_window_equals_its_steps(path, settings):
    learner, reference, view, examples = learner_and_window(**settings)
    for step, example in enumerate(examples):
        inputs, slopes, outputs = reference.gradients(*example)
        np.testing.assert_allclose(view.window.sums(len(slopes) - 1)[1, step], outputs, atol=1e-4)
        np.testing.assert_allclose(view.output_gradients(0)[1, step], slopes[0], atol=1e-4)
        reference.update(inputs, slopes)
    for (weights, bias), *expected in zip(learner.matrices(), reference.weights, reference.biases, strict=True):
        np.testing.assert_allclose(weights[1], expected[0], atol=1e-4)
        np.testing.assert_allclose(bias[1], expected[1], atol=1e-4)


@pytest.mark.parametrize("form", ["plain", "abs", "square"])
@pytest.mark.parametrize("quantity", ["contribution", "loss_change", "output_change"])
def test_a_term_has_the_weights_that_each_step_met(path, quantity, form):
    (learner, reference, view, examples), trace = learner_and_window(), 0
    for example in examples:
        inputs, slopes, _ = reference.gradients(*example)
        scale = {"loss_change": -1, "output_change": -1 / np.linalg.norm(slopes[-1])}.get(quantity)
        factors = [np.ones_like(each) if scale is None else scale * each for each in slopes]
        z = rewiring.joined(w * np.outer(*ends) for w, *ends in zip(reference.weights, factors, inputs, strict=True))
        trace = 0.9 * trace + 0.1 * {"plain": z, "abs": abs(z), "square": z * z}[form]
        reference.update(inputs, slopes)
    np.testing.assert_allclose(by_entry(learner, view.trace_sum(0.9, Term(quantity, form))), trace, atol=1e-5)


def test_a_dropout_pass_has_the_weights_that_its_step_met(path):
    learner, reference, view, examples = learner_and_window()
    ranks = torch.rand(2, 15, 2, view.remaining.shape[1]).argsort()[..., :9]
    changes = view.output_change(view.remaining.gather(1, ranks.flatten(1)).view_as(ranks), first=4)
    for step, (x, y) in enumerate(examples[:19]):
        inputs, slopes, outputs = reference.gradients(x, y)
        for attempt in range(2 * (step >= 4)):
            weights = rewiring.joined(reference.weights)
            weights[learner.positions()[1, ranks[1, step - 4, attempt]]] = 0
            expected = abs(reference.forward(x, reference.split(weights))[1][-1] - outputs).sum()
            assert changes[1, step - 4, attempt] == pytest.approx(expected, abs=1e-4)
        reference.update(inputs, slopes)


def small_task(data_dir, seeds=(3, 4), **settings):
    settings = {"tasks": 2, "hidden": 6, "connections": 900, "lr": 0.01, "log_every": 60, "window": 13} | settings
    return MultiMnist(seeds, 120, data_dir=data_dir, relabel_every=10, block=40, **settings)


def lowest(scores, eligible, count):
    return np.flatnonzero(eligible)[np.argsort(scores[eligible], kind="stable")[:count]]


def test_the_default_method_equals_a_direct_implementation(path, data_dir):
    task = small_task(data_dir)
    network, (x, y) = rewiring.Network(task.learner, 1), task.stream(0, 120)
    fit(task, WeightPruner(NetWorth(0.7, 0.005, 2), 30, 0, scope="adaptive", growth=CorrelationGrowth(0.05, 20, 0.9)))
    second = np.arange(sum(task.learner.areas)) >= task.learner.areas[0]
    utility, curvature, scores = np.zeros((3, len(second)))
    seen, wrong = [], []
    for step in range(120):
        inputs, slopes, outputs = network.gradients(x[1, step].double().numpy(), y[1, step].numpy())
        seen.append((slopes, inputs, network.forward(inputs[0])[1]))
        network.update(inputs, slopes)
        wrong.append((outputs.reshape(2, 10).argmax(1) != y[1, step].numpy()).mean())
        if (step + 1) % 30:
            continue

        def rows(steps, side):
            return [np.array([each[side][layer] for each in seen[-steps:]]) for layer in (0, 1)]

        def standardised(values):
            centred = values - values.mean(0)
            return centred / np.sqrt((centred**2 + 1e-3 * values**2).sum(0) + 1e-300)

        weights, mask = rewiring.joined(network.weights), rewiring.joined(network.masks)
        own = rewiring.joined(
            np.outer((d**2).sum(0), (h**2).sum(0)) for d, h in zip(rows(30, 0), rows(30, 1), strict=True)
        )
        utility, curvature = 0.7 * utility + 0.3 * own * weights**2, 0.7 * curvature + 0.3 * own
        pairs = zip(rows(20, 2), rows(20, 1), strict=True)
        scores = 0.9 * scores + 0.1 * rewiring.joined(standardised(z).T @ standardised(h) for z, h in pairs) ** 2
        layers, balance = [~second, second], utility - 0.01 * curvature
        sizes = [(mask & layer).sum() for layer in layers]
        exposed = [
            lowest(balance, mask & own, math.ceil(4 * 45 * size / 900)) for own, size in zip(layers, sizes, strict=True)
        ]
        worst = lowest(balance, np.isin(np.arange(len(mask)), np.concatenate(exposed)), 45)
        gain = min(round(45 * sizes[1] / 900), 120 - sizes[1])
        for layer, count in zip(layers, (45 - gain, gain), strict=True):
            going, coming = lowest(utility, mask & layer, layer[worst].sum()), lowest(-scores, ~mask & layer, count)
            mask[going], weights[going] = False, 0
            for trace in utility, curvature:
                trace[coming] = np.quantile(trace[mask & layer], 0.5, method="lower")
            mask[coming] = True
        network.weights, network.masks = network.split(weights), network.split(mask)
    assert sorted(task.learner.positions()[1].tolist()) == np.flatnonzero(mask).tolist()
    np.testing.assert_allclose(by_entry(task.learner, task.learner.weights), weights, atol=1e-4)
    assert task.history.values()[:, 0, 1] == pytest.approx(100 * np.reshape(wrong, (2, 60)).mean(1))


@pytest.mark.parametrize("scope", ["layer", "global", "adaptive"])
@pytest.mark.parametrize(
    ("criterion", "growth"),
    [
        (Magnitude(), RandomGrowth(0.1)),
        (Random(), GradientGrowth(0.1)),
        (Activation(0.99), RandomGrowth(0.1, "median", "lecun")),
        (Gradient(0.99), GradientGrowth(0.1, 20)),
        (Signed(0.99), CorrelationGrowth(0.1, 20)),
        (Dropout(0.05, 0.9), RandomGrowth(0.1)),
    ],
    ids=type,
)
def test_any_method_keeps_the_budget_and_a_seed_to_itself(data_dir, scope, criterion, growth):
    both, alone = small_task(data_dir), small_task(data_dir, [4])
    before = both.learner.positions()
    for task in both, alone:
        fit(task, WeightPruner(criterion, 30, 0, scope=scope, growth=growth))
    for old, new in zip(before, both.learner.positions(), strict=True):
        assert len(new.unique()) == 900
        assert 90 <= (~torch.isin(new, old)).sum() <= 360
        assert scope != "layer" or (new >= both.learner.areas[0]).sum() == (old >= both.learner.areas[0]).sum()
    assert torch.equal(both.learner.weights[1], alone.learner.weights[0])
    assert not both.learner.weights[~both.learner.mask].any()


def test_deep_r_replaces_exactly_the_weights_that_have_crossed_zero(path, data_dir):
    task, still = (MultiMnist([3, 4], 40, 2, connections=900, hidden=6, data_dir=data_dir) for _ in range(2))
    signs = still.learner.weights.sign()
    fit(still)
    fit(task, DeepR(40, l1=0.01))
    pulled = still.learner.weights - 40 * 2**-8 * 0.01 * signs
    for seed, (old, new) in enumerate(zip(still.learner.positions(), task.learner.positions(), strict=True)):
        expected = by_entry(still.learner, pulled * (pulled * signs > 0), seed)
        np.testing.assert_allclose(by_entry(task.learner, task.learner.weights, seed), expected, atol=1e-7)
        assert 0 < (~torch.isin(new, old)).sum() <= 900 - np.count_nonzero(expected) < 450
        assert (len(new.unique()), (new >= 9408).sum()) == (900, (old >= 9408).sum())


def test_log_every_may_be_a_whole_float(data_dir):
    fit(task := MultiMnist([0], 20, 2, connections=900, hidden=6, data_dir=data_dir, log_every=1e1))
    assert list(task.history.steps) == [10, 20]


def test_the_wirings_have_the_published_counts(data_dir):
    tasks = {wiring: MultiMnist([0], wiring=wiring, data_dir=data_dir) for wiring in ("ideal", "dense", "random")}
    rows = {wiring: task.measure({"wrong": 0}) for wiring, task in tasks.items()}
    assert [int(task.learner.mask.sum()) for task in tasks.values()] == [203_264] * 3
    assert [int(row["output_connections"]) for row in rows.values()] == [2560, 2560, pytest.approx(6398, abs=1)]
    assert [float(row["purity"]) for row in rows.values()] == [1, 1 / 16, pytest.approx(1 / 16, abs=0.002)]


def test_labels_change_at_the_starts_of_blocks_whatever_the_windows():
    classes = torch.arange(50) % 10
    stream = JoinedImages((0, 1), torch.stack([classes, classes * 0 + 7], 1).byte(), classes, 3, 100, 200)
    x, y = stream(0, 800)
    parts = [stream(*ends) for ends in ((450, 800), (0, 170), (170, 450))]
    assert torch.equal(torch.cat([parts[place][1] for place in (1, 2, 0)], 1), y)
    assert not x[..., 1::2].any()
    truth = (x[..., ::2] * classes.float().std(correction=0) + 4.5).round().long()
    labels = torch.zeros(2, 4, 3, 10).scatter_(3, truth.view(2, 4, 200, 3).mT, y.view(2, 4, 200, 3).mT)
    assert torch.equal(labels.gather(3, truth.view(2, 4, 200, 3).mT), y.view(2, 4, 200, 3).mT)
    assert torch.equal(labels.sort().values, torch.arange(10.0).expand_as(labels))
    assert set(labels.diff(dim=1).any(3).sum(2).flatten().tolist()) <= {1, 2}


@pytest.mark.parametrize("count", [1, 500, 4000])
def test_the_lowest_of_a_long_row_with_ties(count):
    scores = torch.randint(3000, (2, 100_000), generator=torch.Generator().manual_seed(0)).float()
    scores[1, ::61] = -1  # The sample misleads.
    assert torch.equal(
        selection.lowest(scores, count).sort().values, scores.argsort(stable=True)[:, :count].sort().values
    )


@pytest.mark.parametrize(
    ("total", "weights", "most", "shares"),
    [(10, [1, 1, 3], [9, 9, 9], [2, 2, 6]), (10, [1, 1, 3], [9, 9, 2], [4, 4, 2]), (3, [5, 1], [0, 3], [0, 3])],
)
def test_shares_follow_the_weights_up_to_their_limits(total, weights, most, shares):
    assert selection.apportion(total, weights, most) == shares


@pytest.mark.parametrize(
    "line",
    [
        OURS,
        f"{MULTI} growth=none +baseline=deep_r callbacks.deep_r.every=70 callbacks.deep_r.temperature=1e-6",
        "task=permuted_mnist_sparse task.tasks=2 task.hidden=[20,8] schedule.every=70 growth.steps=50",
        "task=slow_regression_sparse steps=900 task.activation=tanh schedule.every=100 growth.steps=70",
    ],
)
def test_a_killed_job_resumes_with_the_same_bits_and_its_network_loads(regrow, line, monkeypatch):
    monkeypatch.setattr("regrow.tasks.base._BATCH_STEPS", 1)
    line += " task.window=30" * ("window" not in line)
    whole, parted = regrow.result(line), regrow.elsewhere("parted")
    parted.interrupt(line, 450)
    same_bits(parted.result(line).metrics, whole.metrics)
    state = torch.load(whole.folder / "checkpoint.ckpt", weights_only=False)["state_dict"]
    [slots] = (value[1] for key, value in state.items() if key.endswith(".weights"))
    loaded = torch.cat([layer.weight.flatten() for layer in load_network(whole, seed=1)[::2]])
    assert torch.equal(loaded[loaded != 0].sort().values, slots[slots != 0].sort().values)


def test_a_job_stores_its_wiring_and_shows_it_in_wandb(regrow):
    job = regrow.result(f"{OURS} task.log_every=100 task.lr=0.002 logger=wandb")
    table, last = job.table("wiring"), job.metrics.query("step == 600 and seed == 1")
    assert table.step.unique().tolist() == [100, 400, 600]
    inputs, outputs = (np.stack(table.query("step == 600 and seed == 1")[side]) for side in ("inputs", "outputs"))
    first, second = (layer.weight != 0 for layer in load_network(job, seed=1)[::2])
    assert inputs.sum() + outputs.sum() == 900
    assert (first.unflatten(1, (2, 784)).sum(2).numpy() <= inputs).all()
    assert (second.T.unflatten(1, (2, 10)).sum(2).numpy() <= outputs).all()
    assert last.purity.item() == pytest.approx((inputs * outputs).sum() / (inputs.sum(1) @ outputs.sum(1)))
    [sent] = job.folder.glob("wandb/offline-*/files/media/images/wiring*.png")
    assert sent.read_bytes() == (job.folder / "wiring.png").read_bytes()


def test_a_pruner_is_said_to_be_idle_without_growth_and_a_fixed_wiring_has_one_step_size(regrow):
    with pytest.warns(SettingWarning, match="pruner has no effect with growth=none"):
        fixed = regrow.result(f"{MULTI} growth=none pruner=magnitude")
    same_bits(regrow.result(f"{MULTI} pruner=none".replace("schedule.every=100", "")).metrics, fixed.metrics)
    assert [job.config["task"]["lr"] for job in (fixed, regrow.result(OURS))] == [2**-8, 0.0055]


def test_a_sweep_compares_growth_rules_with_none(regrow):
    printed = regrow(f"-m {MULTI} pruner=magnitude growth=none,random")
    assert "pruner=magnitude growth=random " in printed
    assert "pruner=none " in printed
    assert sorted(len(job.config["callbacks"]) for job in regrow.jobs()) == [0, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{OURS} task.connections=9529", "hold from 2 to 9,528 connections"),
        (f"{OURS} task.output_connections=121", "Layer 2 holds from 1 to 120"),
        ("task=multi_mnist task.wiring=ideal task.connections=900", "a unit has 794 connections"),
        ("task=multi_mnist task.tasks=2 task.wiring=dense", "none can be swapped"),
        (f"{OURS} task.output_connections=900", "less than the budget"),
        (f"{OURS} task.wiring=dense", "6 units have 9,528 connections, not 900"),
        (f"{OURS} +baseline=deep_r", "DeepR must be alone"),
        (f"{OURS} pruner.step_size=0", "needs the step_size"),
        (MULTI, "Lower growth.steps"),
        (f"{OURS} schedule.scope=row", "no rows to rank apart"),
        ("task=synthetic growth=random", "cannot use growth=random"),
        ("task=permuted_mnist +task.connections=500", "no units to replace"),
    ],
)
def test_what_cannot_work_is_refused(regrow, line, message):
    assert message in regrow.refusal(line)
