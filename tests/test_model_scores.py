"""The criteria on users' models, against autograd and forward passes one example at a time."""

import copy

import pytest
import torch
from helpers import fit, small_prune_task
from lightning.pytorch.plugins.precision import MixedPrecision
from models import SHAPES, Plain, batches, convnet, mlp, same_state, seeded, transformer
from torch import nn

import regrow
from regrow.callbacks import WeightPruner
from regrow.criteria import Activation, Dropout, Formula, Gradient, Ideal, Magnitude, Signed, Traced
from regrow.errors import InputError
from regrow.ops import mlp as fixed
from regrow.ops import random
from regrow.views import Term


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.last(self.second(self.first(x).tanh()).tanh())


def chain(*modules):
    return seeded(lambda: nn.Sequential(*(make() for make in modules), nn.Flatten(), nn.LazyLinear(3)))


NETWORKS = {
    "linear": (mlp, (6,)),
    "tied": (seeded(Twice), (6,)),
    "sequence": (chain(lambda: nn.Linear(6, 5), lambda: nn.ReLU(inplace=True)), (4, 6)),
    "conv1d": (chain(lambda: nn.Conv1d(2, 3, 2, padding="same", dilation=2, padding_mode="circular")), (2, 5)),
    "conv2d": (chain(lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=1, groups=2), nn.Tanh), (4, 4, 3)),
    "conv3d": (chain(lambda: nn.Conv3d(1, 2, 2)), (1, 3, 3, 2)),
}


def build(name):
    make, shape = NETWORKS[name]
    network = make()
    network(torch.zeros(1, *shape))
    return network, shape


def weights_of(network):
    return [parameter for name, parameter in network.named_parameters() if name.endswith("weight")]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def example_gradients(network, x, y):
    losses = nn.functional.cross_entropy(network(x), y, reduction="none")
    return torch.stack([flat(torch.autograd.grad(loss, weights_of(network), retain_graph=True)) for loss in losses])


def mean_inputs(network, x):
    """Each weight's mean |input|: the gradient of a layer's mean output, given absolute inputs."""
    seen = {}

    def note(layer, inputs, output):
        with torch.enable_grad():
            total = layer.forward(inputs[0].detach().abs()).mean() * len(layer.weight)
            seen.setdefault(layer.weight, []).append(torch.autograd.grad(total, layer.weight)[0])

    twin = copy.deepcopy(network)
    for layer in twin.modules():
        if hasattr(layer, "weight"):
            layer.register_forward_hook(note)
    twin(x)
    return flat(torch.stack(seen[weight]).mean(0) for weight in weights_of(twin))


def change_without(network, x, positions):
    twin = copy.deepcopy(network)
    values = flat(weights_of(twin)).index_fill(0, positions, 0)
    nn.utils.vector_to_parameters(values, weights_of(twin))
    return (twin(x) - network(x)).abs().sum(1).mean().item()


