import types

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import fit, small_data, small_prune_task
from reference import pruning

from regrow.callbacks import WeightPruner
from regrow.criteria import Activation, Dropout, Gradient, Ideal, Magnitude, Random, Signed, Traced
from regrow.ops import mlp, random
from regrow.tasks import MnistTrain

CRITERIA = {
    "magnitude": (Magnitude, {}),
    "activation": (Activation, {"decay": 0.99}),
    "gradient": (Gradient, {"decay": 0.999999}),
    "ideal": (Ideal, {"decay": 0.9}),
    "dropout": (Dropout, {"decay": 0.95, "p": 0.1, "k": 2}),
    "signed": (Signed, {"decay": 0.99, "curvature": 3.0}),
}


def per_step(name, task, index, every, start):
    seed, data = task.seeds[index], task.data.train
    network = pruning.Network(task._training([seed]).weights[0].numpy() * 3, task.sizes)
    picks = random.integers(random.keys([seed], "stream"), 0, task.steps, len(data))[0]
    trace, errors, settings = np.zeros(len(network.flat)), [], CRITERIA[name][1]
    for step, pick in enumerate(picks):

        def draw(attempt, size, step=step):
            members = torch.from_numpy(np.flatnonzero(network.alive))[None]
            row = step * settings["k"] + attempt
            return random.subsets(random.keys([seed], "dropout"), row, 1, size, members)[0, 0].numpy()

        x, y = data[pick].double().numpy(), data.labels[pick].item()
        errors.append(network.output(x) - y)
        trace = pruning.observe(name, settings, network, trace, x, y, draw)
        if step + 1 >= start and (step + 1 - start) % every == 0:
            pruning.prune_one(network, trace)
    return network, trace, np.array(errors)


@pytest.mark.parametrize("name", CRITERIA)
@pytest.mark.parametrize(("inputs", "hidden", "window"), [(5, [4, 3], 1), (3, [7], 33), (6, [4, 6, 3], 1000)])
def test_a_run_equals_the_per_step_version(path, name, inputs, hidden, window):
    every, start, (kind, settings) = 5 if window == 1 else 40, 70, CRITERIA[name]
    task = small_prune_task(
        [0, 7], inputs, hidden, steps=start + 9 * every, log_every=every, log_start=start, window=window
    )
    fit(task, pruner := WeightPruner(kind(**settings), every, start=start))
    for index in range(2):
        network, trace, errors = per_step(name, task, index, every, start)
        assert task.mask[index].tolist() == network.alive.tolist()
        if name != "magnitude":
            np.testing.assert_allclose(pruner.state["criterion"]["trace"][index], trace, 1e-3, 1e-5 * abs(trace).max())
        rows = np.split(errors, task.history.steps[:-1])
        expected = [[np.sqrt(np.mean(row**2)), np.mean(abs(row))] for row in rows]
        np.testing.assert_allclose(task.history.values()[:, :2, index], expected, 1e-4)


@pytest.mark.parametrize("name", [name for name in CRITERIA if name != "magnitude"])
@pytest.mark.parametrize(("inputs", "hidden"), [(40, [35, 33]), (230, [20, 24, 9]), (9, [48, 17]), (224, [25, 41])])
def test_traces_of_wide_layers_over_long_windows(path, name, inputs, hidden):
    """Past one vector of units, by more and less than half of one; past one strip of inputs and one span of steps."""
    kind, settings = CRITERIA[name]
    hidden, steps = ([2, hidden[1]], 20) if name == "ideal" else (hidden, 600)
    task = small_prune_task([3], inputs, hidden, steps=steps)
    fit(task, pruner := WeightPruner(kind(**settings), every=10_000))
    trace = per_step(name, task, 0, 10_000, 10_000)[1]
    np.testing.assert_allclose(pruner.state["criterion"]["trace"][0], trace, 1e-3, 1e-5 * abs(trace).max())


@pytest.mark.parametrize("labels", [True, False])
def test_an_anchored_signed_keeps_the_two_terms_of_the_per_step_version(path, labels):
    task = small_prune_task([3], 6, [5, 4], steps=100)
    fit(task, pruner := WeightPruner(Signed(0.99, labels=labels), every=10_000, anchor=True))
    network = pruning.Network(task.weights[0].numpy(), task.sizes)
    traces = np.zeros((2, len(network.flat)))
    for pick in random.integers(random.keys([3], "stream"), 0, 100, len(task.data.train))[0]:
        x = task.data.train[pick].double().numpy()
        y = task.data.train.labels[pick].item() if labels else network.output(x)
        for own, curvature in zip(traces, (0, 3), strict=True):
            own[:] = pruning.observe("signed", {"decay": 0.99, "curvature": curvature}, network, own, x, y, None)
    expected = [traces[0], traces[1] - traces[0]]
    np.testing.assert_allclose(pruner.state["criterion"]["trace"][:, 0], expected, 1e-3, 1e-5 * abs(traces).max())


