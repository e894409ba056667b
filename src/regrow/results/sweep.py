"""Several jobs, grouped by the settings in which they differ."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from regrow.errors import InputError
from regrow.results.statistics import estimate
from regrow.results.store import Result

_GROUPS = ("task", "pruner", "estimator", "generator")


@dataclass
class Arm:
    """Jobs with the same settings, whose seeds are pooled."""

    results: list[Result]
    contest: str = ""
    """Only arms of one task and contest compete to be the best."""

    @property
    def config(self) -> dict[str, Any]:
        return self.results[0].config

    @property
    def settings(self) -> dict[str, Any]:
        return self.results[0].settings

    @cached_property
    def metrics(self) -> pd.DataFrame:
        frames = [result.metrics for result in self.results if result.finished]
        empty = pd.DataFrame(columns=["seed", "step", self.config["score"]["metric"], "diverged"])
        return pd.concat(frames).drop_duplicates(["seed", "step"]) if frames else empty

    @property
    def diverged(self) -> list[int]:
        return sorted(self.metrics.seed[self.metrics.diverged.astype(bool)].unique().tolist())

    @property
    def missing(self) -> list[int]:
        return sorted({seed for result in self.results for seed in result.seeds} - set(self.metrics.seed.unique()))

    def curves(self, metric: str) -> pd.DataFrame:
        """A row for each step at which `metric` was measured, and a column for each seed."""
        return self.metrics.pivot(index="step", columns="seed", values=metric).dropna(how="all")

    def between(self, metric: str, start: float, stop: float = 1.0) -> pd.Series:
        """Each seed's mean over a part of the run, given as shares of it. `start=1` gives the last row."""
        curves, end = self.curves(metric), self.metrics.step.max()
        inside = (curves.index > round(start * end, 6)) & (curves.index <= round(stop * end, 6)) if len(curves) else []
        return (curves.tail(1) if start == 1 else curves[inside] if len(curves) else curves).mean()

    def scores(self) -> pd.Series:
        """Each seed's score by the task's rule. Lower is better."""
        return self.between(self.config["score"]["metric"], 1 - self.config["score"]["last"])


class Sweep:
    """`Sweep.load("results").table()` compares the jobs in a folder; `.frame()` holds all their rows."""

    def __init__(self, arms: Mapping[str, Arm]) -> None:
        self.arms = dict(arms)

    @classmethod
    def of(cls, results: Iterable[Result]) -> "Sweep":
        pooled: dict[frozenset[tuple[str, Any]], Arm] = {}
        for result in results:
            pooled.setdefault(frozenset(result.settings.items()), Arm([])).results.append(result)
        arms = list(pooled.values())
        labels = {id(arm): label for label, arm in _labelled(arms, _keys(arms))}
        return cls({labels[id(arm)] or _method(arm): arm for arm in arms})

    @classmethod
    def load(cls, results_dir: Path | str, where: Mapping[str, Any] | None = None) -> "Sweep":
        """The jobs in `results_dir` whose settings have the values in `where`, or one of a list of them."""
        folder = Path(results_dir).expanduser()
        results = [Result(path.parent) for path in sorted(folder.glob("*/provenance.json"))]
        if not results:
            raise InputError(f"{folder} holds no results. Set results_dir to the folder that the jobs wrote to.")
        for key, wanted in (where or {}).items():
            values = [
                (result.settings | {k: result.config[k] for k in ("seed", "runs")}).get(key) for result in results
            ]
            results = [
                result
                for result, value in zip(results, values, strict=True)
                if value in (wanted if isinstance(wanted, list) else [wanted])
            ]
            if not results:
                found = ", ".join(sorted({str(value) for value in values if value is not None})) or "no such key"
                raise InputError(f"No job in {folder} has {key}={wanted}. Found: {found}.")
        return cls.of(results)

    @classmethod
    def listed(cls, results_dir: Path | str, manifest: Path | str) -> "Sweep":
        """The jobs of one sweep, under the names in its `jobs.json`."""
        folders = json.loads(Path(manifest).read_bytes())
        return cls(
            {label: Arm([Result(Path(results_dir) / name) for name in names]) for label, names in folders.items()}
        )

    def by_task(self) -> dict[str, "Sweep"]:
        tasks = dict.fromkeys(arm.settings["task"] for arm in self.arms.values())
        if len(tasks) == 1:
            return dict.fromkeys(tasks, self)
        results = [result for arm in self.arms.values() for result in arm.results]
        return {task: Sweep.of(r for r in results if r.settings["task"] == task) for task in tasks}

    @cached_property
    def varying(self) -> list[str]:
        arms = list(self.arms.values())
        return [key for key in _keys(arms) if len({arm.settings.get(key) for arm in arms}) > 1]

    def frame(self) -> pd.DataFrame:
        """Every row of metrics, with its method and the settings that vary."""
        frames = [arm.metrics.assign(method=label, **self._varying_of(arm)) for label, arm in self.arms.items()]
        return pd.concat(frames, ignore_index=True)

    def table(self) -> pd.DataFrame:
        """A row for each method: its score with a 95% interval, and the seeds that diverged or are missing.

        `best` marks each contest's lowest mean among the methods that have all their seeds.
        """
        rows = []
        for label, arm in self.arms.items():
            scores = arm.scores()
            score = estimate(scores)
            row = {"method": label, "mean": float(score.mean), "low": float(score.low), "high": float(score.high)}
            seeds = {"seeds": len(scores), "diverged": arm.diverged, "missing": arm.missing}
            rows.append(row | seeds | self._varying_of(arm))
        table = pd.DataFrame(rows)
        complete = table["mean"].where(np.isfinite(table["mean"]) & (table.missing.map(len) == 0))
        contests = pd.Series([(arm.settings["task"], arm.contest) for arm in self.arms.values()])
        return table.assign(best=complete.groupby(contests).rank(method="first") == 1)

    def _varying_of(self, arm: Arm) -> dict[str, Any]:
        return {key: arm.settings.get(key) for key in self.varying}


def _keys(arms: list[Arm]) -> list[str]:
    """Keys that users set come before those that are derived from them."""
    order = ("schedule", "pruner", "estimator", "generator", "decorrelator", "steps", "data", "task")
    rank = {group: place for place, group in enumerate(order)}

    def priority(key: str) -> tuple[int, bool, int]:
        derived = key.endswith((".version", ".fingerprint", "_target_")) or key == "schedule"
        return (_GROUPS.index(key) if key in _GROUPS else len(_GROUPS), derived, rank.get(key.split(".")[0], len(rank)))

    return sorted(dict.fromkeys(key for arm in arms for key in arm.settings), key=priority)


def _labelled(arms: list[Arm], keys: list[str]) -> list[tuple[str, Arm]]:
    """Labels that name only the settings needed to tell each arm from its nearest neighbours."""
    for key in keys:
        values = list(dict.fromkeys(arm.settings.get(key) for arm in arms))
        if len(values) > 1:
            return [
                (f"{key}={value} {label}".strip(), arm)
                for value in values
                for label, arm in _labelled([arm for arm in arms if arm.settings.get(key) == value], keys)
            ]
    return [("", arm) for arm in arms]


def _method(arm: Arm) -> str:
    chosen = [
        f"{key}={arm.settings[key]}" for key in ("pruner", "estimator") if arm.settings.get(key, "none") != "none"
    ]
    return " ".join(chosen) or f"task={arm.settings['task']}"
