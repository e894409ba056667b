"""The update rules on anyone's torch model."""

import copy

import numpy as np
import pytest
import torch
from test_optimizers import RULES, per_step
from torch import nn
from torch.nn import functional

import regrow
from regrow import optimizers
from regrow.callbacks import Reinitializer, WeightPruner
from regrow.criteria import Magnitude
from regrow.errors import InputError, SettingWarning
from regrow.optimizers import UPGD, Decorrelated

ON_MODELS = [name for name in RULES if name != "Adam"]


def perceptron():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 3))
    return model, [
        (torch.randn(8, 12) @ torch.diag(torch.linspace(0.2, 2, 12)) + 1, torch.randint(3, (8,))) for _ in range(50)
    ]


def matrices(model):
    return [torch.cat([layer.weight, layer.bias[:, None]], dim=1).detach().double() for layer in model[::2]]


def train(model, batches, *callbacks, optimizer=None, parts=1, scaler=None, state=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.02)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with regrow.attach(model, optimizer, *callbacks) as run:
        if state:
            run.load_state_dict(state)
        for x, y in batches:
            optimizer.zero_grad()
            for inputs, targets in zip(x.chunk(parts), y.chunk(parts), strict=True):
                scaler.scale(functional.cross_entropy(model(inputs), targets) / parts).backward()
            scaler.step(optimizer)
            scaler.update()
    return run


@pytest.mark.parametrize("name", ON_MODELS)
@pytest.mark.parametrize("loop", ["plain", "accumulating", "scaled", "fused"])
def test_a_rule_equals_its_per_step_version(path, name, loop):
    model, batches = perceptron()
    weights, l2 = matrices(model), 0.5 * (name == "Decorrelated")
    step, method = per_step(name, 0.02, weights, 0, l2), getattr(optimizers, name)(**RULES[name])
    optimizer = torch.optim.SGD(model.parameters(), 0.02, weight_decay=l2, fused=loop == "fused")
    scaler = torch.amp.GradScaler("cpu", enabled=loop in ("scaled", "fused"))
    train(model, batches, method, optimizer=optimizer, parts=1 + (loop == "accumulating"), scaler=scaler)
    for x, y in batches:
        weights = step(weights, "tanh", x, y)[1]
    for ours, theirs in zip(matrices(model), weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.parametrize("make", [*ON_MODELS, "Reinitializer"])
def test_a_resumed_run_has_the_same_bits(make):
    def method():
        return getattr(optimizers, make)(**RULES[make]) if make in RULES else Reinitializer(None, 20, 0.2, steps=15)

    (whole, batches), (halves, _) = perceptron(), perceptron()
    train(whole, batches, method())
    state = copy.deepcopy(train(halves, batches[:30], method()).state_dict())
    train(halves, batches[30:], method(), state=state)
    torch.testing.assert_close(halves.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "layer",
    [nn.Conv2d(4, 6, 2, padding=1), nn.Conv2d(4, 6, 2, stride=2, groups=2, bias=False), nn.ConvTranspose2d(4, 6, 2)],
    ids=["padded", "grouped", "transposed"],
)
def test_a_convolution_is_preconditioned_by_the_moments_of_its_patches(path, layer):
    """With a rank that leaves nothing out, P is a multiple of the inverse of C."""
    torch.manual_seed(0)
    layer, x = copy.deepcopy(layer), torch.randn(7, 4, 4, 4) + 0.2
    parameters, optimizer = list(layer.parameters()), torch.optim.SGD(layer.parameters(), 0)
    flat = torch.cat([parameter.flatten() for parameter in parameters])

    def outputs(values):
        own = [
            part.view_as(p) for part, p in zip(values.split([p.numel() for p in parameters]), parameters, strict=True)
        ]
        return torch.func.functional_call(layer, dict(zip(("weight", "bias"), own, strict=False)), x).flatten()

    jacobian, slopes = torch.func.jacrev(outputs)(flat.detach()), torch.randn(layer(x).numel())
    with regrow.attach(layer, optimizer, Decorrelated(rank=50, every=1, max_gain=100)):
        for _ in range(2):
            optimizer.zero_grad()
            layer(x).flatten().backward(slopes)
            optimizer.step()
    found = torch.cat([parameter.grad.flatten() for parameter in parameters])
    ratios = (jacobian.T @ jacobian @ found) / (jacobian.T @ slopes)
    for group in ratios.chunk(layer.groups):
        np.testing.assert_allclose(group, group.median(), 0.02)


def test_the_leading_directions_are_found_and_followed(path):
    torch.manual_seed(0)
    layer, method = nn.Linear(200, 2, bias=False), Decorrelated(rank=3, every=10, max_gain=10)
    optimizer, scales = torch.optim.SGD(layer.parameters(), 0), torch.tensor([20, 12, 8, 4, *[0.5] * 196])
    with regrow.attach(layer, optimizer, method):
        for axes in torch.linalg.qr(torch.randn(2, 200, 200))[0]:
            for _ in range(80):
                layer(torch.randn(100, 200) * scales @ axes).sum().backward()
                optimizer.step()
            (own,) = method.preconditioners
            along = own.apply_(axes[None, :6].clone())[0].norm(dim=1) / own.gain[0]
            np.testing.assert_allclose(along, (16 / scales[:6] ** 2).clamp(max=1), atol=0.06)


@pytest.mark.parametrize("inputs", [torch.zeros(8, 30), torch.ones(8, 30), torch.eye(30)[:2].repeat(4, 1)])
def test_inputs_of_low_rank_are_still_learned(inputs):
    torch.manual_seed(0)
    model, targets = nn.Sequential(nn.Linear(30, 3)), inputs[:, 0].long()
    train(model, [(inputs, targets)] * 200, Decorrelated(every=2), optimizer=torch.optim.SGD(model.parameters(), 0.5))
    assert functional.cross_entropy(model(inputs), targets) < 0.25


@pytest.mark.parametrize("name", [*ON_MODELS, "Reinitializer"])
def test_pruned_excluded_and_frozen_weights_stay(name):
    (model, batches), settings = perceptron(), {"exclude": "2"}
    model.extend([nn.Tanh(), nn.Linear(3, 3).requires_grad_(False)])
    method = (
        getattr(optimizers, name)(**RULES[name] | settings)
        if name in RULES
        else Reinitializer(None, 5, 0.5, **settings)
    )
    before, groups = (
        copy.deepcopy(model),
        [{"params": model[0].parameters()}, {"params": model[2:].parameters(), "lr": 0}],
    )
    pruner = WeightPruner(Magnitude(), every=1, amount=100, sparsity=0.5, layers="0")
    train(model, batches, method, pruner, optimizer=torch.optim.SGD(groups, 0.02))
    assert int((model[0].weight == 0).sum()) == 120
    torch.testing.assert_close(model[2:].state_dict(), before[2:].state_dict(), rtol=0, atol=0)


def test_reinitialisation_follows_the_batchs_gradient_and_clears_the_optimizer():
    model, batches = perceptron()
    twin, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 0)
    functional.cross_entropy(twin(batches[2][0]), batches[2][1]).backward()
    train(model, batches[:3], Reinitializer(every=3, threshold=0.3), optimizer=optimizer)
    for new, old in zip(model[::2], twin[::2], strict=True):
        utility = (old.weight * old.weight.grad).abs()
        assert torch.equal(changed := new.weight != old.weight, utility <= 0.3 * utility.mean())
        assert torch.equal(changed, optimizer.state[new.weight]["exp_avg_sq"] == 0)
        assert 0.8 < new.weight[changed].abs().max() * new.in_features**0.5 <= 1


