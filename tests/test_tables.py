"""Ranking, pairing and the three forms of a table. Seeds with m - 1, m and m + 1 have the interval m ± 2.484."""

import numpy as np
import pytest
from made_up import Job, compared

from regrow.results import Comparison, Sweep
from regrow.results.arm import Arm
from regrow.results.tables import runs_of

INF, NAN = np.inf, np.nan


@pytest.fixture
def comparison():
    return compared(
        Job("pruner=none", mse=[11, 12, 13], acc=[1, 2, 3]),
        Job("pruner=none steps=200", mse=[5], acc=[5]),
        Job("pruner=a", mse=[4, 6, 8], acc=[7, 7, 7]),
        Job("pruner=b", mse=[1, INF, NAN], acc=[NAN] * 3),
        Job("pruner=a steps=300", mse=[2.5e-7], acc=[1]),
        metric="mse", baseline="pruner=none", also=["acc"],
    )  # fmt: skip


def test_the_text(comparison):
    assert comparison.text().splitlines() == [
        "toy: mse at the end, lower is better",
        "method                 mean      95% interval  seeds  difference  95% interval  acc",
        "pruner=none steps=100  12.0      9.5 to 14.5   3      -           -             2.0 ± 2.5  baseline",
        "pruner=a steps=100     6.0       1.0 to 11.0   3      -6.0        -8.5 to -3.5  7          best",
        "pruner=b steps=100     diverged  -             2      diverged    -             -          "
        "diverged: seeds 1; missing: seeds 2",
        "",
        "pruner=none steps=200  5         -             1      -           -             5          baseline",
        "",
        "pruner=a steps=300     2.5e-07   -             1      -           -             1          no baseline",
        "Rows that differ in steps are not ranked against each other.",
    ]


def test_the_csv(comparison):
    assert comparison.csv().split("\n") == [
        "method,mean,low,high,seeds,diverged,missing,best,difference,difference_low,difference_high,pairs,"
        "metric,group,pruner,steps,acc,acc_low,acc_high",
        "pruner=none steps=100,12.0,9.5,14.5,3,,,False,,,,0,mse,0,none,100,2.0,-0.5,4.5",
        "pruner=none steps=200,5,,,1,,,False,,,,0,mse,1,none,200,5,,",
        "pruner=a steps=100,6.0,1.0,11.0,3,,,True,-6.0,-8.5,-3.5,3,mse,0,a,100,7,7,7",
        "pruner=b steps=100,diverged,,,2,1,2,False,diverged,,,2,mse,0,b,100,,,",
        "pruner=a steps=300,2.5e-07,,,1,,,False,,,,0,mse,2,a,300,1,,",
        "",
    ]


def test_the_latex(comparison):
    assert comparison.latex().split("\n") == [
        "% toy: mse at the end, lower is better",
        "% Means with 95% intervals.",
        r"\begin{tabular}{llrrrl}",
        r"\toprule",
        r"pruner & steps & mse & difference & acc & seeds \\",
        r"\midrule",
        r"none & 100 & $12.0 \pm 2.5$ & -- & $2.0 \pm 2.5$ & 3; baseline \\",
        r"a & 100 & $\mathbf{6.0} \pm 5.0$ & $-6.0 \pm 2.5$ & $7$ & 3 \\",
        r"b & 100 & diverged & diverged & -- & 2; diverged: seeds 1; missing: seeds 2 \\",
        r"\midrule",
        r"none & 200 & $5$ & -- & $5$ & 1; baseline \\",
        r"\midrule",
        r"a & 300 & $2.5 \cdot 10^{-7}$ & -- & $1$ & 1; no baseline \\",
        r"\bottomrule",
        r"\end{tabular}",
        "",
    ]


def test_a_lone_named_method_is_the_best_but_is_not_marked():
    comparison = Comparison({"a|<b>\n[*]": Arm([Job(acc=[1234.5678])])})
    assert comparison.table()[["method", "mean", "seeds", "best"]].values.tolist() == [
        ["a|<b>\n[*]", 1234.5678, 1, True]
    ]
    assert comparison.csv().startswith("method,mean,")
    assert comparison.text().splitlines() == [
        "toy: acc at the end, higher is better",
        "method     mean  95% interval  seeds",
        "a|<b> [*]  1235  -             1",
    ]
    assert comparison.latex().splitlines()[2:7:2] == [
        r"\begin{tabular}{lrl}",
        r"method & acc & seeds \\",
        r"a\textbar{}\textless{}b\textgreater{} {[}{*}{]} & $1235$ & 1 \\",
    ]


