"""An export must equal its model on inputs that it was not shown."""

import copy
import pickle
import warnings

import pytest
import torch
from models import Plain, mlp, same_state, transformer
from torch import fx, nn

import regrow
from regrow.callbacks import WeightPruner
from regrow.criteria import Gradient
from regrow.errors import InputError, SettingWarning
from regrow.models import export
from regrow.models.perceptron import perceptron

L = nn.Linear


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exported(net, *example, kept=None):
    """`kept` is the warning to expect."""
    before = copy.deepcopy(net)
    no_warning = warnings.catch_warnings(action="error", category=SettingWarning)
    with pytest.warns(SettingWarning, match=kept) if kept else no_warning:
        small = export(net, *example)
    assert same_state(net, before)
    other = [3 * torch.randn_like(x) if torch.is_tensor(x) and x.is_floating_point() else x for x in example]
    torch.testing.assert_close(small(*other), net.eval()(*other), rtol=0, atol=2e-6)
    return small


def silence(layer, constants):
    """Its first units lose their incoming weights."""
    layer.weight.data[: len(constants)], layer.bias.data[: len(constants)] = 0, torch.tensor(constants)


@pytest.mark.parametrize("constant", [1.0, 2e-4], ids=["large", "within the checks tolerance"])
@pytest.mark.parametrize(
    ("reader", "width"),
    [
        (lambda: nn.Conv2d(5, 2, 3), 2),
        (lambda: nn.Conv2d(5, 2, 3, padding=1), 3),
        (lambda: nn.Conv2d(5, 2, 3, padding=(0, 1)), 3),
        (lambda: nn.Conv2d(5, 2, 3, padding="same"), 3),
        (lambda: nn.ConvTranspose2d(5, 2, 3, stride=2), 3),
    ],
    ids=["valid", "zeros", "one side", "same", "transposed"],
)
def test_a_constant_channel_stays_where_the_next_layer_meets_it_unevenly(reader, width, constant):
    """Channel 0 is a constant, channel 1 is always 0, and nothing reads channel 4."""
    net = nn.Sequential(nn.Conv2d(2, 5, 1), nn.ReLU(), reader())
    silence(net[0], [constant, -1])
    net[2].weight.data.movedim(0 if net[2].transposed else 1, 0)[4] = 0
    assert exported(net, torch.randn(2, 2, 4, 4))[0].out_channels == width


def test_removing_units_leaves_others_dead_in_both_directions():
    net = nn.Sequential(L(3, 4), nn.Tanh(), L(4, 4), nn.Tanh(), L(4, 2))
    silence(net[0], [0.5])
    net[2].weight.data[0, 1:] = 0  # Unit 0 reads only the constant.
    net[2].weight.data[:3, 3], net[4].weight.data[:, 3] = 0, 0  # Unit 3 feeds only one that nothing reads.
    small = exported(net, torch.randn(5, 3))
    assert (small[0].out_features, small[2].out_features) == (2, 2)


def test_a_layer_keeps_one_unit():
    net = nn.Sequential(L(3, 4), nn.ReLU(), L(4, 2))
    net[2].weight.data.zero_()
    assert exported(net, torch.randn(5, 3))[0].out_features == 1


def test_a_layer_with_nothing_to_cut_is_left_as_it_was():
    net = nn.Sequential(L(3, 1), nn.ReLU(), L(1, 2, bias=False))
    silence(net[0], [1.0])
    assert same_state(exported(net, torch.randn(5, 3)), net)


def test_a_unit_that_is_always_0_needs_no_bias():
    net = nn.Sequential(L(3, 4), nn.ReLU(), L(4, 2, bias=False))
    silence(net[0], [-1.0])
    small = exported(net, torch.randn(5, 3))
    assert (small[0].out_features, small[2].bias) == (3, None)


class Forked(nn.Sequential):
    def forward(self, x):
        h = self[0](x)
        return self[1](h.tanh()) + self[2](h.sigmoid())


def test_each_reader_takes_over_its_own_constant_and_keeps_a_unit_alive():
    net = Forked(L(3, 5), L(5, 2), L(5, 2))
    silence(net[0], [0.5])
    net[1].weight.data[:, 1:3], net[2].weight.data[:, 2:4] = 0, 0
    assert exported(net, torch.randn(5, 3))[0].out_features == 3


class Gated(nn.Sequential):
    def forward(self, x):
        return self[2](self[0](x) * self[1](x))


