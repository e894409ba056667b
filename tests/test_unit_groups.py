"""Groups of units are found from a real run, however the code between the layers is spelled."""

import pytest
import torch
from test_layer_kinds import Net
from torch import nn
from torch.nn import functional

import regrow
from regrow.callbacks import GenerateAndTest
from regrow.criteria import Activation, Contribution, Magnitude, Refit
from regrow.errors import InputError, SettingWarning
from regrow.merging import LeastSquares, merge_units
from regrow.models import Group, export

L, IMAGE, VECTOR = nn.Linear, (3, 4, 4), (6,)


def conv(inputs, outputs=8, **settings):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **settings)


def pooled(pool, width):
    return lambda: Net(lambda n, x: n.out(pool(n.a(x).relu())), a=conv(3), out=L(width, 2)), IMAGE, ["a"]


def excite(n, x):
    h = n.depthwise(n.a(x).relu()).relu()
    return n.out(h * n.up(n.down(h.mean((2, 3), keepdim=True)).tanh()).sigmoid())


def dense_block(n, x):
    x = torch.cat([x, n.a(x)], 1)
    return n.out(n.norm(torch.cat([x, n.b(x.relu())], 1)).relu())


def twice(n, x):
    return n.out(n.a(x).relu()) + n.out(n.b(x.flip(1)).relu())


def tied():
    net = Net(
        lambda n, x: n.out(n.a(x).relu()) * n.other(n.b(-x).relu()), a=L(6, 8), b=L(6, 8), out=L(8, 2), other=L(8, 2)
    )
    net.b.weight, net.b.bias = net.a.weight, net.a.bias
    return net


CUTTABLE = {
    "flatten": pooled(lambda h: torch.flatten(h, 1), 128),
    "reshape": pooled(lambda h: h.reshape(len(h), -1), 128),
    "spelled out": pooled(lambda h: h.view(-1, 8 * 4 * 4), 128),
    "channels last": pooled(lambda h: h.permute(0, 2, 3, 1).flatten(1), 128),
    "tokens": pooled(lambda h: h.flatten(2).transpose(1, 2)[:, 0], 8),
    "amax": pooled(lambda h: h.amax(dim=(-1, -2)), 8),
    "two pools": pooled(lambda h: torch.cat([functional.max_pool2d(h, 4), h.mean((2, 3), True)], 1).squeeze(), 16),
    "resized": pooled(lambda h: functional.interpolate(functional.pad(h, (1, 1)), size=2).flatten(1), 32),
    "transposed": (
        lambda: Net(
            lambda n, x: n.out(n.a(x).relu()), a=nn.ConvTranspose2d(3, 8, 2, 2), out=nn.ConvTranspose2d(8, 2, 2)
        ),
        IMAGE,
        ["a"],
    ),
    "concatenated": (
        lambda: Net(dense_block, a=conv(3), b=conv(11), norm=nn.BatchNorm2d(19), out=conv(19, 2)),
        IMAGE,
        ["a", "b"],
    ),
    "depthwise, excited": (
        lambda: Net(excite, a=conv(3), depthwise=conv(8, groups=8), down=conv(8), up=conv(8), out=conv(8, 2)),
        IMAGE,
        ["a", "down"],
    ),
    "gated": (
        lambda: Net(lambda n, x: n.out(functional.silu(n.a(x)) * n.b(x)), a=L(6, 8), b=L(6, 8), out=L(8, 2)),
        VECTOR,
        ["a"],
    ),
    "glu": (lambda: Net(lambda n, x: n.out(functional.glu(n.a(x))), a=L(6, 16), out=L(8, 2)), VECTOR, ["a"]),
    "chunked": (
        lambda: Net(lambda n, x: n.out(torch.mul(*n.a(x).chunk(2, -1))), a=L(6, 16), out=L(8, 2)),
        VECTOR,
        ["a"],
    ),
    "reused reader": (lambda: Net(twice, a=L(6, 8), b=L(6, 8), out=L(8, 2)), VECTOR, ["a"]),
    "tied producers": (tied, VECTOR, ["a"]),
    "residual": (
        lambda: Net(lambda n, x: n.out((h := n.a(x)) + n.b(h.relu())), a=conv(3), b=conv(8), out=conv(8, 2)),
        IMAGE,
        ["a"],
    ),
}


def built(make, shape):
    torch.manual_seed(0)
    return make().eval(), torch.randn(12, *shape)


def replaced(net, x, criterion=None, steps=1, **settings):
    optimizer, replacer = (
        torch.optim.SGD(net.parameters(), 0),
        GenerateAndTest(criterion or Activation(), None, 1, 0.25, **settings),
    )
    with regrow.attach(net, optimizer, replacer):
        for _ in range(steps):
            net(x).square().sum().backward()
            optimizer.step()
    return replacer


