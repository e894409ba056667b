"""The `regrow/...` metrics and the history of events, against counts made by hand."""

from types import SimpleNamespace

import pytest
import torch
from helpers import fit, plain_loop, small_prune_task
from models import Plain, batches, mlp
from torch import nn
from torch.optim.swa_utils import AveragedModel

import regrow
from regrow.callbacks import GenerateAndTest, WeightPruner, dormancy
from regrow.criteria import Magnitude
from regrow.engine.events import Events
from regrow.tasks import SlowRegression, Synthetic


def test_a_run_has_only_the_metrics_of_its_methods():
    pruned = plain_loop(mlp(), [WeightPruner(Magnitude(), every=1, amount=15, layers="0")], batches(count=8), epochs=1)
    assert pruned.metrics() == {"regrow/parameters": 213 - 15, "regrow/sparsity": 0.25, "regrow/sparsity/0": 0.25}
    network = mlp()
    with regrow.attach(network, torch.optim.SGD(network.parameters()), GenerateAndTest(Magnitude())) as run:
        assert run.metrics() == {"regrow/parameters": 213, "regrow/replaced": 0}


def test_a_layer_that_has_lost_nothing_yet_counts_towards_the_sparsity():
    network = mlp(sizes=(6, 10))
    run = plain_loop(network, [WeightPruner(Magnitude(), every=9)], batches(count=8), epochs=1)
    assert [run.metrics()[f"regrow/sparsity{layer}"] for layer in ("", "/0", "/3")] == [0, 0, 0]


def test_a_trainer_without_a_logger_has_the_metrics_at_the_end():
    trainer = fit(Plain(mlp()), WeightPruner(Magnitude(), every=1, amount=19), data=batches(), max_steps=2)
    assert trainer.callback_metrics["regrow/parameters"] == 213 - 38


def test_two_replacers_add_up():
    replacers = [GenerateAndTest(Magnitude(), every=every, layers=name) for name, every in (("0", 1), ("3", 2))]
    assert plain_loop(mlp(), replacers, batches(count=16), epochs=1).metrics()["regrow/replaced"] == 4 + 2


def test_a_frozen_layer_counts_towards_the_sparsity_only_if_it_was_pruned():
    network = mlp()
    optimizer, pruner = torch.optim.SGD(network.parameters()), WeightPruner(Magnitude(), every=1, amount=19)
    with regrow.attach(network, optimizer, pruner) as run:
        for frozen in network[0], network[3]:
            frozen.requires_grad_(False)
            optimizer.zero_grad()
            network(torch.ones(6)).sum().backward()
            optimizer.step()
        zeros = {name: (network.get_submodule(name).weight == 0).float() for name in "36"}
        expected = {f"regrow/sparsity/{name}": own.mean().item() for name, own in zeros.items()}
        pruned = sum(own.sum().item() for own in zeros.values())
        assert run.metrics() == pytest.approx(
            expected | {"regrow/parameters": 213 - pruned, "regrow/sparsity": pruned / 130}
        )


def test_an_average_inside_the_model_adds_no_parameters():
    model = nn.ModuleList([network := mlp(), AveragedModel(network)])
    with regrow.attach(model, torch.optim.SGD(network.parameters()), WeightPruner(Magnitude(), 1)) as run:
        assert run.metrics()["regrow/parameters"] == 213


def test_a_streaming_task_counts_the_first_seeds_network():
    assert Synthetic([0, 1], features=7, inputs=3).parameter_count() == 7 * 3 + 7
    assert SlowRegression([0, 1], hidden=[4]).parameter_count() == (20 * 4 + 4) + (4 + 1)
    task = small_prune_task([0, 1], 5, [3])
    task.mask[0, [0, 1, -1]] = False
    assert (task.parameter_count(), task.prunable().pruned()) == (5 * 3 + 3, [2, 1])


def test_a_units_size_is_a_trace_of_its_activity_corrected_for_its_age():
    sizes = torch.rand(1, 3, 4, generator=torch.Generator().manual_seed(0))
    state = {"size": torch.zeros(1, 4), "mass": torch.zeros(1, 4)}
    for window in sizes[:, :1], None, sizes[:, 1:2].expand(1, 50, 4), sizes[:, 2:]:
        dormancy.observe(state, SimpleNamespace(activity=lambda window=window: window))
    weights = 0.01 * 0.99 ** torch.arange(51, -1, -1)
    torch.testing.assert_close(state["size"][0], weights @ sizes[0, [0, *[1] * 50, 2]])
    torch.testing.assert_close(state["mass"], weights.sum().expand(1, 4))


def test_each_unit_is_dormant_beside_its_own_seed_and_layer_unless_it_is_new():
    mass = torch.tensor([[1, 1, 0.01, 0], [1, 1, 1, 1]])
    first = {"size": mass * torch.tensor([[0.05, 1, 1, 0], [5, 100, 100, 9]]), "mass": mass}
    silent = {"size": torch.zeros(2, 3), "mass": torch.ones(2, 3)}
    assert dormancy.tallies([first, silent]) == {"dormant units": 1 + 1 + 6, "watched units": 7 + 6}


def test_events_that_change_nothing_are_left_out_and_the_rest_are_in_order_of_steps():
    events = Events()
    events.add_weights(2, "b", 0, 3)
    events.add_weights(2, "a", 0, 0)
    events.add_units(2, "a", [], replaced=True)
    events.add_units(2, "a", [4], replaced=False)
    events.add_weights(1, "c", 1, 0)
    assert events.table().values.tolist() == [
        [1, "c", "weights", 1, 0, ()],
        [2, "b", "weights", 0, 3, ()],
        [2, "a", "units", 1, 0, (4,)],
    ]


def test_a_restored_history_is_still_bounded(monkeypatch):
    monkeypatch.setattr(Events, "LIMIT", 2)
    first, second = Events(), Events()
    for step in 1, 2:
        first.add_weights(step, "a", 1, 0)
    second.load_state_dict(first.state_dict())
    second.add_weights(3, "a", 1, 0)
    assert second.table().step.tolist() == [2, 3]
