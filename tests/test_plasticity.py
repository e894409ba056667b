import numpy as np
import pytest
import torch
from helpers import fit
from reference.continual import ContinualBackprop

from regrow.callbacks import GenerateAndTest
from regrow.criteria import Adaptable, Contribution, Gradient, Signed
from regrow.data.drifting import FlippingBits, PermutedImages
from regrow.ops import random, use_kernels
from regrow.ops.online import Descent
from regrow.ops.perceptron import Perceptron
from regrow.tasks import SlowRegression


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
@pytest.mark.parametrize(("sizes", "l2"), [((20, 5, 1), 0.0), ((37, 40, 6, 10), 0.5), ((4, 1), 0.1)])
def test_a_window_of_sgd_equals_autograd_step_by_step(path, activation, sizes, l2):
    torch.manual_seed(0)
    network = Perceptron(sizes, activation)
    flat = torch.zeros(2, network.size)
    for part in (part for layer in network.layers(flat) for part in layer):
        part.normal_(0, 0.3)
    x, y = torch.randn(2, 60, sizes[0]).relu(), torch.randint(max(2, sizes[-1]), (2, 60)).float()
    reference = ContinualBackprop([(w[1], b[1]) for w, b in network.layers(flat)], activation, 0.03, l2)
    record = Descent(network, 0.03, l2).run(flat, x, y)
    for t in range(60):
        sizes_in = [w.detach().abs().sum(dim=1) for w, _ in reference.layers]
        for n, sums in enumerate(reference.step(x[1, t], y[1, t])):
            np.testing.assert_allclose(record.sums[n][1, t], sums.detach(), atol=1e-4)
            np.testing.assert_allclose(record.slopes[n][1, t], sums.grad, atol=1e-4)
            np.testing.assert_allclose(record.incoming(n)[1, t], sizes_in[n], 1e-4)
    for ours, theirs in zip(network.layers(flat), reference.layers, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(a[1], b.detach(), atol=1e-4)


@pytest.mark.parametrize("lr", [0.01, 30])
@pytest.mark.parametrize("sizes", [(20, 5, 1), (12, 16, 16, 16, 4)])
def test_the_torch_path_diverges_exactly_where_the_kernel_does(sizes, lr):
    network, outputs = Perceptron(sizes, "relu"), []
    for kernels in True, False:
        torch.manual_seed(0)
        flat = torch.zeros(6, network.size)
        for weights, _ in network.layers(flat):
            weights.normal_(0, 0.3)
        x, y = torch.rand(6, 200, sizes[0]), torch.randint(4, (6, 200)).float()
        with use_kernels(kernels):
            outputs.append(Descent(network, lr, 0).run(flat, x, y).sums[-1])
    torch.testing.assert_close(outputs[1][:, :4], outputs[0][:, :4], rtol=1e-2, atol=1e-2)
    assert torch.equal(*((own.abs() < 1e6).all(dim=2).all(dim=1) for own in outputs))


@pytest.mark.parametrize("kind", [Contribution, Adaptable])
@pytest.mark.parametrize(("hidden", "window"), [([5], 2000), ([6, 4], 7)])
def test_continual_backprop_equals_the_per_step_version(path, kind, hidden, window):
    task = SlowRegression([0, 3], 600, flip_every=250, log_every=200, hidden=hidden, activation="tanh", window=window)
    reference = ContinualBackprop([(w[1], b[1]) for w, b in task.network.layers(task.flat)], "tanh", 0.01, 0)
    fit(task, GenerateAndTest(kind(0.99), rate=0.0035, maturity=100))
    errors, replaced = [], 0
    for step, (x, y) in enumerate(zip(*(part[1] for part in task.stream(0, 600)), strict=True), 1):
        errors.append((reference.step(x, y)[-1] - y).square().item())

        def draw(layer, step=step):
            keys = random.keys([3], f"new units of hidden layer {layer + 1} at {step}")
            return task.units[layer].draw(keys, 1)[0, 0]

        replaced += reference.replace(kind is Adaptable, 0.99, "0.0035", 100, draw)
    assert replaced >= 5
    np.testing.assert_allclose(task.history.values()[:, 0, 1], np.reshape(errors, (3, -1)).mean(axis=1), 1e-3)
    for (weights, _), (expected, _) in zip(task.network.layers(task.flat), reference.layers, strict=True):
        np.testing.assert_allclose(weights[1], expected.detach(), atol=1e-3)


@pytest.mark.parametrize("flip_one", [True, False])
def test_the_slow_bits_are_held_and_the_target_is_a_threshold_network(path, flip_one):
    stream = FlippingBits((0,), 2000, 15, 5, 100, flip_one, 100)
    x, y = (part[0].numpy() for part in stream(0, 2000))
    changes = (x[1:, :15] != x[:-1, :15]).sum(axis=1)
    assert not np.delete(changes, slice(99, None, 100)).any()
    assert (changes[99::100] == 1).all() if flip_one else 6 < changes[99::100].mean() < 9
    assert len(np.unique(x[:, 15:], axis=0)) == 32
    weights, readout = stream.incoming[0].numpy(), stream.outgoing[0, :, 0].numpy()
    assert set(np.unique(weights)) == set(np.unique(readout)) == {-1, 1}
    # The authors' threshold of 0.7 * 21 agreeing inputs moves by 1.5 with the sign of the unit's bias.
    agreeing = (x[:, :, None] == (weights > 0)).sum(axis=1)
    fires = x @ weights > stream.thresholds[0].numpy()
    assert ((fires == (agreeing > 13.2)).all(axis=0) | (fires == (agreeing > 16.2)).all(axis=0)).all()
    np.testing.assert_array_equal(y, fires @ readout[:-1] + readout[-1])


def test_each_task_shows_every_image_once_under_one_new_permutation(path):
    images = (torch.arange(30)[:, None] * 8 + torch.arange(8)).byte()
    stream, permutations = PermutedImages((0,), images, torch.arange(30)), set()
    for task in range(3):
        x, y = (part[0] for part in stream(30 * task, 30 * task + 30))
        assert sorted(y.tolist()) == [*range(30)]
        (order,) = {tuple(row) for row in ((255 * x).round() - 8 * y[:, None]).tolist()}
        assert sorted(order) == [*range(8)]
        permutations.add(order)
    assert len(permutations) == 3


def test_health_metrics(path):
    task = SlowRegression([0], 300, log_every=300, hidden=[4], lr=1e-9)
    (weights, bias), (onward, _) = task.network.layers(task.flat)
    bias[0] = torch.tensor([-100.0, 10, 10, 10])
    fit(task)
    singular = torch.linalg.svdvals((task.stream(100, 300)[0][0] @ weights[0].T + bias[0]).relu().double())[:3]
    shares, size = singular / singular.sum(), torch.cat([weights.flatten(), onward.flatten()]).abs().mean()
    np.testing.assert_allclose(task.history.values()[0, 1:, 0], [25, size, (shares**-shares).prod()], 1e-4)


@pytest.mark.parametrize("kind", [Gradient, Signed])
def test_weight_criteria_follow_the_learning_weights(path, kind):
    task = SlowRegression([0], 50, log_every=50, window=20, lr=0.05)
    reference = ContinualBackprop([(w[0], b[0]) for w, b in task.network.layers(task.flat)], "relu", 0.05, 0)
    fit(task, replacer := GenerateAndTest(kind(0.9), every=1000))
    trace = 0
    for x, y in zip(*(part[0] for part in task.stream(0, 50)), strict=True):
        error = (reference.step(x, y)[-1] - y).detach()
        g = -reference.before[1] * reference.layers[1][0].grad
        trace = 0.9 * trace + 0.1 * (g.abs() if kind is Gradient else g + 3 * (g / (2 * error)) ** 2)
    np.testing.assert_allclose(replacer.state["criterion"]["trace"], trace, 1e-3, 1e-6)