@pytest.mark.parametrize("criterion", [Activation(), Contribution(), Refit()], ids=type)
@pytest.mark.parametrize("name", CUTTABLE)
def test_new_units_are_silent_and_export_cuts_them_out(name, criterion):
    make, shape, groups = CUTTABLE[name]
    net, x = built(make, shape)
    before = net.a.weight.clone()
    history = replaced(net, x, criterion, layers="a" if name == "residual" else None).history
    assert (history.layer.tolist(), history.removed.tolist()) == (groups, [2] * len(groups))
    expected, small = net(x), export(net, x)
    torch.testing.assert_close(small(x), expected)
    assert small.a.weight.numel() == 0.75 * net.a.weight.numel()
    with torch.no_grad():
        net.a.weight[net.a.weight != before] += 1
    torch.testing.assert_close(net(x), expected)


def test_a_residual_path_is_left_alone_unless_it_is_named():
    with pytest.raises(InputError, match="units of a cannot be replaced: they join a residual path"):
        replaced(*built(*CUTTABLE["residual"][:2]))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8))

    def forward(self, h):
        return self.weight * h * h.pow(2).mean(-1, keepdim=True).rsqrt()


@pytest.mark.parametrize("norm", [nn.LayerNorm(8), nn.GroupNorm(2, 8), nn.RMSNorm(8), Scaled()], ids=type)
def test_units_that_a_norm_couples_are_replaced_but_never_cut(norm):
    net, x = built(lambda: nn.Sequential(L(6, 8), norm, nn.ReLU(), L(8, 2)), VECTOR)
    nn.init.constant_(norm.weight, 3)
    new = list(replaced(net, x).history.units[0])
    assert not net[3].weight[:, new].any()
    assert norm.weight[new].tolist() == [3 if isinstance(norm, Scaled) else 1] * 2
    with pytest.warns(SettingWarning, match="keeps the dead units of 0 .*does not keep them apart"):
        assert torch.equal(export(net, x)(x), net(x))
    with pytest.raises(InputError, match="units of 0 cannot be merged"):
        merge_units(net, [x])


class WithFeatures(nn.Sequential):
    def forward(self, x):
        features = self[1](self[0](x).relu()).relu()
        return {"logits": self[2](features), "features": features}


def test_features_that_the_model_returns_keep_their_width():
    net, x = built(lambda: WithFeatures(L(6, 8), L(8, 8), L(8, 2)), VECTOR)
    net[1].weight.data[:, :3], net[2].weight.data[:, :3] = 0, 0
    with pytest.warns(SettingWarning, match="the model returns them"):
        small = export(net, x)
    assert (small[0].out_features, small[1].out_features) == (5, 8)
    torch.testing.assert_close(small(x), net(x))
    with pytest.warns(SettingWarning, match=r"cannot work on 1 \(the model returns them\)"):
        assert [merged.layer for merged in merge_units(net, [x], LeastSquares(widths=[4]))] == ["0"]


class Optional(nn.Sequential):
    def forward(self, x, extra=None, features=False):
        h = self[0](x).relu()
        return h if features else self[1](h) if extra is None else self[2](torch.cat([h, extra], 1))


def test_export_spares_units_that_an_untaken_branch_may_read():
    net, x = built(lambda: Optional(L(6, 8), L(8, 2), L(14, 2)), VECTOR)
    net[1].weight.data[:, :3] = 0
    with pytest.warns(SettingWarning, match="the model returns them"):
        assert export(net, x)(x, features=True).shape == (12, 8)

    class Hidden(Optional):
        def forward(self, x, extra=None):
            return super().forward(x, extra)

    net.__class__ = Hidden
    with pytest.warns(SettingWarning, match="does not run may read them"):
        assert torch.equal(export(net, x)(x, extra=x), net(x, extra=x))


