"""`task=custom`, against plain Lightning scripts."""

import numpy as np
import own_task
import pandas as pd
import pytest
import torch
from commands import same_bits
from lightning import Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from own_task import LINE, STEPS

from regrow.callbacks import WeightPruner
from regrow.criteria import Gradient
from regrow.errors import SettingWarning
from regrow.jobs import load_network
from regrow.results import Sweep

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
STATEFUL = f"{LINE} task.module._target_=own_task.Stateful +data.own_generator=true"


def test_a_seed_has_the_rows_and_weights_of_a_plain_script(regrow, tmp_path, monkeypatch):
    job = regrow.result(f"{LINE} pruner=gradient schedule.every=2 schedule.sparsity=0.8 schedule.end=10 seed=4 runs=2")
    for name in "PL_GLOBAL_SEED", "PL_SEED_WORKERS":
        monkeypatch.setenv(name, "0")
    seed_everything(5)
    data, module, logger = own_task.Data(), own_task.Net(), CSVLogger(tmp_path)
    pruner = WeightPruner(Gradient(), every=2, sparsity=0.8, end=10)
    trainer = Trainer("cpu", max_epochs=3, logger=logger, callbacks=[pruner], enable_checkpointing=False)
    trainer.fit(module, data)
    trainer.test(module, data)
    expected = pd.read_csv(f"{logger.log_dir}/metrics.csv").groupby("step").last()
    ours = job.metrics.query("seed == 5").set_index("step").drop(columns=["seed", "diverged"])
    pd.testing.assert_frame_equal(ours, expected, check_like=True, check_dtype=False, rtol=1e-12)
    torch.testing.assert_close(load_network(job, 5).state_dict(), module.state_dict(), rtol=0, atol=0)
    assert job.metrics.query("seed == 4").val_loss.iloc[0] != ours.val_loss.iloc[0]


@pytest.mark.parametrize(
    ("line", "metric", "value"),
    [
        ("pruner=magnitude schedule.every=2 schedule.sparsity=0.8", "regrow/sparsity", 0.8),
        ("pruner=magnitude schedule.every=2 +schedule.amount=1", "regrow/sparsity", 9 / 160),
        ("pruner=contribution schedule.every=6", "regrow/replaced", 12),
        ("pruner=gradient method=replace schedule.every=9 estimator=ideal", "regrow/replaced", 8),
        ("pruner=adaptable schedule=continual schedule.rate=0.01 schedule.maturity=0", "regrow/replaced", 3),
        ("pruner=least_squares pruner.widths=[5]", "regrow/parameters", 47),
    ],
)
def test_a_pruner_has_its_usual_method_and_does_what_its_schedule_says(regrow, line, metric, value):
    job = regrow.result(f"{LINE} runs=1 {line}")
    assert job.metrics[metric].dropna().iloc[-1] == pytest.approx(value)
    network = load_network(job.folder)
    if metric != "regrow/replaced":
        remaining = sum(int(parameter.count_nonzero()) for parameter in network.parameters())
        assert remaining == job.metrics["regrow/parameters"].dropna().iloc[-1]


@pytest.mark.parametrize(
    "line",
    [
        f"{STATEFUL} pruner=dropout schedule.every=2",
        f"{STATEFUL} trainer.max_epochs=null trainer.max_steps=16 +trainer.val_check_interval=0.5",
        f"{LINE} pruner=contribution schedule.every=4 +trainer.accumulate_grad_batches=2 trainer.max_epochs=4",
        f"{LINE} pruner=least_squares pruner.widths=[5] schedule.start=1",
    ],
)
def test_a_stopped_job_resumes_from_its_last_epoch_to_the_same_bits(regrow, line):
    line += " runs=1 trainer.log_every_n_steps=1"
    whole = regrow.elsewhere("whole").result(line)
    STEPS.clear()
    regrow.interrupt(line, 5 if "accumulate" in line else 9)
    assert (len(STEPS), regrow.jobs()[0].finished) == (12, False)
    same_bits(regrow.result(line).metrics, whole.metrics)
    assert len(STEPS) == (24 if "accumulate" in line else 16 if "max_steps" in line else 18)


def test_a_fit_with_state_out_of_sight_says_so_when_it_resumes(regrow):
    regrow.interrupt(line := f"{LINE} task.module._target_=own_task.Simulated runs=1", 3)
    with pytest.warns(SettingWarning, match="may hold state that no checkpoint has"):
        regrow(line)


@pytest.mark.parametrize(
    ("line", "steps"),
    [
        (STATEFUL, 6 + 24),
        (f"{LINE} pruner=gradient schedule.every=2 schedule.end=8", 6 + 24),
        (f"{LINE} pruner=gradient schedule.every=2", 48),
        (f"{LINE} pruner=bcap", 48),
        (f"{LINE} task.module._target_=own_task.Cosine", 48),
        (f"{LINE} task.module._target_=own_task.Simulated", 48),
    ],
)
def test_more_epochs_build_on_a_shorter_run_only_where_that_equals_a_fresh_one(regrow, line, steps):
    fresh = regrow.elsewhere("fresh").result(longer := f"{line} runs=2 trainer.max_epochs=4")
    regrow(f"{line} runs=1")
    STEPS.clear()
    same_bits(regrow.result(longer).metrics, fresh.metrics)
    assert len(STEPS) == steps


