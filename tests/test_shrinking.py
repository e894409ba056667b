"""Merging channels and heads, to a share, in stages: against least squares on the activations themselves."""

import copy
import itertools

import numpy as np
import pytest
import torch
from helpers import fit
from models import Plain, batches, mlp
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from regrow import machine
from regrow.callbacks import BCAP
from regrow.errors import InputError, SettingWarning
from regrow.merging import Grouped, LeastSquares, Pairwise, WeightNorm, correction, merge_units, stages
from regrow.merging.calibration import Calibration
from regrow.merging.merger import Hidden
from regrow.models import load
from regrow.ops import regression


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, convolutional):
        super().__init__()
        if convolutional:
            self.up, self.down = nn.Conv1d(6, 12, 3, padding=1), nn.Conv1d(12, 6, 3, padding=1, bias=False)
        else:
            self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)
        self.norm = nn.BatchNorm1d(6) if convolutional else nn.Dropout()
        for tensor in self.norm.state_dict().values():
            tensor.uniform_(0.3, 2) if tensor.dim() else None

    def forward(self, x):
        x = x.tanh_()
        sums = self.norm(self.down((3 * self.up(x)).relu_()))
        sums += x
        return sums


def residual(convolutional=False, depth=4):
    blocks = nn.Sequential(*(Block(convolutional) for _ in range(depth)))
    return nn.Sequential(nn.Hardtanh(-9, 9), blocks).double().eval()


def inputs(convolutional=False):
    return torch.randn(2000, 6, *[5] * convolutional).double()


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("block", [2, 5])
def test_units_of_several_columns_go_as_in_greedy_refitting(seed, block, monkeypatch):
    monkeypatch.setattr(regression, "_BLOCK", 4)
    rng = np.random.default_rng(seed)
    h, w = rng.normal(size=(300, 7 * block)) @ rng.normal(size=(7 * block,) * 2), rng.normal(size=(4, 7 * block))

    def error(units):
        design = h.reshape(300, 7, block)[:, units].reshape(300, -1)
        return np.linalg.lstsq(design, h @ w.T)[1].sum()

    found, kept, spent = regression.eliminations(np.linalg.inv(h.T @ h), w.T @ w, block=block), list(range(7)), 0
    for unit, cost in itertools.islice(found, 6):
        assert unit == min(kept, key=lambda i: error([j for j in kept if j != i]))
        kept.remove(unit)
        assert (spent := spent + cost) == pytest.approx(error(kept))


class Twice(nn.Sequential):
    def forward(self, x):
        return torch.cat([self[1]((sums := self[0](x)).sigmoid()).flatten(1), self[2](sums.relu()).flatten(1)], 1)


READERS = {
    "strided": lambda: nn.Conv2d(6, 3, (3, 2), 2, 1, dilation=(1, 2)),
    "reflected": lambda: nn.Conv2d(6, 3, 3, padding=1, padding_mode="reflect"),
    "without bias": lambda: nn.Conv2d(6, 3, 2, bias=False),
    "transposed": lambda: nn.ConvTranspose2d(6, 3, 3, 2, 1, output_padding=1, bias=False),
    "flattened": lambda: nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(24, 3)),
}


@pytest.mark.parametrize("reader", [*READERS, "two readers"])
def test_the_readers_of_channels_get_the_least_squares_weights(reader):
    first, x = nn.Conv2d(2, 6, 3), torch.randn(500, 2, 6, 6).double()
    if reader in READERS:
        network = nn.Sequential(first, nn.Sigmoid(), READERS[reader]()).double()
    else:
        network = Twice(first, READERS["strided"](), nn.Conv2d(6, 2, 1)).double()
    before = network(x).detach()
    [report] = merge_units(network, x.split(64), LeastSquares(share=0.5))
    error = (network(x) - before).square().mean()
    error.backward()
    assert first.out_channels == 3
    assert error > 1e-6
    assert max(parameter.grad.abs().max() for parameter in network[1:].parameters()) < 1e-7
    if reader in READERS:
        assert report.mmse * 6 == pytest.approx(3 * error.item())