def test_a_gated_unit_is_constant_only_if_both_its_factors_are():
    net = Gated(L(3, 4), L(3, 4), L(4, 2))
    silence(net[0], [0.5, 0.5])
    silence(net[1], [2.0])
    assert exported(net, torch.zeros(1, 3))[0].out_features == 3


def test_a_depthwise_layer_passes_a_constant_on():
    net = nn.Sequential(nn.Conv1d(2, 4, 1), nn.Conv1d(4, 4, 2, groups=4), nn.Conv1d(4, 2, 1))
    silence(net[0], [0.5, 1.0])
    assert exported(net, torch.randn(2, 2, 5))[0].out_channels == 2


def test_sparse_weights_make_no_unit_constant_and_stop_no_constant_from_moving():
    net = nn.Sequential(L(3, 4), nn.Tanh(), L(4, 2))
    silence(net[0], [0.5])
    net[0].weight.data[1, 0], net[2].weight.data[0, 0] = 0, 0
    assert exported(net, torch.randn(1, 3))[0].out_features == 3


class Twice(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).tanh()) + self[1](self[0](-x).tanh())


def test_a_reader_that_runs_twice_takes_over_a_constant_once():
    net = Twice(L(3, 4), L(4, 2))
    silence(net[0], [0.5])
    assert exported(net, torch.randn(5, 3))[0].out_features == 3


class Tempered(nn.Sequential):
    def forward(self, x, temperature=2.0):
        return self[1]((self[0](x) / temperature).sigmoid())


@pytest.mark.parametrize("example", [(), (3,)], ids=["default", "given"])
def test_a_constant_stays_if_a_numeric_argument_could_change_it(example):
    net, x = Tempered(L(3, 4), L(4, 2)), torch.randn(5, 3)
    silence(net[0], [0.5])
    torch.testing.assert_close(exported(net, x, *example)(x, 7.0), net(x, 7.0))


class Leaky(nn.Sequential):
    """The units also reach the output on a way that no trace can follow, but only if the input is not 0."""

    def forward(self, x):
        h = self[0](x).sigmoid()
        return self[1](h) + x[:, :1] * torch.tensor(h.tolist()).sum(1, keepdim=True)


def test_a_cut_is_checked_on_a_varied_example_and_undone_with_its_constants():
    net = Leaky(L(3, 4), L(4, 2))
    silence(net[0], [0.5])
    assert same_state(exported(net, torch.zeros(5, 3), kept=r"of 0 \(without them the model's outputs change"), net)


def test_a_cut_that_is_undone_does_not_stop_the_others():
    net = nn.Sequential(L(3, 4), nn.Tanh(), L(4, 4), nn.Tanh(), L(4, 3), Leaky(L(3, 4), L(4, 2)))
    net[2].weight.data[:3, 3], net[4].weight.data[:, 3], net[5][1].weight.data[:, 0] = 0, 0, 0
    small = exported(net, torch.randn(5, 3), kept=r"of 5\.0 \(")
    assert (small[0].out_features, small[2].out_features) == (3, 3)


class Picky(nn.Sequential):
    def forward(self, x, tokens, cached=False):
        assert not cached
        assert x.max() <= 1 or x.max() > 2
        return self[2](self[1](self[0](tokens) + x).relu())


def test_a_model_may_refuse_the_variations_of_its_example():
    net = Picky(nn.Embedding(2, 3), L(3, 4), L(4, 2))
    net[2].weight.data[:, 0] = 0
    assert exported(net, torch.ones(5, 3), torch.ones(5, dtype=torch.long))[1].out_features == 3


class Spelled(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).relu().view(-1, 4))


class Untraceable(Spelled):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Counted(nn.Sequential):
    def forward(self, x):
        h = self[0](x).relu()
        return self[1](h) * h.view(-1, 4).size(1)


@pytest.mark.parametrize(("kind", "graph"), [(Spelled, True), (Untraceable, False), (Counted, False)])
def test_a_model_becomes_a_graph_only_if_that_lets_units_go(kind, graph):
    net = kind(L(3, 4), L(4, 2))
    net[1].weight.data[:, 0] = 0
    small = exported(net, torch.randn(5, 3), kept=None if graph else "without them the model fails")
    assert (isinstance(small, fx.GraphModule), small.get_submodule("0").out_features) == (graph, 4 - graph)


