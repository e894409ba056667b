"""Reads back what the loggers wrote. wandb runs offline."""

import getpass
import json
import re
import socket
import struct
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import wandb
from commands import IRIS, SYNTHETIC
from own_task import LINE
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from regrow.cli import dashboard
from regrow.cli.dashboard import SECTIONS, workspace
from regrow.jobs.privacy import HIDDEN, public
from regrow.jobs.tracking import Wandb, wandb_run
from regrow.results import Result
from regrow.tasks import MnistPrune, Synthetic


def records(job, run="*"):
    """A run's file is a LevelDB log: blocks of 32 KiB, which hold pieces of records."""
    (path,) = job.folder.glob(f"wandb/offline-run-{run}/*.wandb")
    raw, at, pieces, found = path.read_bytes(), 7, b"", []
    while at + 7 <= len(raw):
        _, length, kind = struct.unpack_from("<IHB", raw, at)
        pieces, at = pieces + raw[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            found.append(Record.FromString(pieces))
            pieces = b""
        at += (left := -at % 32768) * (left < 7)
    return found


def of_kind(job, kind, run="*"):
    return [getattr(record, kind) for record in records(job, run) if record.HasField(kind)]


def history(job, run="*"):
    return [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item}
        for row in of_kind(job, "history", run)
    ]


def test_each_job_has_one_run_with_its_name_group_config_and_intervals(regrow):
    regrow(f"-m {SYNTHETIC} runs=3 task.lr=0.01,0.003 logger=wandb")
    runs = [of_kind(job, "run")[0] for job in regrow.jobs()]
    assert len({run.run_id for run in runs}) == 2
    assert runs[0].run_group == runs[1].run_group != ""
    for job, run in zip(regrow.jobs(), runs, strict=True):
        lr = job.config["task"]["lr"]
        assert f"task.lr={lr}" in run.display_name
        assert json.loads(next(item.value_json for item in run.config.update if item.key == "task"))["lr"] == lr
        rows, last = history(job), job.metrics.mse[job.metrics.step == 6000]
        assert [row["step"] for row in rows] == [*range(500, 6001, 500)]
        expected = [last.mean(), *scipy.stats.ttest_1samp(last, 0).confidence_interval()]
        np.testing.assert_allclose([rows[-1][f"mse{end}"] for end in ("", "_low", "_high")], expected)
        kept = "".join(map(str, records(job)))
        for private in f'"{getpass.getuser()}"', regrow.results_dir.parent.name, "made up data":
            assert private not in kept
        assert not re.search(rf"\b{re.escape(socket.gethostname())}\b", kept)


def test_a_run_collects_nothing_about_the_code_or_the_machine(tmp_path, capsys):
    with wandb_run(logger := Wandb(save_dir=tmp_path)):
        used = logger.experiment.settings
    off = used.disable_code, used.disable_git, used.x_disable_meta, used.x_disable_stats, used.x_disable_machine_info
    assert all(off)
    assert (used.x_save_requirements, used.console, capsys.readouterr().err) == (False, "off", "")


def test_a_run_fails_and_resumes_with_its_job(regrow):
    regrow.interrupt(line := f"{SYNTHETIC} runs=2 logger=wandb", 3000)
    (job,) = regrow.jobs()
    identifier = of_kind(job, "run")[0].run_id
    assert of_kind(job, "exit")[0].exit_code == 1
    regrow(line)
    assert (of_kind(job, "run")[0].run_id, of_kind(job, "exit")[0].exit_code) == (identifier, 0)
    assert [row["step"] for row in history(job)] == [*range(500, 6001, 500)]


def test_seeds_that_run_in_turn_end_with_their_mean(regrow):
    job = regrow.result(f"{IRIS} runs=2 logger=wandb")
    assert history(job)[-1]["loss"] == job.metrics.groupby("step").loss.mean().iloc[-1]


def test_the_dashboard_plots_logged_metrics_against_the_step():
    panels = [panel for section in workspace("someone").sections for panel in section.panels]
    assert {panel.title for panel in panels} == {metric for own in SECTIONS.values() for metric in own}
    assert {*Synthetic.metrics, *MnistPrune.metrics} <= {panel.title for panel in panels}
    assert all(panel.x == "step" for panel in panels)


