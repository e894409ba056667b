"""What earlier releases wrote still opens. Never regenerate `stored`.

It holds finished jobs of two seeds, each with its checkpoints from partway, and the networks behind one of them.
"""

import shutil
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

from regrow.cli import run, summary
from regrow.jobs.fitting import Checkpointer
from regrow.results import Result, Sweep

FORMAT_1 = Path(__file__).parent / "stored" / "format-1"
LINES = {
    "synthetic": "steps=6000 schedule.every=1000 task.log_every=500 task.maturity=900 "
    "estimator=random estimator.every=300",
    "mnist_prune": "steps=3000 schedule.every=100 task.epochs=3 task.hidden=[6,5] "
    "pruner=dropout pruner.p=0.01 pruner.decay=0.9999",
    "slow_regression": "steps=3000 task.log_every=500 task.flip_every=700 schedule.rate=0.001 "
    "pruner=adaptable estimator=ideal",
    "bcap_iris": "task.epochs=20 task.hidden=[30] task.dropout=0.1 schedule.start=5 schedule.every=10 pruner=bcap",
}
each_task = pytest.mark.parametrize("task", LINES)


def line(task):
    return f"task={task} {LINES[task]} runs=2"


def stored(task):
    (folder,) = FORMAT_1.glob(f"{task}-*")
    return Result(folder)


def same_rows(ours, theirs):
    """Up to another processor's rounding. Later releases may add metrics."""
    assert_frame_equal(ours[theirs.columns], theirs, rtol=1e-3)


def versions(result):
    """The data's fingerprint ends with the version of the training, if there was any."""
    return result.provenance["methods"], result.provenance["data"].partition("training")[2]


def test_every_stored_job_has_its_line():
    assert sorted(path.parent.name.split("-")[0] for path in FORMAT_1.glob("*/config.yaml")) == sorted(LINES)


@each_task
@pytest.mark.plots
def test_a_result_opens(regrow, task):
    result = stored(task)
    assert (result.finished, result.provenance["format"], result.settings["task"]) == (True, 1, task)
    assert result.metrics.seed.unique().tolist() == list(result.seeds) == [0, 1]
    rows, score = result.metrics, result.config["score"]
    end = rows.step.max()
    scored = rows[(rows.step > (1 - score["last"]) * end) | (rows.step == end)]
    shown = regrow.call(summary.main, [f"results_dir={FORMAT_1}", f"output_dir={regrow.results_dir}", f"task={task}"])
    mean = shown.splitlines()[3].split("  ")[1]
    assert float(mean) == round(scored[score["metric"]].mean(), len(mean.partition(".")[2]))
    assert (regrow.results_dir / f"{task}.png").is_file()


@each_task
def test_a_checkpoint_resumes_to_the_stored_rows(regrow, monkeypatch, task, budgets_on_fitted_data):
    job = regrow.result(line(task))  # A raised version changes the folder's name, so ask for it.
    job.metrics_path.unlink()
    checkpoints = sorted(stored(task).folder.glob("*.ckpt"))
    for path in checkpoints:
        shutil.copy(path, job.folder)
    starts, on_train_start = [], Checkpointer.on_train_start

    def note_start(checkpointer, trainer, module):
        starts.append(module.position / module.steps)
        on_train_start(checkpointer, trainer, module)

    monkeypatch.setattr(Checkpointer, "on_train_start", note_start)
    same_rows(regrow.result(line(task)).metrics, stored(task).metrics)
    assert len(starts) == len(checkpoints) > 0
    assert all(0 < start < 1 for start in starts)


def test_cached_networks_load(regrow):
    regrow(line("mnist_prune"))
    (ours,), (theirs,) = regrow.results_dir.glob("networks/*"), FORMAT_1.glob("networks/*")
    shutil.rmtree(ours)
    shutil.copytree(theirs, ours)
    job = regrow.result(f"{line('mnist_prune')} pruner.decay=0.9")
    assert all(path.read_bytes() == (ours / path.name).read_bytes() for path in theirs.iterdir())
    # The first row comes before any pruning, and so depends on the networks alone.
    same_rows(job.metrics.query("step == 100"), stored("mnist_prune").metrics.query("step == 100"))


@each_task
def test_a_stored_config_runs_the_same_job_as_its_line(regrow, tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(regrow.data_dir)
    regrow.call(run.main, ["--config-path", str(stored(task).folder), "--config-name", "config"])
    regrow.results_dir = tmp_path / "results"
    assert "already finished" in regrow(line(task))


@each_task
def test_a_job_keeps_its_folder_rows_and_settings_until_a_version_is_raised(regrow, task):
    old, new = stored(task), regrow.result(line(task))
    if versions(new) != versions(old):
        pytest.skip("a version was raised, so the stored job no longer stands in for this one")
    assert new.folder.name == old.folder.name
    assert {path.name for path in regrow.results_dir.glob("networks/*")} <= {
        path.name for path in FORMAT_1.glob("networks/*")
    }
    same_rows(new.metrics, old.metrics)
    assert list(Sweep.of([old, new]).arms) == list(Sweep.of([old]).arms)


def test_an_override_of_a_stored_config_reaches_the_callback(regrow):
    job = regrow.result(["--config-path", str(stored("synthetic").folder), "-cn", "config", "pruner.decay=0.5"])
    assert job.config["callbacks"]["pruner"]["criterion"]["decay"] == 0.5
    assert "already finished" in regrow(f"{line('synthetic')} pruner.decay=0.5")