def expected_step(kind, network, x, y, step, trace):
    w = flat(weights_of(network))
    if kind is Dropout:
        members = torch.arange(len(w))[None]
        for dropped in random.subsets(random.keys([5], "dropout"), 2 * step, 2, len(w) // 10, members)[0].long():
            trace[dropped] = 0.9 * trace[dropped] + 0.1 * change_without(network, x, dropped)
        return trace
    if kind is Ideal:
        z = torch.tensor([change_without(network, x, position) for position in torch.arange(len(w))[:, None]])
    elif kind is Activation:
        z = w.abs() * mean_inputs(network, x)
    else:
        g = w * example_gradients(network, x, y)
        pulls = (network(x).softmax(1) - nn.functional.one_hot(y, 3)).norm(dim=1, keepdim=True).detach()
        z = g.abs().mean(0) if kind is Gradient else (3 * (g / pulls).square() - g).mean(0)
    return 0.9 * trace + 0.1 * z


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("kind", [Activation, Gradient, Dropout, Ideal, Signed])
def test_traces_while_the_weights_learn(path, name, kind):
    network, shape = build(name)
    data, twin = batches(shape, 16), copy.deepcopy(network)
    criterion = Dropout(0.1, 0.9, 2) if kind is Dropout else kind(0.9)
    fit(Plain(network), pruner := WeightPruner(criterion, every=100, seed=5, anchor=False), data=data, max_epochs=1)
    trace, optimizer = torch.zeros(len(flat(weights_of(twin)))), torch.optim.SGD(twin.parameters(), 0.05)
    for step, (x, y) in enumerate(data):
        trace = expected_step(kind, twin, x, y, step, trace)
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(pruner.state["criterion"]["trace"][0], trace, rtol=1e-3, atol=1e-7)


def test_signed_without_labels_estimates_the_squared_output_change():
    network, data = mlp(), batches(count=4, size=4)
    pruner = WeightPruner(Signed(0.999, 1, labels=False), every=10**6, seed=0, anchor=False)
    fit(Plain(network, lr=0), pruner, data=data, max_epochs=600)
    outputs, weights = network(next(iter(data))[0]).flatten(), weights_of(network)
    slopes = torch.stack([flat(torch.autograd.grad(f, weights, retain_graph=True)) for f in outputs])
    expected = (slopes * flat(weights)).square().sum(0) / 4 * (1 - 0.999**600)
    torch.testing.assert_close(pruner.state["criterion"]["trace"][0], expected, rtol=0.2, atol=1e-9)


def trace_of(criterion, network, data, layers=None, **settings):
    pruner = WeightPruner(criterion, every=100, seed=0, layers=layers, anchor=False)
    fit(Plain(network), pruner, data=data, max_epochs=1, **settings)
    return pruner.state["criterion"]["trace"]


def scaling(scale):
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]}


@pytest.mark.parametrize("criterion", [Gradient(0.9), Activation(0.9), Dropout(0.1, 0.9), Signed(0.9)], ids=type)
def test_scores_ignore_accumulation_and_the_loss_scale(criterion):
    plain = trace_of(criterion, mlp(nn.Tanh), batches())
    torch.testing.assert_close(trace_of(criterion, mlp(nn.Tanh), batches(size=2), accumulate_grad_batches=4), plain)
    for settings in scaling(4.0), scaling(1024.0), {"precision": "bf16-mixed"}:
        trace = trace_of(criterion, mlp(nn.Tanh), batches(), **settings)
        torch.testing.assert_close(trace, plain, rtol=0.05, atol=0.05 * plain.max().item())


@pytest.mark.parametrize("criterion", [Gradient(), Activation()], ids=type)
def test_an_overflowed_step_leaves_the_traces_alone(criterion):
    assert not trace_of(criterion, mlp(), batches(), **scaling(2.0**60)).any()


def test_a_sequence_may_come_first():
    class Swap(nn.Module):
        def forward(self, x):
            return x.transpose(0, 1)

    first, second = transformer(), transformer(batch_first=False)
    second = nn.Sequential(Swap(), second[0], Swap(), *second[1:])
    traces = [trace_of(Gradient(), net.eval(), batches((4, 6)), "*.linear?") for net in (first, second)]
    torch.testing.assert_close(*traces)


@pytest.mark.parametrize("make", [convnet, transformer])
@pytest.mark.parametrize("criterion", [Dropout(0.1, k=2), Signed(labels=False), Gradient(), Magnitude()], ids=type)
def test_watching_changes_no_bit_of_training(make, criterion):
    """Batch-norm statistics, dropout draws, gradients and Adam's moments would all show."""
    models = []
    for callbacks in (
        [],
        [WeightPruner(criterion, every=2, sparsity=0, layers=["*.linear?"] if make is transformer else None)],
    ):
        models.append(Plain(make(), torch.optim.AdamW))
        fit(models[-1], *callbacks, data=batches(SHAPES[make]), max_epochs=2)
    assert same_state(*models)


def test_the_extra_pass_meets_the_same_dropout_draws():
    network = mlp(dropout=0.5)
    with torch.no_grad():
        network[0].weight[:] = 0
    assert not trace_of(Dropout(0.5), network, batches(count=8), "network.0").any()


