"""What a user sees of the Callbacks: logged metrics, and the history of events."""

import pandas as pd
import pytest
import torch
from helpers import fit, plain_loop, small_prune_task
from lightning.pytorch.loggers import CSVLogger
from models import Plain, batches, mlp, same_state
from test_model_pruning import METHODS

from regrow.callbacks import BCAP, GenerateAndTest, WeightPruner
from regrow.criteria import Magnitude
from regrow.engine.events import Events
from regrow.generators import RandomGrowth
from regrow.merging import LeastSquares


def logged(folder, model, *callbacks, **settings):
    fit(model, *callbacks, logger=CSVLogger(folder, version=0), **settings)
    return pd.read_csv(folder / "lightning_logs" / "version_0" / "metrics.csv")


def test_a_trainers_logger_gets_the_metrics_at_its_interval_and_at_the_end(tmp_path):
    model = Plain(mlp())
    callbacks = WeightPruner(Magnitude(), every=1, amount=19), GenerateAndTest(Magnitude(), every=2)
    rows = logged(tmp_path, model, *callbacks, data=batches(count=40), max_epochs=1, log_every_n_steps=2)
    assert rows["regrow/sparsity"].tolist() == [0.2, 0.4, 0.5]
    assert rows["regrow/replaced"].tolist() == [4, 8, 8]
    assert rows["regrow/parameters"].tolist() == [213 - 38, 213 - 76, 213 - 95]
    assert rows["regrow/dormant_pct"].between(0, 100).all()
    for name, mask in callbacks[0].masks.items():
        assert rows[f"regrow/sparsity/{name[:-7]}"].iloc[-1] == pytest.approx(1 - mask.float().mean())


def test_merging_and_streaming_tasks_log_too(tmp_path):
    rows = logged(tmp_path / "a", Plain(mlp()), BCAP(LeastSquares(widths=[2, 2])), data=batches(), max_epochs=1)
    assert rows["regrow/parameters"].tolist() == [213, 29]
    rows = logged(tmp_path / "b", small_prune_task([0, 1], 5, [5], steps=30), WeightPruner(Magnitude(), every=10))
    assert rows["regrow/sparsity"].iloc[-1] == 0.1


@pytest.mark.parametrize("name", METHODS)
def test_logging_changes_no_bit(name, tmp_path):
    logged(tmp_path, watched := Plain(mlp()), *METHODS[name](), data=batches(), max_epochs=2, log_every_n_steps=1)
    fit(alone := Plain(mlp()), *METHODS[name](), data=batches(), max_epochs=2)
    assert same_state(watched, alone)


def test_dormant_units_are_those_under_a_tenth_of_their_layers_mean():
    network = mlp(sizes=(6, 10))
    network.requires_grad_(False)[0].weight.zero_()
    network[0].bias.copy_(torch.tensor([-1, -1, 0.05, 0.2, 1, 1, 1, 1, 2, 3.75]))
    run = plain_loop(network.requires_grad_(), [GenerateAndTest(Magnitude(), every=9)], batches(count=8), epochs=1)
    assert run.metrics()["regrow/dormant_pct"] == 30


def test_the_history_says_what_went_and_what_came():
    pruner = WeightPruner(Magnitude(), every=2, amount=50, sparsity=0.5, growth=RandomGrowth(0.1), layers="3")
    replacer = GenerateAndTest(Magnitude(), every=3, layers="0")
    run = plain_loop(mlp(), [pruner, replacer], batches(), epochs=1)
    new = tuple(replacer.state["born"]["0"][0].nonzero()[:, 0].tolist())
    assert list(run.history) == ["step", "layer", "kind", "removed", "added", "units"]
    assert run.history.values.tolist() == [
        [2, "3", "weights", 50, 0, ()],
        [3, "0", "units", 2, 2, new],
        [4, "3", "weights", 5, 5, ()],
    ]


def test_the_history_of_merges_names_the_units():
    model, bcap = Plain(mlp(), lr=0), BCAP(LeastSquares(widths=[7]), layers="network.0")
    fit(model, bcap, data=batches(), max_epochs=1)
    ((step, layer, kind, removed, added, units),) = bcap.history.values
    assert (step, layer, kind, removed, added) == (4, "network.0", "units", 3, 0)
    assert torch.equal(model.network[0].weight, mlp()[0].weight[[n for n in range(10) if n not in units]])


def test_the_history_is_bounded(monkeypatch):
    monkeypatch.setattr(Events, "LIMIT", 5)
    run = plain_loop(mlp(), [WeightPruner(Magnitude(), every=1)], batches(), epochs=3)
    assert run.history.step.tolist() == [8, 9, 10, 11, 12]
