"""Tables of stored rows. The jobs are written by hand, so that each answer is known."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from commands import PERMUTED
from hydra import compose, initialize_config_module

from regrow.cli import figures, summary
from regrow.errors import InputError, SettingWarning
from regrow.figures.sensitivity import sensitivity
from regrow.jobs.config import resolve
from regrow.results import Result, Sweep
from regrow.results.score import usual_direction
from regrow.results.statistics import Estimate

CUSTOM = "task=custom task.module._target_=mine.Net trainer.max_epochs=3"


@pytest.fixture
def store(tmp_path):
    """`store(line, mse=[...])` stores a job whose seeds end with those values, having had twice as much halfway."""

    def write(line, methods=(), **finals):
        seeds = len(next(iter(finals.values())))
        with initialize_config_module("regrow.conf", version_base="1.3"):
            composed = compose("config", [*line.split(), f"runs={seeds}"], return_hydra_config=True)
        config = resolve(composed, composed.hydra.runtime.choices)
        (folder := tmp_path / f"job-{len(list(tmp_path.glob('job-*')))}").mkdir()
        index = {"seed": np.repeat(range(config["seed"], config["seed"] + seeds), 2), "step": [50, 100] * seeds}
        columns = {name: np.outer(values, [2, 1]).ravel() for name, values in finals.items()}
        Result(folder).describe(config, provenance := {"methods": dict(methods), "data": ""})
        Result(folder).finish(pd.DataFrame(index | columns | {"diverged": False}), {}, provenance)
        return Sweep.load(tmp_path)

    return write


def test_the_score_is_asked_of_the_rows_and_one_column_has_one_metric(store):
    store("task.lr=0.1 score.metric=correlated_pct score.last=1", mse=[1, 3], correlated_pct=[10, 30])
    store("task.lr=0.2", mse=[2, 4], correlated_pct=[5, 7])
    sweep = store("task.lr=0.3", mse=[3, 5], correlated_pct=[20, 40])
    assert sweep.table()[["metric", "mean"]].values.tolist() == [["mse", 2], ["mse", 3], ["mse", 4]]
    table = sweep.table(metric="correlated_pct", last=1)
    assert (table["mean"].tolist(), table.best.tolist()) == ([30, 9, 45], [False, True, False])
    with pytest.raises(InputError, match="must be one of mse, correlated_pct, not 'mes'"):
        sweep.table(metric="mes")


def test_a_rerun_prints_the_score_that_it_asks_for(regrow):
    regrow(line := f"-m {PERMUTED} runs=1 task.lr=0.0001,0.01")
    shown = regrow(f"{line} score.metric=accuracy_pct score.last=0.5")
    assert "accuracy_pct over the last 50% of the run, higher is better" in shown
    means = {job.config["task"]["lr"]: job.metrics.query("step > 600").accuracy_pct.mean() for job in regrow.jobs()}
    (best,) = [row.split() for row in shown.splitlines() if row.endswith("best")]
    assert best[:2] == [f"task.lr={max(means, key=means.get)}", f"{max(means.values()):.4g}"]


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        ("min", "val_loss val/rmse test_error_pct dead_pct regrow/parameters ValLoss"),
        ("max", "accuracy_pct val/acc_top5 acc1 MulticlassF1Score effective_rank r2"),
        (None, "sparsity weight_size accumulated dice_loss neg_mse epoch"),
    ],
)
def test_a_metrics_name_gives_its_direction_or_none(direction, names):
    assert {usual_direction(name) for name in names.split()} == {direction}


def test_a_metric_with_no_known_direction_is_not_ranked_until_it_is_given_one(store):
    store(f"{CUSTOM} pruner=magnitude", gain=[1, 2])
    sweep = store(f"{CUSTOM} pruner=gradient", gain=[3, 4])
    assert "no known direction" in sweep.compare()["custom"].text()
    assert [sweep.table(direction=way).best.tolist() for way in (None, "max")] == [[False, False], [True, False]]


def test_labels_have_all_that_differs_and_only_like_is_ranked_with_like(store):
    store("pruner=magnitude steps=100 task.teacher_features=50", mse=[1, 2])
    sweep = store("pruner=gradient steps=200", mse=[3, 4])
    assert list(sweep.arms) == [
        "pruner=gradient steps=200 task.teacher_features=100",
        "pruner=magnitude steps=100 task.teacher_features=50",
    ]
    assert not sweep.table().best.any()
    sweep = store("pruner=gradient steps=200 task.lr=0.1 pruner.decay=0.5", mse=[2, 3])
    assert sweep.varying == ["pruner", "pruner.decay", "steps", "task.teacher_features", "task.lr"]
    assert sweep.table().best.tolist() == [True, False, False]
    assert "differ in steps, task.teacher_features are not ranked" in sweep.compare()["synthetic"].text()


@pytest.mark.parametrize(
    ("change", "varying", "ranked"),
    [
        ("+task.module.width=3", ["task.module.width"], True),
        ("+trainer.gradient_clip_val=1", ["trainer.gradient_clip_val"], True),
        ("pruner=none schedule.sparsity=0.9", ["pruner"], True),
        ("method=replace", ["method"], True),
        ("schedule.sparsity=0.9", ["schedule.sparsity"], False),
        ("trainer.max_epochs=4", ["trainer.max_epochs"], False),
        ("task.module._target_=mine.Other", ["task.module"], False),
        ("+data.data_dir=a", ["data.data_dir"], False),
    ],
)
def test_what_differs_on_a_users_task(store, change, varying, ranked):
    store(line := f"{CUSTOM} data=custom data._target_=mine.Data pruner=magnitude", val_loss=[1, 2])
    sweep = store(f"{line} {change}", val_loss=[3, 4])
    assert (sweep.varying, sweep.table().best.any()) == (varying, ranked)


def test_differences_are_paired_with_the_baseline_that_is_otherwise_the_same(store, tmp_path):
    values = np.random.default_rng(0).random((4, 5))
    for place, (pruner, lr) in enumerate([("none", 0.1), ("none", 0.2), ("dropout", 0.1)]):
        store(f"pruner={pruner} task.lr={lr}", mse=values[place])
    store("pruner=dropout task.lr=0.2 seed=1", mse=values[3])
    table = store("pruner=dropout task.lr=0.3", mse=values[3]).table(baseline="pruner=none")
    for row, pair in (2, (values[2], values[0])), (3, (values[3, :4], values[1, 1:])):
        expected = scipy.stats.ttest_rel(*pair).confidence_interval()
        np.testing.assert_allclose(table.loc[row, ["difference_low", "difference_high"]].astype(float), expected)
    assert table.pairs.tolist() == [0, 0, 5, 4, 0]
    chosen = Sweep.load(tmp_path, {"pruner.p": 0.01, "task.lr": [0.2, 0.3]}, baseline="pruner=none")
    notes = [
        line.split("  ")[-1].strip() for line in chosen.compare(baseline="pruner=none")["synthetic"].text().split("\n")
    ]
    assert [note.removeprefix("best; ") for note in notes[2:]] == ["baseline", "4 paired", "no baseline"]
    with pytest.raises(InputError, match="No job has the baseline's settings"):
        chosen.table(baseline="pruner=ideal")


def test_an_ambiguous_baseline_is_refused(store):
    for line in "pruner=gradient pruner.decay=0.5", "pruner=gradient pruner.decay=0.9", "pruner=magnitude":
        sweep = store(line, mse=[1, 2])
    with pytest.raises(InputError, match=r"2 baselines, which differ in pruner\.decay"):
        sweep.table(baseline="pruner=gradient")
    assert sweep.table(baseline={"pruner": "gradient", "pruner.decay": 0.9}).pairs.tolist() == [2, 0, 2]


def test_a_sensitivity_curve_has_a_line_for_each_method(store):
    store(f"{CUSTOM} pruner=none", val_loss=[1, 3])
    for pruner, scale in ("magnitude", 10), ("gradient", 20):
        for sparsity in 0.9, 0.5:
            sweep = store(f"{CUSTOM} pruner={pruner} schedule.sparsity={sparsity}", val_loss=[scale * sparsity] * 2)
    comparison = sweep.compare(x="schedule.sparsity", baseline="pruner=none")["custom"]
    scores, gaps = sensitivity(comparison).axes
    curves = {bars.get_label(): bars.lines[0].get_xydata().tolist() for bars in scores.containers}
    assert curves == {"pruner=magnitude": [[0.5, 5], [0.9, 9]], "pruner=gradient": [[0.5, 10], [0.9, 18]]}
    assert (scores.lines[0].get_label(), scores.lines[0].get_ydata()[0]) == ("pruner=none", 2)
    assert gaps.containers[0].lines[0].get_ydata().tolist() == [8, 16]
    with pytest.raises(InputError, match=r"These vary: pruner, schedule\.sparsity"):
        sweep.table(x="task.lr")


def test_the_command_asks_the_same_and_names_a_task_that_has_no_answer(store, regrow, tmp_path):
    store("task=slow_regression", mse=[1, 2])
    for line in "pruner=none task.lr=0.1", "pruner=none task.lr=0.2", "task.lr=0.1", "task.lr=0.2":
        sweep = store(line, mse=[1, 2], correlated_pct=[len(line), 2 * len(line)])
    with pytest.warns(SettingWarning, match="task=slow_regression is left out"):
        words = ["metric=correlated_pct", "last=0.5", "x=task.lr", "baseline=pruner=none"]
        regrow.call(summary.main, [f"results_dir={tmp_path}", *words])
    expected = sweep.compare(metric="correlated_pct", last=0.5, x="task.lr", baseline="pruner=none")["synthetic"]
    assert (tmp_path / "summary" / "synthetic.csv").read_text() == expected.csv()
    assert pd.read_csv(tmp_path / "summary" / "synthetic.csv").difference.dropna().tolist() == [-18, -18]
    assert (tmp_path / "summary" / "synthetic-task.lr.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("main", [summary.main, figures.main], ids=["summary", "figures"])
def test_an_output_dir_that_cannot_be_written_is_named(store, regrow, tmp_path, main):
    store("task=synthetic", mse=[1, 2])
    with pytest.raises(SystemExit, match="Set output_dir to a writable folder"):
        regrow.call(main, [f"results_dir={tmp_path}", f"output_dir={__file__}/below"])


@pytest.mark.parametrize(
    ("mean", "margin", "text"),
    [
        (0.123456, 0.0234, "0.123 ± 0.023"),
        (97.61234, 0.0996, "97.61 ± 0.10"),
        (123456.7, 2345.6, "123,500 ± 2,300"),
        (-0.0004, 0.5, "0.00 ± 0.50"),
        (0.1 + 0.2, 1e-17, "0.3"),
        (1.23456, np.nan, "1.235"),
        (np.inf, np.nan, "diverged"),
    ],
)
def test_a_mean_has_the_digits_that_its_interval_allows(mean, margin, text):
    assert str(Estimate(mean, margin)) == text


def test_users_text_stays_text_in_csv_and_latex(store):
    hostile = r"=1+1,\input{x}&50%_#$~^"
    store("pruner=none", **{"mse": [1.23456, 1.3], "a_b%": [1, 1]})
    comparison = store(f"pruner=magnitude +pruner._name_='{hostile}'", mse=[2, 3]).compare(also=["a_b%"])["synthetic"]
    first, second = csv.DictReader(io.StringIO(comparison.csv()))
    assert (second["pruner"], second["method"]) == (f"'{hostile}", f"pruner={hostile}")
    assert [first[key] for key in ("mean", "low", "high", "a_b%")] == ["1.27", "0.85", "1.68", "1"]
    assert comparison.latex().splitlines()[4:8] == [
        r"pruner & mse & a\_b\% & seeds \\",
        r"\midrule",
        r"none & $\mathbf{1.27} \pm 0.42$ & $1$ & 2 \\",
        r"=1+1,\textbackslash{}input\{x\}\&50\%\_\#\$\textasciitilde{}\textasciicircum{} & $2.5 \pm 6.4$ & -- & 2 \\",
    ]


def test_a_mistyped_choice_among_several_is_refused(store, tmp_path):
    store("pruner=gradient", mse=[1])
    with pytest.raises(InputError, match=r"has pruner=magnitud\. Found: gradient"):
        Sweep.load(tmp_path, {"pruner": ["gradient", "magnitud"]})


def test_a_row_that_falls_short_of_its_sparsity_says_so_and_is_not_the_best(store):
    store(f"{CUSTOM} pruner=magnitude schedule.sparsity=0.9", loss=[1, 1], **{"regrow/sparsity": [0.9, 0.5]})
    sweep = store(f"{CUSTOM} pruner=gradient schedule.sparsity=0.9", loss=[2, 2], **{"regrow/sparsity": [0.9, 0.9]})
    assert sweep.table().set_index("pruner").best.to_dict() == {"gradient": True, "magnitude": False}
    assert sweep.compare()["custom"].text().count("reaches only 50.0% sparsity") == 1


def test_the_default_score_is_of_the_first_validation_loader(store):
    sweep = store(CUSTOM, **{f"val_loss/dataloader_idx_{number}": [1] for number in (1, 0)})
    assert sweep.table().metric[0] == "val_loss/dataloader_idx_0"


@pytest.mark.parametrize(
    ("pruner", "version", "shown"), [("gradient", "1+fix", False), ("magnitude", "1+fix", True), ("gradient", 2, True)]
)
def test_a_callbacks_version_is_shown_unless_it_only_follows_the_pruner(store, pruner, version, shown):
    store("pruner=magnitude", methods={"callbacks.pruner": 1}, mse=[1])
    sweep = store(f"pruner={pruner}", methods={"callbacks.pruner": version}, mse=[1])
    assert ("callbacks.pruner.version" in sweep.varying) == shown
