import os
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from commands import PRUNE
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from regrow.cli import run, summary
from regrow.errors import SettingWarning
from regrow.jobs.experiments import expand, on_edges
from regrow.jobs.launching import _Reporting
from regrow.results import Sweep

SMALL = "steps=4e4 runs=3"


@pytest.mark.plots
def test_the_table_has_students_intervals_and_never_drops_a_diverged_seed(regrow):
    shown = regrow(f"-m {SMALL} task.lr=0.003,0.01,5")
    assert "diverged: seeds 0-2" in shown
    sweep = Sweep.load(regrow.results_dir)
    table, frame = sweep.table().set_index("task.lr"), sweep.frame()
    for lr in 0.003, 0.01:
        scores = frame[(frame["task.lr"] == lr) & (frame.step == 40_000)].mse
        expected = scipy.stats.ttest_1samp(scores, 0).confidence_interval()
        np.testing.assert_allclose(table.loc[lr, ["low", "high"]].astype(float), expected)
    assert table.best.idxmax() == table["mean"].idxmin()
    assert (table.loc[5, "mean"], table.loc[5, "diverged"]) == (np.inf, [0, 1, 2])


@pytest.mark.plots
def test_a_summary_pools_seeds_selects_jobs_and_names_what_is_missing(regrow):
    regrow(f"-m {SMALL} seed=0,3 estimator=none,ideal")
    regrow.interrupt(f"{SMALL} seed=6 estimator=ideal", 10_000)
    shown = regrow.call(summary.main, [f"results_dir={regrow.results_dir}"])
    rows = {line.split()[0]: line for line in shown.splitlines() if line.startswith("estimator=")}
    assert rows["estimator=none"].split()[5:] == ["6", "best"]
    assert rows["estimator=ideal"].split()[5:] == ["6", "missing:", "seeds", "6-8"]
    assert (regrow.results_dir / "summary" / "synthetic.pdf").read_bytes().startswith(b"%PDF")
    assert "ideal" not in regrow.call(summary.main, [f"results_dir={regrow.results_dir}", "estimator=none"])
    with pytest.raises(SystemExit, match="Found: ideal, none"):
        regrow.call(summary.main, [f"results_dir={regrow.results_dir}", "estimator=random"])


def test_failures_are_listed_the_others_go_on_and_only_the_rest_runs_again(regrow):
    line = f"-m {SMALL} estimator=random estimator.pairs=400,3,500"
    message = regrow.refusal(line)
    assert all(part in message for part in ("2 of 3 jobs failed", "pairs=400 is more", "pairs=500 is more"))
    assert [job.finished for job in regrow.jobs()] == [True]
    assert regrow.refusal(line).count("already finished") == 1


def test_a_search_selects_the_lowest_score_for_its_figure(regrow):
    regrow("-m experiment=search_signed_fast steps=500 runs=1 pruner.decay=0.99 callbacks.pruner.amount=1000")
    selected = OmegaConf.load(regrow.results_dir / "selected" / "search_signed_fast.yaml")
    for arm, labels in ("signed", True), ("unlabelled", False):
        jobs = [job for job in regrow.jobs() if job.config["pruner"]["labels"] is labels]
        scores = {f"pruner.curvature={job.config['pruner']['curvature']}": job.metrics.rmse.mean() for job in jobs}
        assert len(set(scores.values())) > 1
        assert scores[selected[arm]] == min(scores.values())


def test_a_search_names_the_choices_on_the_edge_of_their_grids():
    arms = {"a": "lr=1,2,4 l2=0,1 kind=x,y", "b": "lr=8,2,1e-1"}
    jobs = expand(arms, [], None, OverridesParser.create())
    assert on_edges(jobs, {"a": "lr=2 l2=0 kind=y", "b": "lr=2"}) == []
    assert on_edges(jobs, {"a": "lr=4 l2=1 kind=x", "b": "lr=0.1"}) == ["lr=4 for a", "l2=1 for a", "lr=0.1 for b"]


@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_launchers_give_the_serial_bits_and_share_the_cores(regrow, launcher):
    line = f"-m {PRUNE} runs=2 pruner=gradient,dropout"
    regrow(line)
    parallel = regrow.elsewhere("parallel")
    arguments = [word for word in parallel.arguments(f"{line} hydra/launcher={launcher}") if word != "threads=1"]
    parallel.call(run.main, arguments)
    for ours, theirs in zip(regrow.jobs(), parallel.jobs(), strict=True):
        pd.testing.assert_frame_equal(ours.metrics, theirs.metrics, check_exact=True)
        assert theirs.provenance["hardware"]["threads"] <= max(1, os.cpu_count() // 2)


def test_a_launchers_worker_shows_a_warning_as_one_line(tmp_path):
    def job(config, invocation):
        return warnings.formatwarning("Too short.", SettingWarning, "engine.py", 1)

    assert _Reporting(job, None, tmp_path, "RayLauncher", None)(None) == "Warning: Too short.\n"