@pytest.mark.parametrize(
    ("between", "width"),
    [
        (lambda h, other: h.mean(1), 5),
        (lambda h, other: functional.avg_pool1d(h.mT, 2).amax(2), 5),
        (lambda h, other: h.sum(1), 8),
        (lambda h, other: (h * other[..., None]).mean(1), 8),
        (lambda h, other: functional.avg_pool1d(h.mT, 3, padding=1).mean(2), 8),
        (lambda h, other: functional.pad(h.mT, (1, 0)).mean(2), 8),
    ],
)
def test_export_moves_a_constant_into_the_bias_only_if_no_input_can_change_it(between, width):
    class Pooled(nn.Sequential):
        def forward(self, x, other):
            return self[1](between(self[0](x).relu(), other))

    net, x = built(lambda: Pooled(L(6, 8), L(8, 2)), (9, 6))
    net[0].weight.data[:3], net[0].bias.data[:3] = 0, 1
    small, mask = export(net, x[:, :4], torch.ones(12, 4, dtype=torch.bool)), x[..., 0] > 0
    assert small[0].out_features == width
    torch.testing.assert_close(small(x, mask), net(x, mask))


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm])
def test_units_beside_a_computed_weight_are_named(wrap):
    net, x = built(
        lambda: nn.Sequential(L(6, 8), nn.ReLU(), wrap(L(8, 8)), nn.ReLU(), L(8, 8), nn.ReLU(), L(8, 2)), VECTOR
    )
    with pytest.warns(SettingWarning, match=r"cannot work on 0.*computed"):
        coverage = replaced(net, x).coverage
    assert ("computed" in coverage["2"], coverage["4"]) == (True, "covered")


def test_a_group_too_small_for_the_share_is_named_and_the_others_go_on():
    net, x = built(lambda: nn.Sequential(L(6, 3), nn.ReLU(), L(3, 8), nn.ReLU(), L(8, 2)), VECTOR)
    with pytest.warns(SettingWarning, match="3 features of 0 rounds to none"):
        assert replaced(net, x).history.layer.tolist() == ["2"]


def test_export_undoes_a_cut_that_a_hidden_reader_notices():
    def run(n, x):
        h = n.a(x).relu()
        return n.out(h) + torch.tensor(h.tolist()).sum(1, keepdim=True)

    net, x = built(lambda: Net(run, a=L(6, 8), out=L(8, 2)), VECTOR)
    net.out.weight.data[:, :3] = 0
    with pytest.warns(SettingWarning, match="without them the model's outputs change"):
        assert torch.equal(export(net, x)(x), net(x))
    with pytest.raises(InputError, match="without some of them the model's outputs change"):
        merge_units(net, [x])


def test_what_cannot_be_followed_is_named_and_can_be_declared():
    def run(n, x):
        return n.out(n.b(n.norm(torch.einsum("bi,i->bi", n.a(x), torch.ones(8)))).relu())

    net, x = built(lambda: Net(run, a=L(6, 8), norm=nn.BatchNorm1d(8), b=L(8, 8), out=L(8, 2)), VECTOR)
    with pytest.warns(SettingWarning, match=r"cannot work on a \(they pass through Einsum"):
        assert replaced(net, x).coverage["b"] == "covered"
    net.norm.running_var.fill_(2)
    new = list(replaced(net, x, Magnitude(), layers=Group(["a"], ["b"], ["norm"])).history.units[0])
    assert not (net.b.weight[:, new].any() or net.a.bias[new].any())
    assert net.norm.running_var[new].tolist() == [1, 1]
    with pytest.raises(InputError, match="Group: out has 2 outputs for 8 units"):
        replaced(net, x, layers=Group(["a", "out"], ["b"]))


def test_a_generators_outputs_are_no_hidden_units():
    def run(n, x):
        return n.critic(n.generator(x)) - n.critic(x)

    parts = {name: nn.Sequential(L(6, 8), nn.ReLU(), L(8, 6)) for name in ("generator", "critic")}
    assert replaced(*built(lambda: Net(run, **parts), VECTOR)).history.layer.tolist() == ["generator.0", "critic.0"]


def test_exclude_spares_a_layers_units():
    net, x = built(lambda: nn.Sequential(L(6, 8), nn.ReLU(), L(8, 8), nn.ReLU(), L(8, 2)), VECTOR)
    assert replaced(net, x, exclude="0").history.layer.tolist() == ["2"]
    assert [merged.layer for merged in merge_units(net, [x], LeastSquares(widths=[4]), exclude=["2"])] == ["0"]


def test_merging_follows_a_gate_and_a_concatenation():
    def run(n, x):
        return n.out(torch.cat([n.a(x).relu(), x, n.b(x).sigmoid() * n.c(x)], 1))

    net, x = built(lambda: Net(run, a=L(6, 8), b=L(6, 8), c=L(6, 8), out=L(22, 2)), VECTOR)
    for layer in net.a, net.b, net.c:
        layer.weight.data[1], layer.bias.data[1] = layer.weight[5], layer.bias[5]
    expected = net(x)
    merge_units(net, [torch.randn(2000, 6)], LeastSquares(widths=[7, 7]))
    assert (net.c.out_features, net.out.in_features) == (7, 20)
    torch.testing.assert_close(net(x), expected, rtol=0, atol=1e-5)
