"""However a loop orders its passes and updates, the methods see the same thing."""

import pytest
import torch
from helpers import fit
from lightning import LightningModule
from models import batches, mlp, same_state, seeded
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import regrow
from regrow.callbacks import GenerateAndTest, WeightPruner
from regrow.criteria import Activation, Contribution, Dropout, Gradient, Magnitude, Signed
from regrow.errors import InputError, SettingWarning
from regrow.generators import GradientGrowth


class ActorCritic(LightningModule):
    def __init__(self, loop):
        super().__init__()
        self.automatic_optimization, self.loop = False, loop
        self.actor, self.critic = mlp(nn.Tanh), mlp(nn.Tanh, sizes=(6, 11, 9))

    def training_step(self, batch):
        losses = [lambda net=net: functional.cross_entropy(net(batch[0]), batch[1]) for net in self.children()]
        self.loop(self, losses, self.optimizers(use_pl_optimizer=self.loop is not unwrapped))

    def configure_optimizers(self):
        return [torch.optim.Adam(network.parameters(), 0.01) for network in self.children()]


def in_turn(model, losses, optimizers):
    for loss, optimizer in zip(losses, optimizers, strict=True):
        optimizer.zero_grad()
        model.manual_backward(loss())
        optimizer.step()


def unwrapped(model, losses, optimizers):
    for loss, optimizer in zip(losses, optimizers, strict=True):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def forwards_first(model, losses, optimizers):
    in_turn(model, [lambda value=value: value for value in [loss() for loss in losses]], optimizers)


def one_backward(model, losses, optimizers):
    model.zero_grad()
    sum(loss() for loss in losses).backward()
    for optimizer in optimizers[::-1]:
        optimizer.step()


def closures(model, losses, optimizers):
    for loss, optimizer in zip(losses, optimizers, strict=True):
        with model.toggled_optimizer(optimizer):
            optimizer.step(closure=lambda loss=loss: (model.zero_grad(), loss().backward()))


def with_passes_that_train_nothing(model, losses, optimizers):
    other = 5 * torch.ones(3, 6, requires_grad=True)
    for network in model.children():
        with torch.no_grad():
            network(other)
        network(other)
        torch.autograd.grad(network(other).sum(), other)
        network(other.detach()).sum().backward()  # Its gradient is cleared before the update.
    in_turn(model, losses, optimizers)


METHODS = {
    **{
        kind.__name__: lambda kind=kind: WeightPruner(kind(), 2, sparsity=0.5, end=8, seed=0)
        for kind in (Gradient, Activation, Signed, Dropout)
    },
    "no labels": lambda: WeightPruner(Signed(labels=False), 2, sparsity=0.5, end=8, seed=0),
    "rigl": lambda: WeightPruner(Magnitude(), 2, sparsity=0.5, end=4, growth=GradientGrowth()),
    "units": lambda: GenerateAndTest(Contribution(), every=2, seed=0),
}


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("loop", [unwrapped, forwards_first, one_backward, closures, with_passes_that_train_nothing])
def test_every_way_to_write_two_updates_gives_the_same_weights(name, loop):
    models, methods = [ActorCritic(in_turn), ActorCritic(loop)], [METHODS[name](), METHODS[name]()]
    for model, method in zip(models, methods, strict=True):
        fit(model, method, data=batches(), max_epochs=2)
    assert methods[0].history.step.max() == 8
    assert {layer.split(".")[0] for layer in methods[0].history.layer} == {"actor", "critic"}
    assert same_state(*models)


def test_two_networks_are_scored_as_each_would_be_alone():
    fit(ActorCritic(in_turn), both := WeightPruner(Gradient(), 100), data=batches(), max_epochs=1)
    alone = [WeightPruner(Gradient(), 100, layers=name) for name in ("actor", "critic")]
    fit(ActorCritic(in_turn), *alone, data=batches(), max_epochs=1)
    assert torch.equal(both.state["criterion"]["trace"], torch.cat([p.state["criterion"]["trace"] for p in alone], 1))


@seeded
def gan():
    parts = {"generator": mlp(sizes=(4, 8)), "critic": mlp(nn.Tanh, sizes=(3, 8))}
    return nn.ModuleDict(parts), [torch.optim.SGD(part.parameters(), 0.1) for part in parts.values()]


@pytest.mark.parametrize("kind", [Activation, Gradient, Signed, Dropout])
def test_a_critics_score_ignores_the_generators_loss_and_a_step_waits_for_both(kind):
    pruners = []
    for toggles in True, False:
        model, (for_generator, for_critic) = gan()
        pruners.append(WeightPruner(kind(), every=2, amount=10, seed=0))
        with regrow.attach(model, [for_generator, for_critic], pruners[-1]):
            for noise, real in zip(torch.randn(4, 8, 4), torch.randn(4, 8, 3), strict=True):
                for _ in range(3):
                    for_critic.zero_grad()
                    (model.critic(model.generator(noise).detach()) - model.critic(real)).mean().backward()
                    for_critic.step()
                model.critic.requires_grad_(not toggles)
                for_generator.zero_grad()
                (-model.critic(model.generator(noise))).mean().backward()
                for_generator.step()
                model.critic.requires_grad_(True)
    assert pruners[0].history.step.unique().tolist() == [2, 4]
    assert all(part.any() for part in pruners[0].state["criterion"]["trace"].split([56, 48], dim=-1))
    assert torch.equal(*(pruner.state["criterion"]["trace"] for pruner in pruners))


