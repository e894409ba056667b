"""Means with Student's t intervals. A diverged seed is infinite, and makes its mean infinite."""

from decimal import Decimal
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

    @property
    def uncertain(self) -> bool:
        """Equal values can have a margin too, of rounding error."""
        return bool(self.margin > 1e-12 * abs(self.mean))

    def rounded(self, value: float, separator: str = "") -> str:
        """`value` down to the margin's second digit. With no margin it has four digits, or all its whole ones."""
        if not np.isfinite(value):
            return "diverged" if np.isinf(value) else "-"
        if not self.uncertain:
            return f"{value:{separator}.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        decimals = 1 - Decimal(f"{self.margin:.1e}").adjusted()
        return f"{round(float(value), decimals) + 0.0:{separator}.{max(0, decimals)}f}"

    def __str__(self) -> str:
        return " ± ".join(self.rounded(value, ",") for value in (self if self.uncertain else [self.mean]))


def estimate(values: npt.ArrayLike) -> Estimate:
    """Over the last axis, which holds the seeds. NaN stands for not measured."""
    array = np.asarray(values, dtype=float)
    present = ~np.isnan(array)
    count = present.sum(axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):  # Unlike nanmean's warnings, these can be local.
        mean = array.sum(axis=-1, where=present) / count
        variance = np.square(array - mean[..., None]).sum(axis=-1, where=present) / (count - 1)
        return Estimate(mean, scipy.special.stdtrit(count - 1, 0.975) * np.sqrt(variance / count))
