"""Several jobs, grouped by the settings in which they differ."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from regrow.errors import InputError, SettingWarning
from regrow.results.arm import Arm
from regrow.results.comparison import Comparison, columns_of
from regrow.results.differences import differing
from regrow.results.selection import Wanted, chosen
from regrow.results.store import DIGEST, Result


class Sweep:
    """Stored jobs, as one arm for each method.

    Args:
        arms: By their labels. `Sweep.load` makes them from a folder.

    Example:
        >>> sweep = Sweep.load(results_dir, {"task": "synthetic"})
        >>> table = sweep.table(metric="mse", last=0.5, baseline="estimator=none")
        >>> sorted(table[["method", "seeds", "pairs"]].values.tolist())
        [['estimator=ideal', 2, 2], ['estimator=none', 2, 0]]
    """

    def __init__(self, arms: Mapping[str, Arm]) -> None:
        self.arms = dict(arms)

    @classmethod
    def of(cls, results: Iterable[Result]) -> "Sweep":
        """Each arm is labelled by all the settings that vary."""
        pooled: dict[frozenset[tuple[str, Any]], Arm] = {}
        for result in results:
            pooled.setdefault(frozenset(result.settings.items()), Arm([])).results.append(result)
        return cls._labelled(list(pooled.values()))

    @classmethod
    def load(cls, results_dir: Path | str, where: Mapping[str, Any] | None = None, baseline: Wanted = None) -> "Sweep":
        """The jobs in `results_dir` whose settings have the values in `where`, or one of a list of them.

        Their `baseline` jobs come too, even where they lack a setting that `where` asks for. A warning names any
        folder that cannot be read.
        """
        folder = Path(results_dir).expanduser()
        if not (results := list(_readable_jobs(folder))):
            raise InputError(
                f"{folder} holds no results that can be read. Set results_dir to the folder that the jobs wrote to."
            )
        sweep = cls.of(chosen(results, where or {}, baseline))
        return cls(dict(sorted(sweep.arms.items(), key=lambda item: _place(item[1], sweep.varying))))

    @classmethod
    def listed(cls, results_dir: Path | str, manifest: Path | str) -> "Sweep":
        """The jobs of one sweep, under the names in its `jobs.json`."""
        folders = json.loads(Path(manifest).read_bytes())
        return cls(
            {label: Arm([Result(Path(results_dir) / name) for name in names]) for label, names in folders.items()}
        )

    def by_task(self) -> dict[str, "Sweep"]:
        tasks: dict[str, list[Arm]] = {}
        for arm in self.arms.values():
            tasks.setdefault(arm.settings["task"], []).append(arm)
        return {task: self if len(tasks) == 1 else self._labelled(arms) for task, arms in tasks.items()}

    @cached_property
    def varying(self) -> list[str]:
        return differing([arm.results[0] for arm in self.arms.values()])

    def frame(self) -> pd.DataFrame:
        """Every row of metrics, with its method and the settings that vary."""
        frames = [arm.metrics.assign(method=label, **columns_of(arm, self.varying)) for label, arm in self.arms.items()]
        return pd.concat(frames, ignore_index=True)

    def compare(self, **question: Any) -> dict[str, Comparison]:
        """A `Comparison`, which explains the arguments, for each task. A warning names those that have no answer."""
        answers, refusals = {}, {}
        for task, part in self.by_task().items():
            try:
                answers[task] = Comparison(part.arms, **question)
            except InputError as error:
                refusals[task] = error
        if refusals and not answers:
            raise next(iter(refusals.values()))
        for task, refusal in refusals.items():
            warnings.warn(f"task={task} is left out. {refusal}", SettingWarning, stacklevel=2)
        return answers

    def table(self, **question: Any) -> pd.DataFrame:
        """The tables of `compare` as one, with a column for each setting that varies."""
        labels = {arm: label for label, arm in self.arms.items()}
        rows = [
            row.record() | {"method": labels[row.arm]} | columns_of(row.arm, self.varying)
            for comparison in self.compare(**question).values()
            for row in comparison.rows
        ]
        return pd.DataFrame(rows)

    @classmethod
    def _labelled(cls, arms: list[Arm]) -> "Sweep":
        keys, labelled = differing([arm.results[0] for arm in arms]), dict[str, Arm]()
        for arm in arms:
            label = arm.label(keys) or _method(arm)
            # Values can differ and yet print alike, as 1 and "1" do.
            labelled[f"{label} ({arm.results[0].folder.name})" if label in labelled else label] = arm
        return cls(labelled)


def _readable_jobs(folder: Path) -> Iterator[Result]:
    """A warning names each of the others."""
    for path in sorted(folder.glob("*/")):
        try:
            names = {entry.name for entry in path.iterdir()}
            if "provenance.json" in names or ("metrics.parquet" in names and DIGEST.fullmatch(path.name)):
                (result := Result(path)).verify_description()
                _ = result.settings
                yield result
        except (InputError, OSError) as error:
            warnings.warn(f"{path.name} is left out. {error}", SettingWarning, stacklevel=1)


def _place(arm: Arm, keys: list[str]) -> list[tuple[int, Any]]:
    """Folders have no telling order. `none` comes first, then numbers by size, then names."""
    values = (arm.settings.get(key, "none") for key in keys)
    return [(1, value) if isinstance(value, int | float) else (2 * (value != "none"), str(value)) for value in values]


def _method(arm: Arm) -> str:
    used = [key for key in ("pruner", "estimator") if arm.settings.get(key, "none") != "none"]
    return arm.label(used or ["task"])