@pytest.mark.parametrize("criterion", [Activation(), Gradient()], ids=type)
def test_a_layer_that_cannot_be_observed_raises(criterion):
    model = Plain(mlp())
    model.spare = nn.Linear(2, 2)
    with pytest.raises(InputError, match=r"cannot observe spare\.weight"):
        fit(model, WeightPruner(criterion, every=2), data=batches(), max_epochs=1)


def test_a_frozen_layer_has_no_gradient_score():
    network = mlp()
    network[0].requires_grad_(False)
    with pytest.raises(InputError, match=r"No gradient reaches network\.0\.weight"):
        fit(Plain(network), WeightPruner(Gradient(), 2, layers="network.0"), data=batches(), max_epochs=1)
    assert trace_of(Activation(), network, batches(), "network.0").all()
    assert trace_of(Dropout(0.5), network, batches(), "network.0").any()


def test_a_criterion_in_plain_torch_runs_on_a_users_model():
    class Own(Traced):
        def window_sum(self, view):
            def layer_sum(n):
                return (view.example_weights(self.decay, n)[:, None] * view.output_gradients(n).abs()).mT @ view.inputs(
                    n
                ).abs()

            return view.join(layer_sum) * view.weights.abs()

    torch.testing.assert_close(trace_of(Own(), mlp(), batches()), trace_of(Gradient(), mlp(), batches()))


TERMS = [
    Term(q, form, 0.7) for q in ("contribution", "loss_change", "output_change") for form in ("plain", "abs", "square")
]


class Given(Formula):
    def __init__(self, *terms):
        super().__init__(0.9)
        self.terms = terms


@pytest.mark.parametrize("criterion", [Signed(0.9), Gradient(0.9), Activation(0.9), *map(Given, TERMS)])
@pytest.mark.parametrize("whole", [True, False], ids=["one module", "layer by layer"])
def test_a_formula_is_the_same_on_a_streaming_task_and_on_a_users_copy_of_it(path, criterion, whole):
    task = small_prune_task([0], 6, [5, 4], steps=30)
    fit(task, streamed := WeightPruner(criterion, every=100))
    layers = [nn.Linear(*shape[::-1], bias=False) for shape in task.shapes]
    for layer, weights in zip(layers, fixed.matrices(task.weights[0], task.shapes), strict=True):
        layer.weight.data.copy_(weights)
    network = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), nn.Sequential(layers[2], nn.Sigmoid()))
    optimizer, data = torch.optim.SGD(network.parameters(), 0), task.data.train
    with regrow.attach(network, optimizer, attached := WeightPruner(criterion, every=100, anchor=False)):
        for pick in random.integers(random.keys([0], "stream"), 0, 30, len(data))[0]:
            optimizer.zero_grad()
            x = data[pick[None]]
            f = network(x) if whole else network[4](layers[1](layers[0](x).relu()).relu())
            (f - data.labels[pick]).square().sum().backward()
            optimizer.step()
    ours, theirs = (pruner.state["criterion"]["trace"].float() for pruner in (attached, streamed))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5 * theirs.abs().max())


def test_signed_finds_the_outputs_of_a_network_that_returns_only_its_loss():
    class WithLoss(Plain):
        def forward(self, x, y):
            return nn.functional.cross_entropy(self.network(x), y)

        def training_step(self, batch):
            return self(*batch)

    fit(WithLoss(mlp()), pruner := WeightPruner(Signed(0.9), 100, anchor=False), data=batches(), max_epochs=1)
    torch.testing.assert_close(pruner.state["criterion"]["trace"], trace_of(Signed(0.9), mlp(), batches()))


def test_a_subclass_of_a_built_in_criterion_may_read_more_than_its_parent():
    class Louder(Activation):
        def window_sum(self, view):
            return 2 * view.trace_sum(self.decay, Term("loss_change", "abs"))

    torch.testing.assert_close(trace_of(Louder(), mlp(), batches()), 2 * trace_of(Gradient(), mlp(), batches()))
