"""Each kind of layer is scored as autograd scores it, one example at a time."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from transformers.pytorch_utils import Conv1D

import regrow
from regrow.callbacks import WeightPruner
from regrow.criteria import Activation, Gradient, Ideal, Magnitude, Signed
from regrow.errors import InputError, SettingWarning


class Net(nn.Module):
    """`run(self, x)` gives a vector for each example."""

    def __init__(self, run, **modules):
        super().__init__()
        self.run = run
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.run(self, x).reshape(x.shape[0], -1)


class Padded(nn.Conv2d):
    def forward(self, x):
        return super().forward(functional.pad(x, (1, 0, 0, 1))).tanh()


class Masked(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight * (torch.arange(self.in_features) % 2), self.bias)


class ByHand(nn.Linear):
    def forward(self, x):
        return (x @ self.weight.T).sin()


def alone(layer):
    return Net(lambda net, x: net.layer(input=x) if type(layer) is nn.Linear else net.layer(x), layer=layer)


def packed(net, x):
    lengths = 1 + (x[:, 0, 0] > 0) + 2 * (x[:, 0, 1] > 0)
    sequence, (h, c) = net.layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return torch.cat([pad_packed_sequence(sequence, True, total_length=4)[0].flatten(1), h[-1], c[0]], 1)


def tied():
    net = Net(lambda net, x: net.head(net.table(x).tanh()), table=nn.Embedding(7, 3), head=nn.Linear(3, 7))
    net.head.weight = net.table.weight
    return net


def attention(run, **settings):
    return Net(lambda net, x: run(net.layer, x)[0], layer=nn.MultiheadAttention(4, 2, batch_first=True, **settings))


KINDS = {
    "called by keyword": (lambda: alone(nn.Linear(4, 3)), (4,)),
    "transposed": (lambda: alone(nn.ConvTranspose2d(2, 3, (3, 2), (2, 1), (1, 0), (1, 0))), (2, 3, 3)),
    "transposed, grouped, dilated": (lambda: alone(nn.ConvTranspose1d(4, 6, 2, 3, 3, groups=2, dilation=2)), (4, 5)),
    "depthwise": (lambda: alone(nn.Conv2d(3, 3, 2, groups=3, padding=1)), (3, 3, 3)),
    "own padding": (lambda: alone(Padded(2, 3, 2)), (2, 3, 3)),
    "masked": (lambda: alone(Masked(4, 3)), (4,)),
    "matmul": (lambda: alone(ByHand(4, 4, bias=False)), (2, 4)),
    "gpt-2": (lambda: Net(lambda net, x: net.layer(x), layer=Conv1D(3, 4)), (1, 4)),
    "gpt-2, sequence": (lambda: Net(lambda net, x: net.layer(x), layer=Conv1D(3, 4)), (5, 4)),
    "self-attention": (lambda: attention(lambda layer, x: layer(x, x, x)), (3, 4)),
    "cross-attention": (lambda: attention(lambda layer, x: layer(x[:, :1], y := 2 * x, y, need_weights=False)), (3, 4)),
    "three projections": (lambda: attention(lambda f, x: f(x, x[..., :2], x[..., 1:]), kdim=2, vdim=3), (3, 4)),
    "lstm": (
        lambda: Net(lambda net, x: net.layer(x.transpose(0, 1))[0].transpose(0, 1), layer=nn.LSTM(2, 3, 2)),
        (4, 2),
    ),
    "packed lstm": (lambda: Net(packed, layer=nn.LSTM(2, 3, 2, bidirectional=True, proj_size=2)), (4, 2)),
    "gru": (lambda: Net(lambda n, x: n.layer(x, x[None, :, 0])[1][0], layer=nn.GRU(2, 2, batch_first=True)), (4, 2)),
    "rnn": (lambda: Net(lambda n, x: n.layer(x)[0], layer=nn.RNN(2, 3, 1, "relu", False, True)), (4, 2)),
    "cell": (lambda: Net(lambda n, x: n.layer(x[:, 1], n.layer(x[:, 0]))[0], layer=nn.LSTMCell(2, 3)), (2, 2)),
    "embedding": (lambda: alone(nn.Embedding(7, 3, padding_idx=0)), None),
    "tied embedding": (tied, None),
}


def one_step(name, criterion):
    """The network, its inputs, each example's loss, and each weight's score in the parameter's shape."""
    torch.manual_seed(0)
    make, shape = KINDS[name]
    net, x = make(), torch.randn(5, *shape) if shape else torch.randint(7, (5, 6))
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.5)
    targets = torch.randn_like(net(x))

    def loss(examples):
        return (net(x[examples]) - targets[examples]).square().sum(dim=1).mean()

    optimizer, pruner = (
        torch.optim.SGD(net.parameters(), 0),
        WeightPruner(criterion, 9, layers=None if shape else nn.Embedding, anchor=False),
    )
    with regrow.attach(net, optimizer, pruner):
        loss(slice(None)).backward()
        optimizer.step()
        parts = zip(pruner.part.weights, pruner.state["criterion"]["trace"][0].split(pruner.part.sizes), strict=True)
        scores = {weight.name: 2 * weight.shaped(part) for weight, part in parts}
    assert scores.keys() == {name for name, _ in net.named_parameters() if "weight" in name}
    return net, x, [loss([n]) for n in range(5)], scores