def test_named_methods_keep_their_names_and_the_higher_of_two_is_marked():
    comparison = Comparison(
        {"task.lr=0.5": Arm([Job("task.lr=0.5", acc=[1])]), "ours": Arm([Job("task.lr=2", acc=[2])])}
    )
    assert comparison.latex().splitlines()[6:8] == [r"task.lr=0.5 & $1$ & 1 \\", r"ours & $\mathbf{2}$ & 1 \\"]
    assert [line.endswith("best") for line in comparison.text().splitlines()[2:]] == [False, True]
    assert [line.split(",")[-1] for line in comparison.csv().splitlines()] == ["task.lr", "0.5", "2.0"]


def test_a_blank_line_parts_blocks_and_a_single_pair_needs_no_note():
    jobs = [Job(f"steps={steps} pruner={pruner}", gain=[1]) for steps in (1, 2) for pruner in ("none", "a")]
    lines = compared(*jobs, baseline="pruner=none").text().splitlines()[2:-1]
    assert [line.split("  ")[-1].strip() for line in lines] == ["baseline", "-", "", "baseline", "-"]


def test_a_metric_with_no_direction_has_a_caveat_only_among_rivals():
    first, second = Job("steps=1", gain=[1]), Job("steps=2", gain=[2])
    title, _, _ = compared(first).text().splitlines()
    assert title == "toy: gain at the end"
    *rows, caveat = compared(first, second).text().splitlines()[2:]
    assert (len(rows), caveat.startswith("Not ranked, since gain")) == (2, True)


def test_a_setting_that_a_row_lacks_is_blank_and_no_text_is_a_formula():
    jobs = [Job(f"task.note='{text}'", mse=[1]) for text in ("+a", "-a", "@a", "a=")]
    comparison = compared(*jobs, Job(mse=[1]))
    assert [line.split(",")[-1] for line in comparison.csv().splitlines()[1:]] == ["'+a", "'-a", "'@a", "a=", ""]
    assert Comparison({" =1": Arm([Job()])}).csv().splitlines()[1].startswith("' =1,")
    comparison = compared(Job("pruner=a pruner.p=1"), Job("pruner=a pruner.p=2"), Job("pruner=b"))
    assert comparison.latex().splitlines()[8] == r"b & -- & $1$ & 1 \\"


@pytest.mark.parametrize("flawed", [{"mse": [0, NAN]}, {"mse": [0, 0], "diverged": [1]}, {"mse": [0, -INF]}])
def test_a_method_with_a_missing_or_diverged_seed_is_never_the_best(flawed):
    comparison = compared(Job("pruner=a", **flawed), Job("pruner=b", mse=[3, 4]), Job("pruner=c", mse=[2, 3]))
    assert [row.best for row in comparison.rows] == [False, False, True]


def test_a_search_ranks_each_arms_settings_together_whatever_they_are():
    contests = {"1": "a", "2": "a", "3": "b"}
    comparison = Comparison({n: Arm([Job(f"steps={n}", mse=[-int(n)])], arm) for n, arm in contests.items()})
    assert [(row.group, row.best) for row in comparison.rows] == [(0, False), (0, True), (1, True)]
    assert "not ranked" not in comparison.text()


@pytest.mark.parametrize(("values", "order"), [([10, 9.5, 100], [9.5, 10, 100]), (["b", 9, "a"], [9, "a", "b"])])
def test_x_orders_the_rows_after_those_that_lack_it(values, order):
    comparison = compared(*(Job(f"task.size={value}") for value in values), Job(), x="task.size")
    assert [row.arm.settings.get("task.size") for row in comparison.rows] == [None, *order]


def test_a_difference_is_over_the_seeds_that_both_have():
    jobs = Job(mse=[100, 1, 2]), Job("pruner=a seed=1", mse=[4, 7, 100]), Job("pruner=b seed=5", mse=[NAN])
    comparison = compared(*jobs, baseline="pruner=none")
    assert comparison.table()[["difference", "pairs"]].values[1].tolist() == [4, 2]
    assert [line.split("  ")[-1].strip() for line in comparison.text().splitlines()[3:]] == [
        "2 paired",
        "missing: seeds 5; 0 paired",
    ]


def test_a_diverged_baseline_is_no_gain():
    table = Sweep.of([Job(mse=[1, INF]), Job("pruner=a", mse=[1, 2])]).table(baseline="pruner=none")
    assert table.difference[1] == INF


def test_seeds_are_listed_in_runs():
    assert runs_of([0, 1, 2, 3, 5, 7, 8]) == "0-3, 5, 7-8"