@pytest.mark.parametrize("kind", [Grouped, Pairwise, LeastSquares])
@pytest.mark.parametrize("reader", READERS)
def test_a_channel_that_is_a_multiple_of_another_merges_without_a_change(kind, reader):
    network = nn.Sequential(nn.Conv2d(2, 6, 3), nn.ReLU(), READERS[reader]()).to(memory_format=torch.channels_last)
    network[0].weight.data[4], network[0].bias.data[4] = 2 * network[0].weight[1], 2 * network[0].bias[1]
    expected = network(x := torch.randn(400, 2, 6, 6))
    assert merge_units(network, [x], kind(budget=1e-5))[0].after == 5
    torch.testing.assert_close(network(x), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", [Grouped, Pairwise])
def test_epsilon_holds_although_a_kernels_places_are_correlated(kind):
    network = nn.Sequential(nn.Conv1d(2, 40, 1), nn.Sigmoid(), nn.Conv1d(40, 1, 9))
    network[2].weight.data.fill_(1)
    [report] = merge_units(network, [torch.randn(50, 2, 1).expand(50, 2, 9)], kind(epsilon=1e-3))
    assert report.after < 40
    assert report.mmse <= 1e-3


@pytest.mark.parametrize("outputs", [3, 300])
def test_the_quick_bound_of_a_wide_search_rules_out_nothing_that_fits(outputs, monkeypatch):
    rng = np.random.default_rng(0)
    h = np.maximum(rng.normal(size=(500, 3)) @ rng.normal(size=(3, 400)) + 0.3, 0)
    layer, plans = Hidden(h.mean(0), np.cov(h.T), rng.normal(size=(outputs, 400)), True), []
    for rank in 4, 400:
        monkeypatch.setattr("regrow.merging.angles._RANK", rank)
        plans.append((merger := Grouped(budget=0.03)).plan(layer, merger.limit(layer, 0, 400)))
    assert plans[0].kept.tolist() == plans[1].kept.tolist()
    assert 40 < len(plans[0].kept) < 350


@pytest.mark.parametrize("as_loss", [False, True])
def test_the_units_that_stay_are_those_which_the_models_output_feels(as_loss):
    network = nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 2), nn.Linear(2, 1))
    network[2].weight.data = torch.tensor([[3.0, 3, 0, 0], [0, 0, 1, 1]])
    network[3].weight.data, biases = torch.tensor([[0.001, 1]]), network[0].bias.tolist()
    forward = (lambda model, x: model(x).square().mean()) if as_loss else (lambda model, x: model(x))
    merge_units(network.requires_grad_(False), [torch.randn(200, 8)], LeastSquares(share=0.5), "0", forward=forward)
    assert network[0].bias.tolist() == biases[2:]
    assert all(parameter.grad is None and not parameter.requires_grad for parameter in network.parameters())


def test_a_budget_is_shared_out_without_a_gradient_too():
    merger = LeastSquares(share=0.3, of="parameters")
    merge_units(network := mlp(), batches(), merger, forward=lambda model, batch: model(batch[0]).argmax(1))
    assert size(network) <= 0.7 * size(mlp())


@pytest.mark.parametrize("convolutional", [False, True])
def test_each_reader_is_refitted_to_the_original_residual_stream(convolutional, monkeypatch):
    network, x = residual(convolutional), inputs(convolutional)
    original, local = copy.deepcopy(network), copy.deepcopy(network)
    monkeypatch.setattr(correction, "_RIDGE", 1e-7)
    merge_units(network, x.split(250), LeastSquares(share=0.5), "*.up")
    merge_units(local, x.split(250), LeastSquares(share=0.5, sequential=False), "*.up")
    for depth in range(1, 5):
        error = (network[1][:depth](x.clone()) - original[1][:depth](x.clone()).detach()).square().mean()
        gradients = torch.autograd.grad(error, list(network[1][depth - 1].down.parameters()))
        assert max(gradient.abs().max() for gradient in gradients) < 1e-7
    fresh = inputs(convolutional)
    assert (network(fresh) - original(fresh)).norm() < (local(fresh) - original(fresh)).norm()