@pytest.mark.parametrize("kind", [Gradient, Signed])
@pytest.mark.parametrize("name", KINDS)
def test_scores_from_each_examples_gradient(path, name, kind):
    net, _, losses, scores = one_step(name, kind(0.5))
    for key, score in scores.items():
        weight = net.get_parameter(key)
        g = torch.stack([-weight * torch.autograd.grad(loss, weight, retain_graph=True)[0] for loss in losses])
        squares = torch.stack([each.square() / (4 * loss) for each, loss in zip(g, losses, strict=True)])
        expected = g.abs().mean(0) if kind is Gradient else (g + 3 * squares).mean(0)
        torch.testing.assert_close(score, expected.detach(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["transposed", "transposed, grouped, dilated", "gpt-2, sequence", "embedding"])
def test_the_mean_size_of_a_weights_input(name):
    """It is the gradient of the layer's mean output, given absolute inputs."""
    net, x, _, scores = one_step(name, Activation(0.5))
    net.layer.padding_idx, weight = None, net.layer.weight
    outputs = net.layer(x.abs())
    width = outputs.shape[1 if "transposed" in name else -1]
    torch.testing.assert_close(
        scores["layer.weight"], weight.abs() * torch.autograd.grad(outputs.mean() * width, weight)[0]
    )


def test_attention_and_recurrent_layers_meet_their_own_inputs():
    net, x, _, scores = one_step("cross-attention", Activation(0.5))
    sizes = torch.stack([x[:, 0].abs().mean(0), *[2 * x.abs().mean((0, 1))] * 2]).repeat_interleave(4, dim=0)
    torch.testing.assert_close(scores["layer.in_proj_weight"], net.layer.in_proj_weight.abs() * sizes)
    net, x, _, scores = one_step("rnn", Activation(0.5))
    earlier = net.layer(x)[0][:, :-1].abs().sum((0, 1)) / 20
    torch.testing.assert_close(scores["layer.weight_hh_l0"], net.layer.weight_hh_l0.abs() * earlier)


@pytest.mark.parametrize("name", ["transposed, grouped, dilated", "gpt-2", "gru", "embedding"])
def test_dropping_a_weight_drops_that_weight(name):
    net, x, _, scores = one_step(name, Ideal(0.5))
    for key, score in scores.items():
        for place in range(score.numel()):
            twin = copy.deepcopy(net)
            twin.get_parameter(key).data.view(-1)[place] = 0
            assert score.flatten()[place].item() == pytest.approx((twin(x) - net(x)).abs().sum().item() / 5, 1e-3, 1e-5)


def pruned(net, **settings):
    optimizer, pruner = (
        torch.optim.SGD(net.parameters(), 0),
        WeightPruner(Magnitude(), 1, sparsity=0.5, end=1, **settings),
    )
    with regrow.attach(net, optimizer, pruner):
        sum(parameter.sum() for parameter in net.parameters()).backward()
        optimizer.step()
    return pruner


def test_the_start_says_what_is_covered_and_what_is_not(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("regrow"), "propagate", True)
    net = nn.ModuleDict({"lm": tied(), "body": nn.Linear(4, 6), "head": nn.Linear(6, 2), "odd": nn.Bilinear(2, 2, 2)})
    with pytest.warns(SettingWarning, match=r"cannot work on odd\.weight .*Bilinear"):
        pruner = pruned(net, exclude="head")
    assert "24 weights in 1 layer, 37% of the model's" in caplog.text
    assert list(pruner.coverage.items())[:3] == [
        ("body.weight", "covered"),
        ("lm.table.weight", "an embedding, taken only if named"),
        ("head.weight", "not chosen"),
    ]
    assert [int((p == 0).sum()) for name, p in net.named_parameters() if "weight" in name] == [0, 12, 0, 0]


def test_exclude_must_name_something_and_leave_something():
    for exclude, message in ("tail", "tail matches no module"), (nn.Linear, "leaves none"):
        with pytest.raises(InputError, match=message):
            pruned(alone(nn.Linear(2, 2)), exclude=exclude)
    net = tied()
    net.extra = nn.Linear(2, 2)
    assert list(pruned(net, layers=["table", "extra"], exclude="head").masks) == ["extra.weight"]