@pytest.mark.parametrize("name", ON_MODELS)
def test_maximising_the_negative_loss_gives_the_same_weights(name):
    (minimised, batches), (maximised, _) = perceptron(), perceptron()
    train(minimised, batches, getattr(optimizers, name)(**RULES[name]))
    maximised[2].register_full_backward_pre_hook(lambda _, gradients: (-gradients[0],))
    optimizer = torch.optim.SGD(maximised.parameters(), 0.02, maximize=True)
    train(maximised, batches, getattr(optimizers, name)(**RULES[name]), optimizer=optimizer)
    torch.testing.assert_close(maximised.state_dict(), minimised.state_dict())


def test_a_bias_has_its_own_step_size_and_stays_once_it_is_frozen():
    layer = nn.Linear(3, 2)
    weight, bias = layer.weight.clone(), layer.bias.clone()
    optimizer = torch.optim.SGD([{"params": layer.weight}, {"params": layer.bias, "lr": 0.5}], 0.1)
    with regrow.attach(layer, optimizer, optimizers.ShrinkAndPerturb(1, 0)):
        for _ in range(2):
            optimizer.zero_grad()
            (0 * layer(torch.ones(3))).sum().backward()
            optimizer.step()
            layer.bias.requires_grad_(False)
    torch.testing.assert_close((layer.weight, layer.bias), (0.81 * weight, 0.5 * bias))


def test_each_update_of_one_of_several_optimizers_has_fresh_noise():
    torch.manual_seed(0)
    actor, critic = networks = nn.ModuleList([nn.Linear(3, 1), nn.Linear(50, 40)])
    own, weights = [torch.optim.SGD(network.parameters(), 1) for network in networks], [critic.weight.clone()]
    with regrow.attach(networks, own, optimizers.ShrinkAndPerturb(0, 1)):
        for network, optimizer in *[(critic, own[1])] * 3, (actor, own[0]):
            (0 * network.weight).sum().backward()
            optimizer.step()
            weights.append(critic.weight.clone())
    changes = torch.stack(weights[:4]).detach().diff(dim=0).flatten(1)
    np.testing.assert_allclose(changes.cov(), np.eye(3), atol=0.1)


def test_what_cannot_work_is_refused_or_reported():
    model, batches = perceptron()
    with pytest.raises(InputError, match="Adam may undo"):
        train(model, batches, UPGD(), optimizer=torch.optim.Adam(model.parameters()))
    with pytest.raises(InputError, match=r"torch\.optim\.Adam instead"):
        train(model, batches, optimizers.Adam())
    with pytest.raises(InputError, match="is an embedding"):
        train(nn.Sequential(nn.Embedding(5, 3)), [], Decorrelated(layers="0"))
    with pytest.raises(InputError, match="LBFGS takes many"):
        train(model, batches, optimizers.L2Init(), optimizer=torch.optim.LBFGS(model.parameters()))
    with pytest.raises(InputError, match="parameter group"):
        train(model, batches, Decorrelated(first_l2=0.1))
    with pytest.raises(InputError, match="saved state has rank=3"):
        train(model, batches, Decorrelated(6), state=train(model, batches, Decorrelated(3, 10)).state_dict())
    with pytest.warns(SettingWarning, match="changes nothing before step 100"):
        train(model, batches, Decorrelated())