def test_the_dashboard_keeps_a_name_that_looks_like_a_number(regrow, monkeypatch):
    monkeypatch.setattr(dashboard, "requesting", nullcontext)
    monkeypatch.setattr(dashboard, "workspace", made := mock.Mock())
    regrow.call(dashboard.main, ["entity=1e3", "project=2024.10"])
    made.assert_called_once_with(entity="1e3", project="2024.10")


def test_each_seed_of_a_users_task_has_a_run_that_holds_no_path(regrow):
    regrow(f"-m {LINE} trainer.max_epochs=1 runs=2 +data.root=/secret/one,secret/two logger=wandb")
    names = set()
    for job in regrow.jobs():
        for seed, loss in job.metrics.groupby("seed").val_loss.last().items():
            names.add(of_kind(job, "run", f"*s{seed}")[0].display_name)
            assert [row["val_loss"] for row in history(job, f"*s{seed}") if "val_loss" in row] == [loss]
            kept = "".join(map(str, records(job, f"*s{seed}")))
            assert ("secret" in kept, regrow.results_dir.parent.name in kept, "noise" in kept) == (False, False, True)
    assert len(names) == 4


def test_what_counts_as_a_path():
    kept = {"score": {"plot": ["val/loss"]}, "stop": {"monitor": "val/loss"}, "act": "relu", "checkpoint_seconds": 3}
    paths = {"root": "mine", "cache_dir": "x", "a": "~", "b": "C:\\me", "c": "s3://bucket", "d": Result("e").folder}
    assert public(kept | paths | {"list": ["a/b", 1]}) == kept | dict.fromkeys(paths, HIDDEN) | {"list": [HIDDEN, 1]}


def test_wandbs_own_settings_come_before_our_defaults_and_after_the_configs(regrow, tmp_path, monkeypatch):
    (tmp_path / "settings").write_text("[default]\nentity = lab\n")
    given = {"PROJECT": "paper", "RUN_GROUP": "pilot", "NAME": "try", "TAGS": "a,b", "CONFIG_DIR": tmp_path}
    for name, value in (given | {"DIR": tmp_path}).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb.teardown()  # It reads them once in a process.
    try:
        regrow(f"-m {SYNTHETIC} runs=1 logger=wandb")
    finally:
        wandb.teardown()
    run = of_kind(Result(tmp_path), "run")[0]
    assert (run.project, run.entity, run.run_group, list(run.tags)) == ("paper", "lab", "pilot", ["a", "b"])
    assert (run.display_name.startswith("try ["), run.host) == (True, "")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert [Wandb(**own)._wandb_init["mode"] for own in ({}, {"online": False})] == ["disabled", "offline"]
    assert Wandb(project="other").name == "other"


@pytest.mark.filterwarnings("ignore:::lightning")
def test_several_loggers_have_each_row_once_after_a_resume(regrow):
    regrow.interrupt(line := f"{LINE} runs=1 logger=[csv,tensorboard,wandb]", 9)
    job = regrow.result(line)
    rows = job.metrics[["step", "val_loss"]].dropna().values
    np.testing.assert_allclose(pd.read_csv(job.folder / "csv/seed_0/metrics.csv")[["step", "val_loss"]].dropna(), rows)
    events = EventAccumulator(str(job.folder / "tensorboard/seed_0")).Reload().Scalars("val_loss")
    np.testing.assert_allclose([(event.step, event.value) for event in events], rows)
    np.testing.assert_allclose([(row["step"], row["val_loss"]) for row in history(job) if "val_loss" in row], rows)


def test_our_tasks_log_their_means_to_any_logger(regrow):
    job = regrow.result(f"{SYNTHETIC} runs=2 logger=csv")
    logged = pd.read_csv(job.folder / "csv" / "metrics.csv").set_index("step")
    pd.testing.assert_series_equal(logged.mse, job.metrics.groupby("step").mse.mean())
