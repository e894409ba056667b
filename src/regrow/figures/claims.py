"""Verdicts from 95% intervals. Methods share their seeds, so differences are paired."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from regrow.results.arm import Arm
from regrow.results.statistics import estimate

HOLDS, FAILS, INCONCLUSIVE = "holds", "fails", "inconclusive"
NO_WORSE = -0.02
"""For `by`: a method counts as no worse if it is at most 2% above its rival."""
Arms = Mapping[str, Arm]
Scores = Mapping[str, pd.Series]


class Finding(NamedTuple):
    value: str
    verdict: str


class Claim(NamedTuple):
    text: str
    published: str
    judge: Callable[[Arms], Finding]


def over(arms: Arms, metric: str, start: float, stop: float = 1.0) -> Scores:
    """Each method's values by seed, averaged over a part of the run."""
    return {label: arm.between(metric, start, stop) for label, arm in arms.items()}


def negative(values: pd.Series) -> str:
    """Is the mean below 0? A diverged or missing seed leaves that open."""
    band = estimate(values)
    if not np.isfinite(values).all() or np.isnan(band.margin):
        return INCONCLUSIVE
    return HOLDS if band.high <= 0 and band.mean < 0 else FAILS if band.low > 0 else INCONCLUSIVE


def lower(scores: Scores, method: str, *rivals: str, by: float = 0.0) -> Finding:
    """Is `method` below all the rivals, by the share `by` of their values? A negative share allows that much more.

    The values shown are those against the rival that comes closest.
    """
    gaps = {rival: scores[method] - (1 - by) * scores[rival] for rival in rivals or scores.keys() - {method}}
    nearest = max(sorted(gaps), key=lambda rival: np.nan_to_num(gaps[rival].mean(skipna=False), nan=np.inf))
    value = f"{method}: {estimate(scores[method])}; {nearest}: {estimate(scores[nearest])}"
    with np.errstate(invalid="ignore"):
        difference = estimate(scores[method] - scores[nearest])
    return Finding(f"{value}; difference {difference}", _all(map(negative, gaps.values())))


def late(text: str, published: str, metric: str, *order: str, by: float = 0.0, start: float = 0.8) -> Claim:
    """That the first of `order` is below the rest, from the share `start` of the run on."""
    return Claim(text, published, lambda arms: lower(over(arms, metric, start), *order, by=by))


def at_most(values: pd.Series, bound: float) -> Finding:
    return Finding(str(estimate(values)), negative(values - bound))


def at_least(values: pd.Series, bound: float) -> Finding:
    return Finding(str(estimate(values)), negative(bound - values))


def each(findings: Mapping[str, Finding]) -> Finding:
    """All of several, of which only those that do not hold are spelt out."""
    open_ones = [f"{name}: {found.value}" for name, found in findings.items() if found.verdict != HOLDS]
    held = f"{len(findings) - len(open_ones)} of {len(findings)} hold"
    return Finding(". ".join([held, *open_ones]), _all(found.verdict for found in findings.values()))


def _all(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=[FAILS, INCONCLUSIVE, HOLDS].index)
