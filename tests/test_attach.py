"""`regrow.attach` in a plain loop, against the Trainer."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from helpers import fit, plain_loop
from lightning.pytorch.plugins.precision import MixedPrecision
from models import SHAPES, Plain, batches, convnet, mlp, same_state
from test_model_pruning import METHODS
from torch import nn

import regrow
from regrow.callbacks import BCAP, GenerateAndTest, WeightPruner
from regrow.criteria import Activation, Dropout, Gradient, Magnitude, Signed
from regrow.driver.recorder import Recorder
from regrow.errors import InputError
from regrow.merging import LeastSquares, merge_units

ONLINE = {name: make for name, make in METHODS.items() if name != "bcap"} | {
    "signed": lambda: [WeightPruner(Signed(0.9), every=2, amount=9)]
}


def scaler():
    """It overflows at first, and then again and again."""
    return torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=2)


LOOPS = {
    "plain": lambda: ({}, {}),
    "clipped": lambda: ({"gradient_clip_val": 0.1}, {"clip": 0.1}),
    "accumulated": lambda: ({"accumulate_grad_batches": 2}, {"accumulate": 2}),
    "bf16": lambda: ({"precision": "bf16-mixed"}, {"dtype": torch.bfloat16}),
    "all": lambda: (
        {
            "plugins": [MixedPrecision("16-mixed", "cpu", scaler())],
            "accumulate_grad_batches": 2,
            "gradient_clip_val": 1,
        },
        {"dtype": torch.float16, "scaler": scaler(), "accumulate": 2, "clip": 1},
    ),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("name", ONLINE)
def test_a_plain_loop_gives_the_trainers_bits(name, loop):
    for_trainer, for_loop = LOOPS[loop]()
    fit(model := Plain(mlp(), torch.optim.Adam), *ONLINE[name](), data=batches(), max_epochs=8, **for_trainer)
    run = plain_loop(network := mlp(), ONLINE[name](), batches(), epochs=8, **for_loop)
    assert len(run.history)
    assert same_state(network, model.network)


def trace_after(criterion, data, make=mlp, epochs=1, **loop):
    pruner = WeightPruner(criterion, every=1000, seed=0)
    plain_loop(make(), [pruner], data, epochs, **loop)
    return pruner.state["criterion"]["trace"]


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_nobody_mentions_is_noticed(fused):
    scaled = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1)
    assert torch.equal(*(trace_after(Gradient(), batches(), scaler=each, fused=fused) for each in (scaled, None)))
    overflowing = torch.amp.GradScaler("cpu", init_scale=2.0**60)
    run = plain_loop(mlp(), [WeightPruner(Activation(), 1)], batches(), 1, 1, torch.half, overflowing, fused=fused)
    assert run.metrics()["regrow/sparsity"] == 0


@pytest.mark.parametrize("criterion", [Activation(0.5), Gradient(0.5), Signed(0.5), Dropout(0.3, 0.5)], ids=type)
def test_batches_that_do_not_fit_are_observed_early_with_the_same_result(monkeypatch, criterion):
    """But for gradients in the first step, of which the number of batches is not known. That has faded here."""
    held = trace_after(criterion, batches((2, 6, 6), 64, 4), convnet, 6, accumulate=4)
    monkeypatch.setattr(Recorder, "ROOM", 0)
    spilled = trace_after(criterion, batches((2, 6, 6), 64, 4), convnet, 6, accumulate=4)
    torch.testing.assert_close(spilled, held, rtol=1e-4, atol=1e-6 * held.abs().max())


@pytest.mark.parametrize("criterion", [Gradient(), Dropout(0.3)], ids=type)
def test_a_loop_may_reuse_one_tensor_for_its_batches(criterion):
    class Reusing:
        sampler, buffer = None, torch.empty(8, 6)

        def __iter__(self):
            return ((self.buffer.copy_(x), y) for x, y in batches())

    assert torch.equal(*(trace_after(criterion, data, accumulate=2) for data in (Reusing(), batches())))


def test_losses_that_are_kept_hold_no_activations(monkeypatch):
    network, kept, inputs = mlp(), [], []
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    network[3].register_forward_pre_hook(lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage())))
    with regrow.attach(network, optimizer, WeightPruner(Signed(), every=100)):
        for x, _ in batches():
            kept.append(network(x).sum())
            kept[-1].backward()
            optimizer.step()
        gc.collect()
        assert [reference() for reference in inputs] == [None] * 4


def step(network, optimizer, x, y):
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(x), y).backward()
    optimizer.step()


@pytest.mark.parametrize("name", ONLINE)
def test_a_saved_run_resumes_to_the_same_bits(name):
    whole = plain_loop(straight := mlp(), ONLINE[name](), batches(), epochs=4)
    file = None
    for _ in range(2):
        network = mlp()
        optimizer = torch.optim.Adam(network.parameters(), 0.05)
        with regrow.attach(network, optimizer, *ONLINE[name]()) as run:
            owners = network, optimizer, run
            for owner, state in zip(owners, torch.load(file, weights_only=True), strict=True) if file else ():
                owner.load_state_dict(state)
            for batch in [*batches()] * 2:
                step(network, optimizer, *batch)
            torch.save([owner.state_dict() for owner in owners], file := io.BytesIO())
            file.seek(0)
    assert same_state(network, straight)
    assert run.metrics() == whole.metrics()
    assert run.history.equals(whole.history)


@pytest.mark.parametrize("make", [mlp, convnet])
def test_leaving_removes_every_hook(make):
    network = make()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    with pytest.raises(ZeroDivisionError), regrow.attach(network, optimizer, WeightPruner(Signed(), 1, 50)):
        step(network, optimizer, *next(iter(batches(SHAPES[make]))))
        raise ZeroDivisionError
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in network.parameters())
    assert not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def test_what_attach_cannot_do_is_refused_by_name():
    network, pruner = mlp(), WeightPruner(Magnitude(), 1)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for arguments, message in [
        (([network], optimizer, pruner), "nn.ModuleDict"),
        ((network, optimizer), "needs a Callback"),
        ((network, optimizer, BCAP()), "call merge_units"),
        ((network, optimizer, [pruner]), "each as an argument"),
        ((network, pruner, pruner), "WeightPruner is no torch optimizer"),
        ((network, optimizer, pruner, pruner), "given twice"),
        ((nn.DataParallel(network), optimizer, pruner), "DistributedDataParallel"),
        ((copy.deepcopy(network), optimizer, pruner), "No optimizer trains"),
    ]:
        with pytest.raises(InputError, match=message):
            regrow.attach(*arguments)
    with regrow.attach(network, optimizer, pruner) as run:
        with pytest.raises(InputError, match="no state of a WeightPruner"):
            run.load_state_dict(network.state_dict())
        with pytest.raises(InputError, match="already running"):
            regrow.attach(network, optimizer, pruner)
        merge_units(network, batches(), LeastSquares(widths=[5, 5]), optimizers=[optimizer])
        with pytest.raises(InputError, match=r"0\.weight was replaced"):
            step(network, optimizer, *next(iter(batches())))


@pytest.mark.parametrize("name", ONLINE)
def test_callbacks_that_meet_a_fresh_model_start_anew(name):
    callbacks = ONLINE[name]()
    first, second = mlp(), mlp()
    runs = [plain_loop(network, callbacks, batches(), epochs=2).history for network in (first, second)]
    assert same_state(first, second)
    assert runs[0].equals(runs[1])


def test_a_model_that_was_compiled_and_has_run_is_observed():
    compiled = torch.compile(network := mlp(), backend="aot_eager")
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    step(compiled, optimizer, *next(iter(batches())))
    with regrow.attach(network, optimizer, pruner := WeightPruner(Gradient(), 1)):
        step(compiled, optimizer, *next(iter(batches())))
    assert pruner.state["criterion"]["trace"].any()


def test_a_copy_made_during_the_run_is_saved_without_this_package():
    network = mlp()
    with regrow.attach(network, torch.optim.SGD(network.parameters(), 0.1), WeightPruner(Signed(), 1)):
        saved = pickle.dumps(copy.deepcopy(network))
    assert b"regrow" not in saved
    assert torch.equal(pickle.loads(saved)(torch.ones(2, 6)), network(torch.ones(2, 6)))


class Slow(torch.optim.SGD):
    """Keeps a copy of the weights, as Lookahead does."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["slow"] = parameter.detach().clone()


@pytest.mark.parametrize(("kind", "name"), [(torch.optim.Rprop, "step_size"), (Slow, "slow")])
def test_a_new_unit_gets_the_state_that_its_optimizer_starts_with(kind, name):
    network = mlp()
    optimizer = kind(network.parameters(), 0.01)
    with regrow.attach(network, optimizer, GenerateAndTest(Magnitude(), every=3, layers="0")) as run:
        for batch in [*batches()][:3]:
            step(network, optimizer, *batch)
    new, weight = list(run.history.units[0]), network[0].weight
    assert torch.equal(optimizer.state[weight][name][new], weight[new] if kind is Slow else torch.full((2, 6), 0.01))
