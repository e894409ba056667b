"""Means with Student's t intervals. A diverged seed is infinite, and makes its mean infinite."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import scipy.special


class Estimate(NamedTuple):
    """A mean, and half the width of its 95% interval, which is NaN for fewer than two values."""

    mean: Any
    margin: Any

    @property
    def low(self) -> Any:
        return self.mean - self.margin

    @property
    def high(self) -> Any:
        return self.mean + self.margin

    def __str__(self) -> str:
        if not np.isfinite(self.mean):
            return "diverged" if np.isinf(self.mean) else "-"
        digits = ",.0f" if abs(self.mean) >= 1000 else ".4g"
        margin = f"{float(f'{self.margin:.2g}'):{digits}}"
        return f"{self.mean:{digits}}" + (f" ± {margin}" if self.margin > 0 else "")


def estimate(values: npt.ArrayLike) -> Estimate:
    """Over the last axis, which holds the seeds. NaN stands for not measured."""
    array = np.asarray(values, dtype=float)
    present = ~np.isnan(array)
    count = present.sum(axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):  # Unlike nanmean's warnings, these can be local.
        mean = array.sum(axis=-1, where=present) / count
        variance = np.square(array - mean[..., None]).sum(axis=-1, where=present) / (count - 1)
        return Estimate(mean, scipy.special.stdtrit(count - 1, 0.975) * np.sqrt(variance / count))
