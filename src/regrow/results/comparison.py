"""One question, asked of one task's stored rows."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from regrow.errors import InputError
from regrow.results import tables
from regrow.results.arm import INDEX, Arm
from regrow.results.differences import differing, unlike
from regrow.results.score import Score
from regrow.results.selection import Wanted, baselines_of
from regrow.results.statistics import Estimate, estimate


@dataclass
class Row:
    """One method's answer. `difference` is its score less its baseline's, over the `pairs` of seeds that both have."""

    label: str
    arm: Arm
    metric: str
    scores: pd.Series
    estimate: Estimate
    diverged: list[int]
    missing: list[int]
    group: int = 0
    best: bool = False
    baseline: "Row | None" = None
    difference: Estimate | None = None
    pairs: int = 0
    reached: float | None = None
    """Its seeds' lowest final sparsity, if that falls short of the one in its settings."""

    def record(self) -> dict[str, Any]:
        score, seeds = self.estimate, len(self.scores)
        record = {"method": self.label, "mean": float(score.mean), "low": float(score.low), "high": float(score.high)}
        record |= {"seeds": seeds, "diverged": self.diverged, "missing": self.missing, "best": self.best}
        if (gap := self.difference) is not None:
            bounds = {"difference": gap.mean, "difference_low": gap.low, "difference_high": gap.high}
            record |= {name: float(value) for name, value in bounds.items()} | {"pairs": self.pairs}
        record |= {} if self.reached is None else {"sparsity_reached": self.reached}
        return record | {"metric": self.metric, "group": self.group}


