"""The guarantees of one job: its folder, its seeds, and resuming."""

import gc
import shutil
import signal
import weakref
from pathlib import Path

import own_task
import pytest
from commands import IRIS, PERMUTED, PRUNE, REGRESSION, SYNTHETIC, same_bits
from test_own_task import STATEFUL
from threadpoolctl import threadpool_info, threadpool_limits

from regrow.criteria import Activation
from regrow.jobs import runner
from regrow.jobs.fitting import JobTrainer
from regrow.ops import regression
from regrow.tasks import MnistTrain

JOBS = {
    "random pairs": f"{SYNTHETIC} estimator=random estimator.every=300",
    "screened": f"{SYNTHETIC} pruner=refit generator=screened",
    "dropout": f"{PRUNE} pruner=dropout pruner.p=0.01 pruner.decay=0.9999",
    "signed": f"{PRUNE} pruner=signed pruner.labels=false",
    "mixed": f"{PRUNE} pruner=mixed pruner.switch=0.01",
    "regression": f"{REGRESSION} pruner=adaptable estimator=ideal",
    "permuted": PERMUTED,
    "iris": IRIS,
}


@pytest.mark.parametrize("name", JOBS)
def test_a_seed_has_the_same_bits_alone_among_others_on_two_threads_and_resumed(regrow, name):
    together = regrow.result(f"{JOBS[name]} runs=3 threads=2").metrics
    assert together[together.seed == 0].iloc[:, 2].tolist() != together[together.seed == 1].iloc[:, 2].tolist()
    alone, line = regrow.elsewhere("alone"), f"{JOBS[name]} seed=2 runs=1 checkpoint_seconds=0"
    alone.interrupt(line, together.step.max() * 0.55)
    assert not alone.jobs()[0].finished
    assert (alone.jobs()[0].folder / "checkpoint.ckpt").exists()
    same_bits(alone.result(line).metrics, together[together.seed == 2])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=["int", "term", "kill"])
def test_a_stopped_process_fails_and_resumes_to_the_same_bits(regrow, number):
    line = "runs=1 steps=2e6 estimator=random"
    process = regrow.start(f"{line} checkpoint_seconds=0.05")
    process.signal_at_first_checkpoint(regrow.results_dir, number)
    status, output = process.finish()
    assert "Traceback" not in output
    assert status in (128 + number, -number)
    assert not regrow.jobs()[0].finished
    same_bits(regrow.result(line).metrics, regrow.elsewhere("whole").result(line).metrics)


@pytest.mark.parametrize(("line", "threads"), [(f"{SYNTHETIC} pruner=refit", 2), (f"{IRIS} pruner=least_squares", 1)])
def test_least_squares_keeps_off_other_jobs_cores(regrow, monkeypatch, line, threads):
    seen, inverse = set(), regression.inverse

    def watched(*arguments):
        seen.update(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
        return inverse(*arguments)

    monkeypatch.setattr(regression, "inverse", watched)
    with threadpool_limits(2, "blas"):
        regrow(f"{line} runs=1 steps=1000 threads={threads}")
    assert seen == {1}


@pytest.mark.plots
def test_a_folder_holds_the_contract(regrow):
    result = regrow.result(f"{PRUNE} pruner=magnitude seed=3 runs=2")
    assert list(result.metrics)[:5] == ["seed", "step", "rmse", "mae", "sparsity"]
    assert result.metrics.groupby("seed").step.apply(list).to_dict() == {s: [*range(100, 3001, 100)] for s in (3, 4)}
    assert result.config["callbacks"]["pruner"]["every"] == 100
    assert {"format", "versions", "commit", "hardware", "seconds"} <= result.provenance.keys()
    assert {"checkpoint.ckpt", "mnist_prune.png"} <= {path.name for path in result.folder.iterdir()}


def test_a_finished_job_stands_only_for_itself(regrow, monkeypatch):
    first = regrow.result("runs=1 steps=2e4")
    assert "already finished" in regrow("runs=1 steps=20_000 threads=2 task.l2=0.0 checkpoint_seconds=1")
    others = [regrow.result(f"runs=1 steps=2e4 {change}") for change in ("pruner.decay=0.99", "kernels=false")]
    monkeypatch.setattr(Activation, "version", 2)
    others.append(regrow.result("runs=1 steps=2e4"))
    assert len({result.folder for result in [first, *others]}) == 4


def test_networks_are_trained_once_for_each_recipe_and_seed(regrow, monkeypatch):
    trained, finish = [], MnistTrain.on_train_end
    monkeypatch.setattr(MnistTrain, "on_train_end", lambda task: (trained.append(task.seeds), finish(task)))
    regrow("task=mnist_train task.epochs=3 task.hidden=[6,5] runs=2")
    regrow(f"{PRUNE} pruner=random runs=3")
    regrow(f"{PRUNE} pruner=random runs=1 task.lr=0.01")
    assert trained == [(0, 1), (2,), (0,)]


@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_users_task_that_is_terminated_resumes_to_the_same_bits(regrow):
    line = f"{STATEFUL} trainer.max_epochs=40 runs=1 pruner=gradient schedule.every=5"
    process = regrow.start(f"{line} checkpoint_seconds=0", cwd=Path(own_task.__file__).parent)
    process.signal_at_first_checkpoint(regrow.results_dir, signal.SIGTERM)
    status, output = process.finish()
    assert ("Traceback" in output, status) == (False, 143)
    own_task.STEPS.clear()
    resumed = regrow.result(line)
    assert 0 < len(own_task.STEPS) < 240
    same_bits(resumed.metrics, regrow.elsewhere("whole").result(line).metrics)


def test_two_processes_share_one_job_and_its_networks(regrow):
    processes = [regrow.start(f"{PRUNE} runs=2") for _ in range(2)]
    statuses, outputs = zip(*(process.finish() for process in processes), strict=True)
    assert statuses == (0, 0), outputs
    assert sorted("already finished" in output for output in outputs) == [False, True]
    assert sorted("training 2 networks" in output for output in outputs) == [False, True]


def test_paths_may_hold_a_tilde_spaces_and_commas(regrow, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(regrow.data_dir, tmp_path / "données (2)")
    result = regrow.result([*PRUNE.split(), "runs=1", "results_dir=~/a b, [c]", "data_dir=~/données (2)"])
    assert result.folder.parent == tmp_path / "a b, [c]"


@pytest.mark.parametrize("line", [SYNTHETIC, f"{PRUNE} pruner=signed", IRIS, own_task.LINE], ids=range(4))
def test_a_sweep_holds_no_earlier_fit_when_it_starts_the_next(regrow, monkeypatch, line):
    fitted, held, fit = weakref.WeakSet(), [], JobTrainer.fit

    def watched(trainer, module, *arguments, **options):
        if type(module) is not MnistTrain:
            held.append(len(fitted))
        fitted.add(module)
        fit(trainer, module, *arguments, **options)

    monkeypatch.setattr(JobTrainer, "fit", watched)
    monkeypatch.setattr(runner, "_COLLECT_SECONDS", 0)
    monkeypatch.setattr(gc, "enable", gc.disable)  # No collection may happen by chance.
    try:
        regrow(f"-m {line} seed=0,2 runs=2")
    finally:
        monkeypatch.undo()
        gc.enable()
    assert held in ([0] * 2, [0] * 4)
