"""Least squares on second moments, in float64 on the CPU. These run at events, not at steps."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]
Indices = npt.NDArray[np.intp]

_BLOCK = 128


def inverse(moments: Floats, ridge: float = 1e-7) -> Floats:
    """The inverse of second moments that may be singular, and that float32 sums may have left indefinite."""
    scale = np.sqrt(np.where(moments.diagonal() > 0, moments.diagonal(), 1e-30))
    standard = moments / scale / scale[:, None]
    while ridge < 1:
        np.fill_diagonal(standard, 1 + ridge)
        try:
            np.linalg.cholesky(standard)
            return np.linalg.inv(standard) / scale / scale[:, None]
        except np.linalg.LinAlgError:
            ridge *= 10
    return np.diag(scale**-2)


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
    return moments[np.ix_(removed, kept)] @ inverse(moments[np.ix_(kept, kept)], ridge)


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