class Comparison:
    """Scores one task's methods. Only those that share a problem, a budget and a sparsity are ranked together.

    What is not given is taken from the `score` that most of the jobs were run with.

    Args:
        arms: The methods, by their labels.
        metric: A column of the stored rows. "" asks for the validation loss, or what comes nearest.
        last: The share of each seed's run that is averaged. 0 takes its last value.
        direction: "min" or "max". By default the metric's name tells, as "val_loss" and "accuracy_pct" do.
        x: A setting, such as "task.lr", by which the rows are ordered and against which the score is plotted.
            Or a metric, such as "parameters", at its last value.
        baseline: Settings, such as "pruner=none". Each method is paired, seed by seed, with the one that has these
            and is otherwise the same.
        also: Further metrics to show in the tables.
        plot: The metrics to plot against the step, beside `metric`.

    Example:
        >>> comparison = Sweep.load(results_dir).compare(metric="mse", last=0)["synthetic"]
        >>> comparison.text().splitlines()[0]
        'synthetic: mse at the end, lower is better'
        >>> comparison.csv().splitlines()[0]
        'method,mean,low,high,seeds,diverged,missing,best,metric,group,estimator'
    """

    def __init__(
        self,
        arms: Mapping[str, Arm],
        metric: str | None = None,
        last: float | None = None,
        direction: str | None = None,
        x: str | None = None,
        baseline: Wanted = None,
        also: Sequence[str] | None = None,
        plot: Sequence[str] | None = None,
    ) -> None:
        results = [arm.results[0] for arm in arms.values()]
        self.task, self.x, self.baseline = str(results[0].settings["task"]), x, baseline
        self.x_is_metric = False
        self.varying, self.unlike = differing(results), unlike(results)
        given = {"metric": metric, "last": last, "direction": direction, "also": also, "plot": plot}
        self.score = _score(arms, {key: value for key, value in given.items() if value is not None})
        self.rows = [self._row(label, arm) for label, arm in arms.items()]
        self._rank()
        if x is not None:
            self._order_by(x)
        if baseline is not None:
            self._pair(baselines_of(arms, baseline))

    def table(self) -> pd.DataFrame:
        """A row for each method, in full precision: its score's mean and 95% interval, and the settings that vary."""
        return pd.DataFrame([row.record() | columns_of(row.arm, self.varying) for row in self.rows])

    def text(self) -> str:
        return tables.as_text(self)

    def csv(self) -> str:
        return tables.as_csv(self)

    def latex(self) -> str:
        """A `tabular`, for the package booktabs."""
        return tables.as_latex(self)

    def _row(self, label: str, arm: Arm) -> Row:
        scores = arm.between(self.score.metric, 1 - self.score.last)
        seeds, values = scores.index.to_numpy(), scores.to_numpy()
        diverged = sorted({*arm.diverged, *seeds[np.isinf(values)].tolist()})
        unmeasured = seeds[np.isnan(values)].tolist()
        scores = scores.dropna() if unmeasured else scores
        missing, reached = sorted(arm.missing + unmeasured), _short_sparsity(arm)
        return Row(label, arm, self.score.metric, scores, estimate(values), diverged, missing, reached=reached)

    def _rank(self) -> None:
        """The best has a rival, and no seed that has diverged, is missing or falls short of its sparsity."""
        contests = defaultdict(list)
        for row in self.rows:
            contests[row.arm.contest or tuple(map(row.arm.settings.get, self.unlike))].append(row)
        for group, (contest, rows) in enumerate(contests.items()):
            complete = [row for row in rows if not (row.diverged or row.missing) and row.reached is None]
            contested = len(rows) > 1 or len(self.rows) == 1 or isinstance(contest, str)
            if complete and contested and self.score.direction:
                (min if self.score.direction == "min" else max)(complete, key=lambda r: r.estimate.mean).best = True
            for row in rows:
                row.group = group

    def _order_by(self, x: str) -> None:
        if any(x in row.arm.metrics for row in self.rows) and not any(x in row.arm.settings for row in self.rows):
            self.x_is_metric = True
            self.rows.sort(key=lambda row: row.arm.between(x, 1).mean())
            return
        values = {row.arm.settings[x] for row in self.rows if x in row.arm.settings}
        if not values:
            raise InputError(f"No job has the setting x={x}. These vary: {', '.join(self.varying) or 'none'}.")
        numeric = all(isinstance(value, int | float) for value in values)
        places = {value: place for place, value in enumerate(sorted(values, key=float if numeric else str))}
        self.rows.sort(key=lambda row: places.get(row.arm.settings.get(x), -1))

    def _pair(self, baselines: Mapping[Arm, Arm]) -> None:
        rows = {row.arm: row for row in self.rows}
        for row in self.rows:
            row.baseline = rows[baselines[row.arm]] if row.arm in baselines else None
            gaps = np.empty(0)
            if row.baseline and row.baseline is not row:
                own, other = (scores.to_numpy() for scores in row.scores.align(row.baseline.scores, join="inner"))
                gaps = np.subtract(own, other, out=np.full(len(own), np.inf), where=np.isfinite(own + other))
            row.difference, row.pairs = estimate(gaps), len(gaps)


def columns_of(arm: Arm, keys: Sequence[str]) -> dict[str, Any]:
    """The column `method` holds a row's label, so the config group of that name needs another."""
    return {"method_option" if key == "method" else key: arm.settings.get(key) for key in keys}


def _short_sparsity(arm: Arm) -> float | None:
    """As after early stopping."""
    if not (asked := arm.settings.get("schedule.sparsity")) or "regrow/sparsity" not in arm.metrics:
        return None
    reached = float(arm.between("regrow/sparsity", 1).min())
    return reached if reached < asked - 0.002 else None


def _score(arms: Mapping[str, Arm], given: Mapping[str, Any]) -> Score:
    logged = list(dict.fromkeys(name for arm in arms.values() for name in arm.metrics.columns if name not in INDEX))
    stored = [result.config["score"] for arm in arms.values() for result in arm.results]
    stored = [score if score["metric"] in logged or not logged else score | {"metric": None} for score in stored]
    votes = Counter((score["metric"], score["last"]) for score in stored)
    usual = max(stored, key=lambda score: votes[score["metric"], score["last"]])
    metric = given.get("metric", usual["metric"])
    directions = [score["direction"] for score in stored if score["metric"] == metric and score.get("direction")]
    extras = {key: [name for name in usual.get(key) or () if name in logged] for key in ("also", "plot")}
    return Score.of(usual | extras | {"direction": next(iter(directions), None)} | given, logged)
