"""Least squares on second moments, in float64 on the CPU. These run at events, not at steps."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
from scipy.linalg import cho_solve, lapack
from threadpoolctl import ThreadpoolController

Floats = npt.NDArray[np.float64]
Indices = npt.NDArray[np.intp]

_BLOCK = 128
_pools = cache(ThreadpoolController)


def blas_threads(count: int) -> AbstractContextManager[Any]:
    """NumPy and SciPy each keep a pool of all cores. On small matrices and a busy machine, that is ten times slower."""
    return _pools().limit(limits=count, user_api="blas")


def inverse(moments: Floats, ridge: float = 1e-7) -> Floats:
    """The inverse of second moments that may be singular, and that float32 sums may have left indefinite."""
    if not moments.size:
        return moments
    upper = lapack.dpotri(_cholesky(moments, ridge))[0]
    return upper + upper.T - np.diag(upper.diagonal())


def _cholesky(moments: Floats, ridge: float) -> Floats:
    """The upper factor. The diagonal grows by the share `ridge`, or by ten times as much until there is one."""
    diagonal, raised = np.where(moments.diagonal() > 0, moments.diagonal(), 1e-30), moments.copy()
    while ridge < 1:
        np.fill_diagonal(raised, (1 + ridge) * diagonal)
        factor, failed = lapack.dpotrf(raised.T)
        if not failed:
            return factor
        ridge *= 10
    return np.diag(np.sqrt(diagonal))


def eliminations(
    precision: Floats, products: Floats, eligible: npt.NDArray[np.bool_] | None = None
) -> Iterator[tuple[int, float]]:
    """Yields, greedily, the unit whose removal costs least once the rest are refitted, and that cost.

    `precision` P is the inverse of the units' second moments, and `products` A is W'W for their outgoing
    weights W. Unit i costs A_ii / P_ii, as in Optimal Brain Surgeon (Hassibi and Stork, 1993). Its removal
    changes P by rank 1 and A by rank 2; those changes are applied a block at a time.
    """
    units = np.arange(len(precision))
    open_units = np.ones(len(units), bool) if eligible is None else eligible.copy()
    while open_units.any():
        size, alive = min(_BLOCK, int(open_units.sum())), np.ones(len(units), bool)
        ratios, columns, halves = np.zeros((3, size, len(units)))
        p_diagonal, a_diagonal = precision.diagonal().copy(), products.diagonal().copy()
        for k in range(size):
            costs = np.divide(a_diagonal, p_diagonal, out=np.full(len(units), np.inf), where=open_units)
            i = int(np.flatnonzero(open_units)[costs[open_units].argmin()])
            yield int(units[i]), max(0.0, float(costs[i]))
            columns[k] = precision[i] - columns[:k, i] @ ratios[:k]
            a = products[i] - ratios[:k, i] @ halves[:k] - halves[:k, i] @ ratios[:k]
            ratios[k] = columns[k] / columns[k, i]
            halves[k] = a - 0.5 * a[i] * ratios[k]
            p_diagonal -= columns[k] * ratios[k]
            a_diagonal -= 2 * ratios[k] * halves[k]
            alive[i] = open_units[i] = False
        rest, cross = np.ix_(alive, alive), ratios[:, alive].T @ halves[:, alive]
        precision = precision[rest] - columns[:, alive].T @ ratios[:, alive]
        products = products[rest] - cross - cross.T
        units, open_units = units[alive], open_units[alive]


def regress(moments: Floats, kept: Indices, removed: Indices, ridge: float = 1e-7) -> Floats:
    """[removed, kept] coefficients with which the kept units best predict the removed ones."""
    rows = moments[kept]
    return cho_solve((_cholesky(rows[:, kept], ridge), False), rows[:, removed], check_finite=False).T


def selections(moments: Floats, given: Indices, bonus: Floats, count: int) -> list[int]:
    """Greedily picks the `count` signals that explain most of the targets, beyond the `given` ones.

    `moments` covers the signals, then the targets. A signal's gain is multiplied by its `bonus`. This is the
    orthogonal least-squares form of matching pursuit.
    """
    size, picked = len(bonus), []
    basis = moments[:, given] @ np.linalg.cholesky(inverse(moments[np.ix_(given, given)], 1e-6))
    variances = moments.diagonal()[:size] - np.square(basis[:size]).sum(axis=1)
    covariances = moments[:size, size:] - basis[:size] @ basis[size:].T
    # The floor keeps rounding noise, and near-copies that no learner could tell apart, from looking useful.
    floor, is_open = 1e-3 * moments.diagonal()[:size] + 1e-30, ~np.isin(np.arange(size), given)
    for _ in range(count):
        gains = bonus * np.square(covariances).sum(axis=1) / (variances.clip(0) + floor)
        best = int(np.flatnonzero(is_open)[gains[is_open].argmax()])
        column = (moments[best] - basis @ basis[best]) / np.sqrt(max(0.0, variances[best]) + floor[best])
        variances -= np.square(column[:size])
        covariances -= np.outer(column[:size], column[size:])
        basis, is_open[best] = np.column_stack([basis, column]), False
        picked.append(best)
    return picked