def trace_under(update, criterion, optimizer=torch.optim.SGD):
    network = mlp(nn.Tanh)
    optimizer = optimizer(network.parameters(), 0.05)
    with regrow.attach(network, optimizer, pruner := WeightPruner(criterion, every=2, amount=9)):
        for x, y in batches():
            update(network, optimizer, x, y)
    return pruner.state["criterion"]["trace"]


def usual(network, optimizer, x, y, forward=None):
    optimizer.zero_grad()
    functional.cross_entropy((forward or network)(x), y).backward()
    optimizer.step()


def by_hand(network, optimizer, x, y):
    gradients = torch.autograd.grad(functional.cross_entropy(network(x), y), list(network.parameters()))
    for parameter, gradient in zip(network.parameters(), gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()


def checkpointed(reentrant):
    def update(network, optimizer, x, y):
        forward = lambda x: network[6](checkpoint(network[3:6], network[:3](x), use_reentrant=reentrant))  # noqa: E731
        usual(network, optimizer, x, y, forward)

    return update


def after_clearing_the_data(network, optimizer, x, y):
    (5 * network(x)).sum().backward()
    for parameter in network.parameters():
        parameter.grad.data.zero_()
    functional.cross_entropy(network(x), y).backward()
    optimizer.step()


def after_a_diverged_batch(network, optimizer, x, y):
    optimizer.zero_grad()
    network(x * torch.nan).sum().backward()
    usual(network, optimizer, x, y)


@pytest.mark.parametrize("kind", [Activation, Gradient, Signed])
@pytest.mark.parametrize(
    "update", [by_hand, checkpointed(False), checkpointed(True), after_clearing_the_data, after_a_diverged_batch]
)
def test_other_ways_to_the_same_gradient(update, kind):
    torch.testing.assert_close(trace_under(update, kind()), trace_under(usual, kind()), rtol=1e-5, atol=1e-9)


def test_an_optimizer_that_calls_its_parents_step_takes_one_step():
    class Derived(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    assert torch.equal(trace_under(usual, Gradient()), trace_under(usual, Gradient(), Derived))


def test_lbfgs_may_take_over_from_adam():
    network, (x, y) = mlp(), next(iter(batches()))
    optimizers = [torch.optim.Adam(network.parameters()), torch.optim.LBFGS(network.parameters(), 0.01, max_iter=3)]

    def closure():
        network.zero_grad()
        (loss := functional.cross_entropy(network(x), y)).backward()
        return loss

    with regrow.attach(network, optimizers, pruner := WeightPruner(Gradient(), every=1, amount=5)):
        for optimizer in [optimizers[0]] * 5 + [optimizers[1]] * 5:
            optimizer.step(closure)
    assert pruner.history.step.max() == 8  # Each change of optimizer takes an update to be noticed.
    assert all(torch.equal(network.get_parameter(name) != 0, mask) for name, mask in pruner.masks.items())


def test_an_optimizer_that_never_steps_is_named():
    model, optimizers = gan()
    optimizers[0] = torch.optim.RMSprop(model.generator.parameters())
    run = regrow.attach(model, optimizers, WeightPruner(Magnitude(), 1))
    model.critic(torch.ones(1, 3)).sum().backward()
    optimizers[1].step()
    with pytest.warns(SettingWarning) as caught:
        run.detach()
    assert "RMSprop (optimizer 1) did not" in str(caught[0].message)


@pytest.mark.parametrize("kind", [Activation, Gradient, Signed])
def test_a_diverged_batch_whose_gradient_is_mended_leaves_the_trace_alone(kind):
    def update(network, optimizer, x, y):
        optimizer.zero_grad()
        network(x * torch.nan).square().sum().backward()
        for parameter in network.parameters():
            parameter.grad.nan_to_num_(0)
        optimizer.step()

    assert not trace_under(update, kind()).any()


def test_an_optimizer_that_starts_late_is_waited_for_only_so_long():
    (model, optimizers), pruner = gan(), WeightPruner(Magnitude(), 1, sparsity=0.5, end=10)
    with pytest.warns(SettingWarning, match="optimizer 2. has not stepped"), regrow.attach(model, optimizers, pruner):
        for _ in range(110):
            model.generator(torch.ones(1, 4)).sum().backward()
            optimizers[0].step()
    assert {name: int((~mask).sum()) for name, mask in pruner.masks.items() if "critic" in name}.popitem()[1] == 0
    assert pruner.history.removed.sum() == 28


def test_what_the_scores_cannot_see_is_named():
    def penalised(network, optimizer, x, y):
        (slope,) = torch.autograd.grad(score := network(x.requires_grad_()).sum(), x, create_graph=True)
        (score + slope.square().sum()).backward()
        optimizer.step()

    with pytest.warns(SettingWarning, match="gradient penalty"):
        trace_under(penalised, Gradient())

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=True))

    network = Checkpointed(nn.Linear(6, 5), nn.Linear(5, 5), nn.Linear(5, 3))
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for layers in None, "[12]":
        run = regrow.attach(network, optimizer, WeightPruner(Signed(labels=False), 5, layers=layers))
        with pytest.raises(InputError, match="use_reentrant=False"), run:
            usual(network, optimizer, *next(iter(batches())))
