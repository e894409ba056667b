"""A setting is honoured, or named."""

import warnings

import pytest
import torch
from helpers import fit, small_prune_task
from lightning.pytorch.callbacks import LambdaCallback
from models import Plain, batches, mlp

from regrow.callbacks import BCAP, Decorrelator, GenerateAndTest, WeightPruner
from regrow.criteria import Contribution, Magnitude, Mixed, UnitCriterion
from regrow.errors import InputError, SettingWarning
from regrow.estimators import AllPairs
from regrow.tasks import SlowRegression
from regrow.views import Field


def test_a_rate_waits_for_start():
    replacers = [GenerateAndTest(Contribution(), rate=0.1, start=20) for _ in range(2)]
    fit(SlowRegression([0], 30, hidden=[10]), replacers[0])
    fit(Plain(mlp(sizes=(6, 10))), replacers[1], data=batches(), max_steps=30)
    assert [replacer.history.step.tolist() for replacer in replacers] == [[*range(21, 31)]] * 2


@pytest.mark.parametrize("setting", [{"every": 10}, {"share": 0.5}])
def test_a_rate_takes_no_period_or_share(setting):
    with pytest.raises(InputError, match="no `every` or `share`"):
        GenerateAndTest(Contribution(), rate=0.1, **setting)


class Counting(UnitCriterion):
    def initial(self, units, device):
        zeros = torch.zeros(1, units.count)
        fields = {reduce: Field(zeros.clone(), reduce) for reduce in ("sum", "max", "none")}
        return fields | {"anything": zeros, "steps": torch.tensor(0)}

    def observe(self, state, units):
        for name in state:
            state[name] += 1 if name == "steps" else units.activations().values.shape[2]

    def utility(self, state, units, eligible, count):
        return state["anything"]

    def hand_over(self, state, units, chosen):
        pass


@pytest.mark.parametrize(("accumulate", "expected"), [(1, [12, 12, 12, 12, 2]), (2, [12, 8, 12, 6, 1])])
def test_a_users_state_is_observed_under_any_name_and_combined_as_it_declares(accumulate, expected):
    """The batches have 8 and 4 examples."""
    replacer = GenerateAndTest(Counting(0.9), every=100)
    fit(Plain(mlp()), replacer, data=batches(count=12), max_epochs=1, accumulate_grad_batches=accumulate)
    assert [field.max().item() for field in replacer.state["criterion of network.0"].values()] == expected


def test_mixed_needs_something_that_prunes():
    with pytest.raises(InputError, match="Mixed switches at a sparsity"):
        fit(Plain(mlp()), GenerateAndTest(Mixed(), every=2), data=batches(), max_epochs=1)
    replacer, pruner = GenerateAndTest(Mixed(0.2), every=2), WeightPruner(Magnitude(), 2, 190, 0.9)
    fit(model := Plain(mlp()), replacer, pruner, data=batches(), max_steps=2)
    gradient = replacer.state["criterion"]["trace"][0].clone()
    fit(model, replacer, pruner, data=batches(), max_steps=1)
    assert torch.equal(replacer.state["criterion"]["trace"][0], gradient)


SHORT = {
    r"reaches only 6.3% sparsity in this run's 8 steps, not the 80.0%": lambda: [WeightPruner(Magnitude(), 2, 3, 0.8)],
    "Lower `end`": lambda: [WeightPruner(Magnitude(), 2, sparsity=0.8, end=50)],
    "first event is at step 9 of 8": lambda: [WeightPruner(Magnitude(), 9)],
    "never switches": lambda: [WeightPruner(Mixed(0.6), 2, sparsity=0.5, end=4)],
    "first event is at step 10 of 8": lambda: [GenerateAndTest(Magnitude(), every=2, maturity=8)],
    "first event is at step 100 of 8": lambda: [GenerateAndTest(Magnitude(), rate=0.001)],
    "stops at step 3": lambda: [GenerateAndTest(Magnitude(), every=4), Decorrelator(AllPairs(), stop=3)],
}


@pytest.mark.parametrize("message", SHORT)
@pytest.mark.parametrize("foreseen", [True, False])
def test_a_run_that_is_too_short_says_so_once_and_as_early_as_it_can(message, foreseen):
    def stop(trainer, *_):
        early.append(len(caught))
        trainer.should_stop = trainer.global_step == 8

    early, watcher = [], LambdaCallback(on_train_batch_end=stop)
    with pytest.warns(SettingWarning, match=message) as caught:
        fit(Plain(mlp()), *SHORT[message](), watcher, data=batches(), max_epochs=2 if foreseen else -1)
    assert (early[0], len(caught)) == (foreseen, 1)


def test_a_merge_that_never_comes_says_so():
    with pytest.warns(SettingWarning, match="BCAP never acts"):
        fit(Plain(mlp()), BCAP(start=3), data=batches(), max_steps=5)


def test_a_run_that_is_just_long_enough_says_nothing():
    callbacks = WeightPruner(Magnitude(), 2, 38, 0.8, scope="layer"), GenerateAndTest(Magnitude(), every=8)
    with warnings.catch_warnings():
        warnings.simplefilter("error", SettingWarning)
        fit(Plain(mlp()), *callbacks, data=batches(count=64), max_epochs=2, accumulate_grad_batches=2)
    assert [callback.history.step.max() for callback in callbacks] == [8, 8]


def test_a_streaming_task_says_so_too_and_refuses_what_it_would_ignore():
    with pytest.warns(SettingWarning, match="reaches only 10.0%"):
        fit(small_prune_task([0], 5, [5], steps=30), WeightPruner(Magnitude(), 10, sparsity=0.5))
    for setting in {"layers": "0"}, {"seed": 1}:
        with pytest.raises(InputError, match="Drop `layers`, `exclude` and `seed`"):
            fit(small_prune_task([0], 5, [5], steps=30), WeightPruner(Magnitude(), 10, **setting))