def test_a_reader_that_loses_outputs_itself_is_refitted_to_those_that_stay(monkeypatch):
    network, x = mlp(lambda: nn.PReLU(12), sizes=(6, 12, 12, 12)).double().eval(), inputs()
    network[7].weight.data.uniform_(0, 0.1)
    original = copy.deepcopy(network)
    monkeypatch.setattr(correction, "_RIDGE", 1e-7)
    merge_units(network, x.split(250), LeastSquares(share=0.5))
    sums, targets = network[:7](x), original[:7](x)
    closest = targets[:, torch.isin(original[7].weight, network[7].weight)]
    assert torch.autograd.grad((sums - closest).square().mean(), network[6].weight)[0].abs().max() < 1e-7


@pytest.mark.parametrize(
    "merger", [Pairwise(share=0.5), LeastSquares(0.05), LeastSquares(share=0.3, of="parameters")], ids=type
)
def test_stages_hold_one_blocks_statistics_and_change_no_result(merger, monkeypatch):
    staged, whole, x, measured = *(copy.deepcopy(network) for network in [residual()] * 2), inputs(), []
    with monkeypatch.context() as patch:
        patch.setattr(stages, "stages_of", lambda model, members, run: ([], {1: list(range(len(members)))}))
        expected = merge_units(whole, x.split(250), merger, "*.up")
    measure = Calibration.measure
    monkeypatch.setattr(stages, "_SMALL_STATISTICS", 0)
    monkeypatch.setattr(Calibration, "measure", lambda *given: measured.append(len(given[1])) or measure(*given))
    assert merge_units(staged, iter(x.split(250)), merger, "*.up") == expected
    assert set(measured) == {1}
    torch.testing.assert_close(staged.state_dict(), whole.state_dict())


def test_a_forward_may_change_its_batch_in_place():
    network, x, merger = residual(), inputs(), LeastSquares(share=0.5)
    expected = merge_units(copy.deepcopy(network), (x / 2).split(250), merger)
    assert merge_units(network, x.split(250), merger, forward=lambda model, batch: model(batch.div_(2))) == expected


def test_more_data_than_can_be_held_is_all_measured_in_one_pass(monkeypatch):
    network, x = residual(), inputs()
    local = copy.deepcopy(network)
    monkeypatch.setattr(stages, "_HELD_BYTES", 50_000)
    with pytest.warns(SettingWarning, match="so much data"):
        merge_units(network, iter(x.split(250)), LeastSquares(widths=[12, 12, 12, 1]), "*.up")
    merge_units(local, x.split(250), LeastSquares(widths=[12, 12, 12, 1], sequential=False), "*.up")
    torch.testing.assert_close(network.state_dict(), local.state_dict())


def test_statistics_past_the_memory_are_refused_by_name_before_any_change(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 2**22)
    network = nn.Sequential(nn.Conv2d(1, 8, 1), nn.ReLU(), nn.Flatten(), nn.Linear(512, 2))
    with pytest.raises(InputError, match="units of 0 alone are 512 inputs"):
        merge_units(network, [torch.randn(4, 1, 8, 8)])


@pytest.mark.parametrize("kind", [LeastSquares, Grouped, WeightNorm])
@pytest.mark.parametrize("of", ["parameters", "multiply_adds"])
def test_a_share_of_the_whole_model_is_met_closely(kind, of):
    def measured():
        with FlopCounterMode(display=False) as counter:
            network(x)
        return counter.get_total_flops() if of == "multiply_adds" else size(network)

    layers = nn.Conv2d(2, 30, 3), nn.BatchNorm2d(30), nn.ReLU(), nn.ConvTranspose2d(30, 30, 2), nn.ReLU()
    network = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(120, 40), nn.ReLU(), nn.Linear(40, 3))
    x = torch.randn(200, 2, 6, 6)
    before = measured()
    merge_units(network, [x], kind(share=0.6, of=of))
    assert 0.37 * before < measured() <= 0.4 * before