@pytest.mark.parametrize("rare_unit", [False, True])
def test_a_fast_trace_keeps_a_unit_that_fired_only_long_ago(rare_unit):
    """The kernel skips a window's early steps only where they are lost in every weight's rounding."""
    task = small_prune_task([0], 3, [2], steps=3000)
    task.data.train = data = small_data(3, count=100_000).train
    picks = random.integers(random.keys([0], "stream"), 0, 3000, len(data))
    data.pixels[:, 0], data.pixels[picks[0, 5], 0] = 0, 1000
    weights = torch.tensor([[1, 0, 0, -0.5, 0.3, 0.2, float(rare_unit), 1]])
    task.networks = types.SimpleNamespace(fetch=lambda *_: weights)
    fit(task, pruner := WeightPruner(Activation(0.97), every=10_000))
    network, trace = pruning.Network(weights[0].numpy(), task.sizes), 0
    for x in data[picks[0]].double().numpy():
        trace = pruning.observe("activation", {"decay": 0.97}, network, trace, x, 0, None)
    assert (0 < trace[6] < 1e-30) == rare_unit
    np.testing.assert_allclose(pruner.state["criterion"]["trace"][0], trace, 1e-5)


def test_a_slow_trace_keeps_its_increments(path):
    task = small_prune_task([0], 4, [3], steps=300_000, log_every=100_000)
    fit(task, pruner := WeightPruner(Activation(0.999999), every=10**9))
    x = task.data.train[random.integers(random.keys([0], "stream"), 0, task.steps, 50)[0]].double().abs()
    expected = (1e-6 * 0.999999 ** torch.arange(task.steps - 1, -1, -1.0, dtype=torch.float64)) @ x
    np.testing.assert_allclose(pruner.state["criterion"]["trace"][0, :4], expected * task.weights[0, :4].abs(), 1e-5)


def test_metrics_read_the_last_thousand_steps(path):
    task = small_prune_task([0], 4, [3], steps=4000, log_every=2500, window=300)
    fit(task)
    errors = per_step("magnitude", task, 0, 10**9, 10**9)[2]
    assert task.history.steps.tolist() == [2500, 4000]
    np.testing.assert_allclose(
        task.history.values()[:, 1, 0], [abs(errors[end - 1000 : end]).mean() for end in (2500, 4000)], 1e-5
    )


@pytest.mark.parametrize("seed", range(20))
def test_disconnected_weights(path, seed):
    rng = np.random.default_rng(seed)
    sizes = (*rng.integers(1, 6, rng.integers(2, 6)).tolist(), 1)
    network = pruning.Network(np.zeros(sum(a * b for a, b in mlp.shapes(sizes))), sizes)
    network.alive = rng.random(len(network.flat)) < rng.uniform(0.3, 0.8)
    assert mlp.disconnected(torch.from_numpy(network.alive)[None], sizes)[0].tolist() == network.disconnected().tolist()


def test_random_removes_each_weight_equally_often():
    task = small_prune_task(range(600), 3, [3], steps=1)
    fit(task, WeightPruner(Random(), every=1))
    assert scipy.stats.chisquare((~task.mask).sum(0)).pvalue > 0.01


@pytest.mark.parametrize("criterion", [Random(), Dropout()], ids=["random", "dropout"])
@pytest.mark.parametrize(("sparsity", "left"), [(0.8, 6), (1, 0)])
def test_pruning_stops_at_the_sparsity(path, criterion, sparsity, left):
    task = small_prune_task([0, 1], 5, [5], steps=100, log_every=10)
    fit(task, WeightPruner(criterion, every=10, amount=7, sparsity=sparsity))
    assert task.mask.sum(1).tolist() == [left, left]
    assert task.history.values()[:3, 2, 0].tolist() == [0, 7 / 30, 14 / 30]


def test_a_criterion_in_plain_torch_runs_on_the_fast_task():
    class Plain(Traced):
        def window_sum(self, view):
            weights = view.example_weights(self.decay)[:, None]
            products = view.join(lambda n: (weights * view.output_gradients(n).abs()).mT @ view.inputs(n).abs())
            return products * view.weights.abs()

    tasks = [small_prune_task([0, 1], 6, [5, 4], steps=500) for _ in range(2)]
    for task, kind in zip(tasks, (Plain, Gradient), strict=True):
        fit(task, WeightPruner(kind(0.99), every=50))
    assert torch.equal(tasks[0].mask, tasks[1].mask)


@pytest.mark.parametrize("batch_size", [1, 16, 40])
def test_training_equals_autograd(path, batch_size):
    data = small_data(37)
    task = MnistTrain([0, 4], data, epochs=3, lr=0.5, batch_size=batch_size, hidden=[6, 34])
    initial = task.weights.clone()
    fit(task)
    for seed, start, trained in zip(task.seeds, initial, task.weights, strict=True):
        flat = start.double().requires_grad_()
        for epoch in range(3):
            for picks in random.permutation(random.keys([seed], f"epoch {epoch}"), 50)[0].split(batch_size):
                first, second, last = mlp.matrices(flat, mlp.shapes(task.sizes))
                f = (((data.train[picks].double() @ first.T).relu() @ second.T).relu() @ last.T).sigmoid()[:, 0]
                loss = torch.nn.functional.mse_loss(f, data.train.labels[picks].double())
                flat = flat - 0.5 * torch.autograd.grad(loss, flat)[0]
        np.testing.assert_allclose(trained, flat.detach(), atol=1e-4)
