"""The jobs of one method, with their seeds pooled."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from regrow.errors import InputError, SettingWarning
from regrow.results.store import Result

INDEX = ("seed", "step", "diverged")
"""The columns of `metrics.parquet` that are not metrics."""


@dataclass(eq=False)
class Arm:
    """Jobs with the same settings."""

    results: list[Result]
    contest: str = ""
    """In a search, the arms that share this are ranked together, whatever their settings."""

    @property
    def config(self) -> dict[str, Any]:
        return self.results[0].config

    @property
    def settings(self) -> dict[str, Any]:
        return self.results[0].settings

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A seed that several jobs have run counts once. Those of a damaged job are missing."""
        frames, seen = [], set[int]()
        for result in self.results:
            if result.finished and _is_readable(result):
                frames.append(result.metrics[~result.metrics.seed.isin(seen)] if seen else result.metrics)
                seen.update(result.seeds)
        if len(frames) == 1:
            return frames[0]
        return pd.concat(frames) if frames else pd.DataFrame(columns=INDEX, dtype=int)

    @cached_property
    def diverged(self) -> list[int]:
        return np.unique(self._seeds[self.metrics["diverged"].to_numpy(bool)]).tolist()

    @cached_property
    def missing(self) -> list[int]:
        return sorted({seed for result in self.results for seed in result.seeds} - set(np.unique(self._seeds).tolist()))

    def label(self, keys: Iterable[str]) -> str:
        """Its settings among `keys`, as on the command line."""
        return " ".join(f"{key}={self.settings[key]}" for key in keys if key in self.settings)

    def curves(self, metric: str) -> pd.DataFrame:
        """A row for each step at which `metric` was measured, and a column for each seed."""
        return self.metrics.pivot(index="step", columns="seed", values=metric).dropna(how="all")

    def between(self, metric: str, start: float, stop: float = 1.0) -> pd.Series:
        """Each seed's mean over a part of its run, given as shares of it. `start=1` gives its last value.

        A seed's run ends with its last value of the metric, since early stopping can end each at another step.
        """
        seeds, owners = np.unique(self._seeds, return_inverse=True)
        values = self.metrics[metric].to_numpy(float) if metric in self.metrics else np.full(len(owners), np.nan)
        measured = ~np.isnan(values)
        owners, values, steps = owners[measured], values[measured], self.metrics["step"].to_numpy()[measured]
        ends = np.zeros(len(seeds))
        np.maximum.at(ends, owners, steps)
        low, high = (np.round(share * ends, 6)[owners] for share in (start, stop))
        inside = ((steps > low) | (start == 0) | ((steps == high) & (low == high))) & (steps <= high)
        sums, counts = (np.bincount(owners[inside], weights, len(seeds)) for weights in (values[inside], None))
        with np.errstate(invalid="ignore"):
            return pd.Series(sums / counts, seeds)

    @cached_property
    def _seeds(self) -> Any:
        return self.metrics["seed"].to_numpy()


def _is_readable(result: Result) -> bool:
    try:
        return result.metrics is not None
    except InputError as error:
        warnings.warn(f"A job's seeds count as missing. {error}", SettingWarning, stacklevel=1)
        return False