def test_a_budget_is_spent_where_it_costs_least():
    network = residual()
    network[1][2].down.weight.data *= 1e-3
    merged = merge_units(network, [inputs()], LeastSquares(share=0.15, of="parameters"), "*.up")
    assert [each.after for each in merged] == [12, 12, 4, 12]


def test_a_wide_layer_keeps_a_multiple_of_8():
    merged = merge_units(mlp(sizes=(6, 131, 200)), batches(count=512), LeastSquares(share=0.5, of="parameters"))
    assert [each.after % 8 for each in merged if each.after < each.before] in ([0], [0, 0])


@pytest.mark.parametrize("of", ["units", "parameters"])
def test_a_share_is_of_the_first_size_however_often_it_merges(of):
    bcap = BCAP(LeastSquares(share=0.5, of=of), every=1)
    fit(Plain(mlp()), bcap, data=batches(), max_epochs=3)
    assert [each.after for each in bcap.merges] == [each.after for each in bcap.merges[:2]] * 3


def test_few_records_do_not_blow_up_the_weights():
    network, fresh = nn.Sequential(nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 20)), torch.randn(2000, 30)
    baseline, expected, x = copy.deepcopy(network), network(fresh), torch.randn(66, 30)
    merge_units(network, [x], LeastSquares(share=0.5))
    merge_units(baseline, [x], WeightNorm(share=0.5))
    assert (network(fresh) - expected).norm() < 0.75 * (baseline(fresh) - expected).norm()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.qkv, self.out = 4, nn.Linear(6, 36), nn.Linear(12, 6)

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, self.num_heads, 3).permute(2, 0, 3, 1, 4)
        return self.out(((q @ k.mT).softmax(dim=-1) @ v).transpose(1, 2).flatten(2))


def test_a_users_own_heads_are_merged_if_named_and_load_again(tmp_path):
    network, x = nn.Sequential(Attention()), torch.randn(100, 5, 6)
    with pytest.raises(InputError, match="attention heads, which are merged only if named"):
        merge_units(network, [x])
    for tensor in network[0].qkv.parameters():
        tensor.data.unflatten(0, (3, 4, 3))[:, 2] = tensor.data.unflatten(0, (3, 4, 3))[:, 0]
    expected = network(x)
    merge_units(network, [x], layers="0")
    torch.save(network.state_dict(), tmp_path / "small.pt")
    assert network[0].num_heads == 3
    torch.testing.assert_close(load(tmp_path / "small.pt", nn.Sequential(Attention()))(x), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_padding_mask_counts(batch_first):
    layer = nn.TransformerEncoderLayer(6, 2, 12, batch_first=batch_first)
    padded, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(30, 5, 6)
    plain, mask = copy.deepcopy(padded), (torch.arange(5) >= 3).expand(30, 5)
    short, x = (each if batch_first else each.transpose(0, 1) for each in (x[:, :3], x))
    merge_units(padded, [x], Pairwise(share=0.5), forward=lambda model, x: model(x, src_key_padding_mask=mask))
    merge_units(plain, [short], Pairwise(share=0.5))
    torch.testing.assert_close(padded.state_dict(), plain.state_dict())


def test_one_group_that_cannot_be_cut_does_not_stop_the_others():
    network = residual()
    network[1][2].down.register_forward_pre_hook(lambda _, given: given[0].view(-1, 12))
    with pytest.warns(SettingWarning, match=r"cannot work on 1\.2\.up \(without some of them"):
        merged = merge_units(network, [inputs()], WeightNorm(share=0.5))
    assert [each.layer for each in merged] == ["1.0.up", "1.1.up", "1.3.up"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"share": 1}, "share must be"),
        ({"share": 0.5, "widths": [2, 2]}, "cannot be combined"),
        ({"of": "parameters"}, "Give share too"),
        ({"share": 0.5, "of": "flops"}, "of must be one of"),
        ({"share": 0.99, "of": "parameters"}, r"can give up a share of 0\.86"),
    ],
)
def test_a_share_that_cannot_be_met_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        merge_units(mlp(), batches(), LeastSquares(**settings))
