"""More seeds or steps of our tasks start from what is stored, and any final network loads."""

import shutil

import pytest
import torch
from commands import IRIS, PERMUTED, PRUNE, REGRESSION, SYNTHETIC, same_bits

from regrow.data.classification import Iris
from regrow.data.mnist import EvenOdd
from regrow.errors import InputError
from regrow.jobs import load_network
from regrow.jobs.archives import read
from regrow.ops.online import Descent
from regrow.tasks import PermutedMnist, SlowRegression, Synthetic
from regrow.tasks.base import StreamTask

TRAIN = "task=mnist_train task.epochs=2 task.hidden=[6,5]"


@pytest.fixture
def work(monkeypatch):
    """The steps that streaming tasks take, for each seed."""
    counts, take = {}, StreamTask._take

    def counted(task, window):
        counts.update({seed: counts.get(seed, 0) + len(window) for seed in task.seeds})
        take(task, window)

    monkeypatch.setattr(StreamTask, "_take", counted)
    return counts


@pytest.mark.parametrize(
    ("line", "change", "expected"),
    [
        (f"{SYNTHETIC} estimator=random estimator.every=300", "steps=9000 runs=3", {0: 9000, 1: 3000, 2: 3000}),
        (f"{PRUNE} pruner=dropout", "steps=4000 runs=2 seed=1", {1: 1000, 2: 1000}),
        (f"{REGRESSION} pruner=adaptable task.flip_one=false", "steps=4200 seed=1", {1: 1200, 2: 1200}),
        (PERMUTED, "task.tasks=4 seed=1", {1: 400, 2: 400}),
        (TRAIN, "task.epochs=3 seed=1", {1: 400, 2: 400}),
        (SYNTHETIC, "seed=2 runs=3", {3: 6000, 4: 6000}),
        (f"{SYNTHETIC} steps=6200", "steps=9000 seed=1", {1: 9000, 2: 9000}),
        (f"{SYNTHETIC} kernels=false", "runs=3", {0: 6000, 1: 6000, 2: 6000}),
        (IRIS, "task.epochs=25 seed=1", {}),
    ],
)
def test_a_job_builds_on_another_only_where_that_equals_a_fresh_run(regrow, work, line, change, expected):
    first = regrow.result(f"{line} seed=1 runs=2")
    work.clear()
    job = regrow.result(longer := f"{line} runs=2 {change}")
    assert work == expected
    shutil.rmtree(first.folder)
    fresh = regrow.elsewhere("fresh").result(longer)
    same_bits(job.metrics, fresh.metrics)
    for seed in job.seeds:
        ours, theirs = (load_network(each, seed).state_dict() for each in (job, fresh))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_seeds_that_run_in_turn_are_taken_over_with_their_tables(regrow):
    line = "task=bcap_iris task.epochs=5 task.hidden=[8] pruner=none +analysis=merges"
    first, job = regrow.result(f"{line} runs=1"), regrow.result(f"{line} runs=2")
    assert job.provenance["built_on"] == [first.folder.name]
    same_bits(job.table("merges"), regrow.elsewhere("fresh").result(f"{line} runs=2").table("merges"))


def test_a_job_that_was_built_on_another_resumes(regrow, work):
    regrow(f"{SYNTHETIC} runs=1")
    regrow.interrupt(line := f"{SYNTHETIC} runs=3", 3000)
    job = regrow.result(line)
    assert work == {0: 6000, 1: 6000, 2: 6000}
    same_bits(job.metrics, regrow.elsewhere("fresh").result(line).metrics)


def is_plain(network):
    return all(type(module).__module__.startswith("torch.nn") for module in network.modules())


def test_a_pruned_network_has_the_error_and_sparsity_of_its_run(regrow):
    job = regrow.result(f"{PRUNE} pruner=magnitude runs=2 callbacks.pruner.amount=10 steps=3050")
    network, test, last = load_network(job, 1), EvenOdd(regrow.data_dir).test, job.metrics.iloc[-1]
    rmse = (network(test[torch.arange(len(test))])[:, 0] - test.labels).square().mean().sqrt()
    assert rmse.item() == pytest.approx(last.test_rmse, rel=1e-5)
    assert sum(int((weights == 0).sum()) for weights in network.parameters()) == 300
    assert is_plain(network)
    with pytest.raises(InputError, match="has the seeds 0 to 1"):
        load_network(job, 2)


def test_a_merged_network_has_the_error_and_width_of_its_run(regrow):
    job = regrow.result(f"{IRIS} runs=2 pruner=least_squares pruner.widths=[4]")
    network, (inputs, labels), last = load_network(job, 1), Iris().test, job.metrics.iloc[-1]
    assert 100 * (network(inputs).argmax(1) != labels).double().mean().item() == last.test_error_pct
    assert (network[-1].in_features, is_plain(network)) == (4, True)


@pytest.mark.parametrize(
    ("line", "make"),
    [
        (REGRESSION, lambda data: SlowRegression([0, 1], 3001, flip_every=700)),
        (PERMUTED, lambda data: PermutedMnist([0, 1], 1201, data_dir=data, hidden=[12, 12])),
        (SYNTHETIC, lambda data: Synthetic([0, 1], 6001, normaliser_decay=1 - 1e-7)),
    ],
)
def test_an_online_network_predicts_what_its_task_would_next(regrow, line, make):
    job, task = regrow.result(f"{line} runs=2"), make(regrow.data_dir)
    task.load_state_dict(read(job.folder / "checkpoint.ckpt")["state_dict"])
    network, step = load_network(job, 1), range(task.position, task.position + 1)
    task.on_fit_start()
    if isinstance(task, Synthetic):
        x, y = task.teacher(step.start, step.stop)
        torch.testing.assert_close(
            (network(x[1])[0] - y[1]).square(), task.advance(step, step)["mse"][1], rtol=1e-3, atol=1e-5
        )
    else:
        x, y = task.stream(step.start, step.stop)
        torch.testing.assert_close(network(x[1]), Descent(task.network, 0.0, 0.0).run(task.flat, x, y).sums[-1][1])
    assert is_plain(network)
