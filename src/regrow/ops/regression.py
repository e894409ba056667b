"""Least squares on second moments, in float64 on the CPU. These run at events, not at steps."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import numpy as np
import numpy.typing as npt
from scipy.linalg import cho_solve, lapack
from threadpoolctl import ThreadpoolController

Floats = npt.NDArray[np.float64]
Indices = npt.NDArray[np.intp]

_BLOCK = 128
_pools = cache(lambda: ThreadpoolController().select(user_api="blas"))


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """NumPy and SciPy each keep a pool of all cores. On small matrices and a busy machine, that is ten times slower."""
    settled = all(pool.num_threads == count for pool in _pools().lib_controllers)  # Asking is far quicker.
    with nullcontext() if settled else _pools().limit(limits=count):
        yield


def inverse(moments: Floats, ridge: float = 1e-7) -> Floats:
    """The inverse of second moments that may be singular, and that float32 sums may have left indefinite."""
    if not moments.size:
        return moments
    lower = lapack.dpotri(_cholesky(moments, ridge), overwrite_c=True)[0].T
    for first in range(0, len(lower), _BLOCK):  # In strips, since a whole transpose misses the cache.
        strip = slice(first, first + _BLOCK)
        lower[:first, strip] = lower[strip, :first].T
        lower[strip, strip] += lower[strip, strip].T
    np.einsum("ii->i", lower)[:] /= 2
    return lower


def _cholesky(moments: Floats, ridge: float) -> Floats:
    """The upper factor. The diagonal grows by the share `ridge`, or by ten times as much until there is one."""
    diagonal, most = np.where(moments.diagonal() > 0, moments.diagonal(), 1e-30), max(0.99, ridge)
    while ridge <= most:
        np.fill_diagonal(raised := moments.copy(), (1 + ridge) * diagonal)
        factor, failed = lapack.dpotrf(raised.T, overwrite_a=True)
        if not failed:
            return factor
        ridge *= 10
    return np.diag(np.sqrt(diagonal))


def eliminations(
    precision: Floats, products: Floats, eligible: npt.NDArray[np.bool_] | None = None, block: int = 1
) -> Iterator[tuple[int, float]]:
    """Yields, greedily, the unit whose removal costs least once the rest are refitted, and that cost.

    A unit has `block` consecutive columns. `precision` P is the inverse of the columns' second moments, and `products`
    A is W'W for their outgoing weights W. Unit i costs the trace of inv(P_ii) A_ii, as in Optimal Brain Surgeon
    (Hassibi and Stork, 1993). Its removal changes P and A by a low rank; those changes are applied many at a time.
    """
    units = np.arange(len(precision) // block)
    open_units = np.ones(len(units), bool) if eligible is None else eligible.copy()
    while open_units.any():
        size, alive = min(max(1, _BLOCK // block), int(open_units.sum())), np.ones(len(units), bool)
        ratios, columns, halves = np.zeros((3, size * block, len(precision)))
        p_own, a_own = (
            np.einsum("uiuj->uij", matrix.reshape(len(units), block, -1, block)).copy()
            for matrix in (precision, products)
        )
        for k in range(0, size * block, block):
            costs = np.einsum("uii->u", _divide(p_own[open_units], a_own[open_units]))
            unit = int(np.flatnonzero(open_units)[costs.argmin()])
            yield int(units[unit]), max(0.0, float(costs.min()))
            i, new = slice(unit * block, (unit + 1) * block), slice(k, k + block)
            columns[new] = precision[i] - columns[:k, i].T @ ratios[:k]
            a = products[i] - ratios[:k, i].T @ halves[:k] - halves[:k, i].T @ ratios[:k]
            ratios[new] = _divide(columns[new, i], columns[new])
            halves[new] = a - 0.5 * a[:, i] @ ratios[new]
            p_own -= _own_products(columns[new], ratios[new])
            a_own -= (cross := _own_products(ratios[new], halves[new])) + cross.mT
            alive[unit] = open_units[unit] = False
        rest = alive.repeat(block)
        ratios, columns, halves = ratios[:, rest], columns[:, rest], halves[:, rest]
        precision = _less(precision, rest, columns, ratios)
        products = _less(products, rest, np.vstack([ratios, halves]), np.vstack([halves, ratios]))
        units, open_units = units[alive], open_units[alive]


def _divide(divisors: Floats, matrices: Floats) -> Floats:
    return matrices / divisors if divisors.shape[-1] == 1 else np.asarray(np.linalg.solve(divisors, matrices), float)


def _own_products(left: Floats, right: Floats) -> Floats:
    """[units, block, block], the blocks on the diagonal of left' right. Both are [block, columns]."""
    left, right = (each.reshape(len(each), -1, len(each)).swapaxes(0, 1) for each in (left, right))
    return left * right if left.shape[1] == 1 else left.mT @ right


def _less(matrix: Floats, rest: npt.NDArray[np.bool_], left: Floats, right: Floats) -> Floats:
    """The `rest` of a symmetric matrix, less left' right."""
    result = left.T @ right
    return np.subtract(matrix[rest].compress(rest, axis=1), result, out=result)


def regress(moments: Floats, kept: Indices, removed: Indices, ridge: float = 1e-7) -> Floats:
    """[removed, kept] coefficients with which the kept units best predict the removed ones."""
    rows = moments[kept]
    return cho_solve((_cholesky(rows[:, kept], ridge), False), rows[:, removed], check_finite=False).T


def stand_ins(precision: Floats, removed: npt.NDArray[np.bool_]) -> Floats:
    """As `regress`, from the inverse of all the units' moments: [removed, all], with 0 for the removed."""
    rows = precision[removed]
    return np.where(removed, 0, -_divide(rows[:, removed], rows))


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