def test_more_seeds_run_only_the_new_ones(regrow):
    regrow(f"{LINE} task.module._target_=own_task.Cosine seed=1 runs=1")
    STEPS.clear()
    job = regrow.result(line := f"{LINE} task.module._target_=own_task.Cosine runs=3 logger=csv")
    assert set(STEPS) == {0, 2}
    same_bits(job.metrics, regrow.elsewhere("fresh").result(line).metrics)
    assert len(pd.read_csv(job.folder / "csv" / "seed_1" / "metrics.csv").val_loss.dropna()) == 3


def test_seeds_that_stop_early_are_each_scored_at_their_own_end(regrow):
    stop = "+callbacks.stop={_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val_loss,patience:1}"
    job = regrow.result(f"{LINE} trainer.max_epochs=30 +task.module.lr=0.1 {stop}")
    assert job.metrics.groupby("seed").step.max().nunique() > 1
    (row,) = Sweep.of([job]).table().itertuples()
    assert (row.metric, row.seeds) == ("val_loss", 3)
    assert row.mean == pytest.approx(job.metrics.groupby("seed").val_loss.last().mean())


def test_a_nan_loss_is_named_even_where_the_score_is_finite(regrow):
    faulty = f"{LINE} runs=2 task.module._target_=own_task.Faulty +task.module.fault=blowup,none score.metric=val/acc"
    assert "diverged: seeds 0-1" in regrow(f"-m {faulty}")
    table = Sweep.load(regrow.results_dir).table().set_index("task.module.fault")
    assert (table.best.to_dict(), np.isfinite(table["mean"]).all()) == ({"blowup": False, "none": True}, True)


def test_lightnings_own_demo_runs(regrow):
    demos = "lightning.pytorch.demos.boring_classes"
    line = (
        f"task=custom task.module._target_={demos}.BoringModel trainer.max_epochs=1 runs=1 trainer.log_every_n_steps=8"
    )
    job = regrow.result(f"{line} pruner=magnitude schedule.every=8 score.metric=regrow/sparsity")
    assert int((load_network(job).layer.weight == 0).sum()) == 32
    assert "has logged nothing" in regrow.refusal(line)


def test_a_changed_data_file_or_folder_makes_another_job(regrow, tmp_path):
    folders = set()
    for text in "1,2", "1,3", "1,2":
        (tmp_path / "rows.csv").write_text(text)
        folders.add(regrow.result(f"{LINE} runs=1 trainer.max_epochs=1 +data.root={tmp_path}/rows.csv").folder)
    assert len(folders) == 2


def test_a_metric_that_was_never_logged_is_named_and_the_job_is_kept(regrow):
    assert "must be one of val_loss, val/acc" in regrow.refusal(f"{LINE} runs=1 score.metric=val_acc")
    assert "already finished" in regrow(f"{LINE} runs=1 score.metric=val/acc")


@pytest.mark.parametrize("sweep", ["", "-m "])
@pytest.mark.parametrize(
    ("fault", "error"), [("constructor", "TypeError"), ("step", "KeyError"), ("exit", "called sys.exit(0)")]
)
def test_an_error_in_the_users_code_shows_its_traceback(regrow, fault, error, sweep):
    with pytest.raises(SystemExit) as stop:
        regrow(f"{sweep}{LINE} task.module._target_=own_task.Faulty +task.module.fault={fault}")
    shown = "".join(regrow.capsys.readouterr())
    assert stop.value.code
    assert all(part in shown for part in ("Traceback", 'own_task.py", line', error))


EARLY = "+callbacks.stop={_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val_loss,min_delta:9,patience:1}"


@pytest.mark.parametrize(
    "line",
    [
        f"pruner=least_squares pruner.widths=[2] {EARLY}",
        "pruner=magnitude schedule.every=1 schedule.start=14 schedule.end=16 +trainer.check_val_every_n_epoch=2",
        "task.module._target_=own_task.SameNames",
    ],
    ids=["merged late", "pruned after the last validation", "tested under the same name"],
)
def test_the_last_validation_loss_is_the_final_networks(regrow, line):
    job, data = regrow.result(f"{LINE} runs=1 {line}"), own_task.Data()
    data.setup("fit")
    x, y = data.validation[:]
    expected = torch.nn.functional.cross_entropy(load_network(job)(x), y).item()
    assert job.metrics.val_loss.dropna().iloc[-1] == pytest.approx(expected)
    assert ("test/val_loss" in job.metrics) == ("SameNames" in line)


def test_a_score_does_not_stick_to_its_job(regrow):
    regrow.refusal(f"{LINE} runs=1 score.metric=mistyped")
    assert Sweep.load(regrow.results_dir).table().metric[0] == "val_loss"
    regrow(f"{LINE} runs=1 seed=1 score.metric=val/acc")
    shown = regrow(f"{LINE} runs=1 seed=1 logger=csv")
    assert all(part in shown for part in ("val_loss at the end", "logger.csv gets nothing"))


def test_the_cubic_ends_in_time_where_max_steps_counts_two_optimizers(regrow):
    line = "task.module._target_=own_task.TwoOptimizers trainer.max_epochs=-1 trainer.max_steps=24"
    rows = regrow.result(f"{LINE} {line} runs=1 pruner=magnitude schedule.every=3 schedule.sparsity=0.9").metrics
    assert rows["regrow/sparsity"].dropna().iloc[-1] == pytest.approx(0.9)
