"""The group `optimizer`, and the short benchmark, from the command line."""

import own_task
import pytest
import torch
from commands import same_bits
from hydra import compose, initialize_config_module

from regrow.cli import summary
from regrow.jobs import load_network

SHORT = "task=permuted_mnist_short task.tasks=3 task.task_length=300 task.hidden=[12,8] runs=2"
OPTIMIZERS = "sgd,decorrelated,adam,l2_init,shrink_perturb,clipping,upgd"


def test_each_optimizer_learns_in_its_own_way_and_is_compared_with_sgd(regrow):
    regrow(f"-m {SHORT} optimizer={OPTIMIZERS}")
    sizes = {job.settings["optimizer"]: job.metrics.weight_size.iloc[-1] for job in regrow.jobs()}
    assert sizes.keys() == set(OPTIMIZERS.split(","))
    assert len(set(sizes.values())) == len(sizes)
    table = regrow.call(summary.main, [f"results_dir={regrow.results_dir}", "baseline=optimizer=sgd"])
    assert all(f"optimizer={name} " in table for name in sizes)
    assert "no baseline" not in table


@pytest.mark.parametrize("method", ["optimizer=decorrelated", "optimizer=upgd", "+baseline=redo schedule.every=200"])
def test_an_interrupted_job_resumes_with_the_same_bits(regrow, method):
    line = f"{SHORT} task.window=30 {method}"
    regrow.interrupt(line, 400)
    same_bits(regrow.result(line).metrics, regrow.elsewhere("whole").result(line).metrics)


def test_a_stored_config_takes_an_override_of_its_optimizer(regrow):
    first = regrow.result(f"{SHORT} optimizer=clipping")
    stored = ["--config-path", str(first.folder), "--config-name", "config", "optimizer.bound=0.5"]
    second = regrow.result(stored)
    assert load_network(second.folder, seed=0)[0].weight.abs().max() == torch.tensor(0.5 / 28)


def test_the_baselines_choose_their_own_pruner():
    with initialize_config_module("regrow.conf", version_base="1.3"):
        redo, swr = (compose("config", ["task=permuted_mnist", f"+baseline={name}"]) for name in ("redo", "swr"))
    pruner = redo.callbacks.pruner
    assert (pruner.criterion._target_, pruner.threshold, pruner.rate) == ("regrow.criteria.Activity", 0.1, None)
    assert not swr.pruner


def test_a_custom_task_takes_our_optimizer_or_keeps_a_key_of_that_name(regrow):
    line = f"{own_task.LINE} runs=1"
    plain, clipped = regrow.result(line), regrow.result(f"{line} +optimizer=clipping optimizer.bound=0.1")
    assert clipped.metrics.val_loss.dropna().iloc[-1] > plain.metrics.val_loss.dropna().iloc[-1]
    own = regrow.result(f"{line} +optimizer.lr=0.02 +task.module.lr=${{optimizer.lr}}")
    same_bits(own.metrics, plain.metrics)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{SHORT} +optimizer.rank=3", "optimizer=sgd has no settings"),
        (f"{SHORT} optimizer=upgd +optimizer.rank=3", "Unknown key"),
        (f"{SHORT} task.task_length=401", "at most the 400 training images"),
        (f"{SHORT} task.permute=rows", "permute must be one of pixels, labels"),
        ("task=synthetic +optimizer=upgd", "takes no optimizer"),
        (f"{own_task.LINE} +optimizer=sgd", "Nothing reads the key optimizer"),
        (f"{own_task.LINE} +optimizer=adam +task.module.lr=${{optimizer}}", "another name"),
    ],
)
def test_what_would_have_no_effect_is_refused(regrow, line, message):
    assert message in regrow.refusal(line)