def test_a_model_becomes_a_graph_even_if_other_units_must_stay():
    net = nn.Sequential(Spelled(L(3, 4), L(4, 5)), nn.LayerNorm(5), L(5, 2))
    net[0][1].weight.data[:, 0], net[2].weight.data[:, 0] = 0, 0
    assert exported(net, torch.randn(5, 3), kept=r"of 0\.1 \(").get_submodule("0.0").out_features == 3


def test_a_graph_gets_its_sizes_back_when_a_cut_is_undone():
    net = Plain(Counted(L(3, 4), L(4, 2)))
    net.network[1].weight.data[:, 0] = 0
    assert isinstance(exported(net, torch.randn(5, 3), kept="outputs change"), fx.GraphModule)


class Switching(Plain):
    def forward(self, x, doubled=False):
        return self.network(x) * (2 if doubled else 1)


def test_a_lightning_module_keeps_its_flags_as_the_example_has_them():
    assert isinstance(exported(Switching(mlp()), torch.randn(5, 6)), fx.GraphModule)


def test_the_copy_is_of_torchs_own_layers_for_inference():
    net = perceptron([3, 4, 2], "relu", dropout=0.5, drop_connect=0.5)
    net(x := torch.randn(5, 3)).sum().backward()
    small = exported(net, x)
    assert [type(module) for module in small] == [nn.Flatten, nn.Dropout, L, nn.ReLU, nn.Dropout, L]
    assert (small.training, [parameter.grad for parameter in small.parameters()]) == (False, [None] * 4)


def test_a_copy_made_during_a_run_holds_none_of_its_hooks():
    net, x = mlp(), torch.randn(5, 6)
    with regrow.attach(net, optimizer := torch.optim.SGD(net.parameters()), WeightPruner(Gradient(), every=9)):
        net(x).sum().backward()
        optimizer.step()
        assert b"regrow" not in pickle.dumps(export(net, x))


class Compiled(nn.Module):
    """As `torch.compile` wraps a module. That takes seconds to load."""

    def __init__(self, module):
        super().__init__()
        self._orig_mod = module

    def forward(self, *arguments):
        return self._orig_mod(*arguments)


def test_compiled_modules_are_unwrapped():
    net = Compiled(Tempered(L(3, 4), Compiled(L(4, 2))))
    silence(net._orig_mod[0], [0.5])
    small = exported(net, torch.randn(5, 3))
    assert (type(small), type(small[1]), small[0].out_features) == (Tempered, L, 4)


class Opaque(nn.Module):
    def forward(self, h):
        return torch.einsum("b...,...->b...", h, torch.ones(h.shape[1:]))


def test_only_hidden_units_that_are_dead_and_must_stay_are_named():
    net = nn.Sequential(L(6, 6), Opaque(), *transformer())
    for layer in net[2].self_attn.out_proj, net[-1]:
        silence(layer, [0.5])
    net[0].weight.data[:, 0] = 0
    net[0].add_module("idle", L(1, 1))
    silence(net[0].idle, [0.5])
    exported(net, torch.randn(2, 4, 6))


def test_dead_units_of_a_transposed_convolution_are_named_by_their_own_axis():
    net = nn.Sequential(nn.ConvTranspose1d(2, 3, 2), Opaque(), nn.Conv1d(3, 2, 1))
    net[0].weight.data[0] = 0
    exported(net, torch.randn(2, 2, 4))
    net[0].weight.data[:, 0] = 0
    exported(net, torch.randn(2, 2, 4), kept="dead units of 0")


@pytest.mark.parametrize(("reads", "width"), [(3, 3), (4, 4)])
def test_units_stay_only_if_an_idle_layer_is_wide_enough_to_read_them(reads, width):
    net = nn.Sequential(L(3, 4), nn.ReLU(), L(4, 2))
    net[1].add_module("idle", nn.Sequential(L(reads, 1), L(1, 9)))
    exported(net, x := torch.randn(5, 3))
    net[2].weight.data[:, 0] = 0
    assert exported(net, x, kept="may read them" if width == 4 else None)[0].out_features == width


class Silent(nn.Sequential):
    def forward(self, x):
        return None


class Remembering(nn.Sequential):
    def forward(self, x):
        return x * (id(self) == self.original)


def test_a_model_that_cannot_be_checked_or_copied_is_refused():
    with pytest.raises(InputError, match="returns no tensor"):
        export(Silent(L(3, 2)), torch.ones(3))
    net = Remembering(L(3, 2))
    net.original = id(net)
    with pytest.raises(InputError, match="in a plain copy of it, the model's outputs change"):
        export(net, torch.ones(3))
