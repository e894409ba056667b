"""Reads offline runs back."""

import getpass
import json
import socket
import struct

import numpy as np
import scipy.stats
from commands import IRIS, SYNTHETIC
from wandb.proto.wandb_internal_pb2 import Record

from regrow.cli.dashboard import SECTIONS, workspace
from regrow.tasks import MnistPrune, Synthetic


def records(job):
    """A run's file is a LevelDB log: blocks of 32 KiB, which hold pieces of records."""
    (path,) = job.folder.glob("wandb/offline-run-*/*.wandb")
    raw, at, pieces, found = path.read_bytes(), 7, b"", []
    while at + 7 <= len(raw):
        _, length, kind = struct.unpack_from("<IHB", raw, at)
        pieces, at = pieces + raw[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            found.append(Record.FromString(pieces))
            pieces = b""
        at += (left := -at % 32768) * (left < 7)
    return found


def of_kind(job, kind):
    return [getattr(record, kind) for record in records(job) if record.HasField(kind)]


def history(job):
    return [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item}
        for row in of_kind(job, "history")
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
        for private in socket.gethostname(), f'"{getpass.getuser()}"', regrow.results_dir.parent.name, "made up data":
            assert private not in kept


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
