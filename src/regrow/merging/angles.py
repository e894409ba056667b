"""BCAP (Brantley 2016): units whose activation vectors point the same way are merged."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.cluster.hierarchy
import scipy.spatial.distance

from regrow.errors import InputError, flag, positive
from regrow.merging.merger import Hidden, Limit, Merger, Plan
from regrow.ops.regression import Floats, Indices

_WIDEST, _RANK = 45.0, 16
_GRID = np.array([0.1, *np.arange(0.5, 180.1, 0.5)])


def _by_unit(matrix: Floats, block: int) -> Floats:
    """Sums over the places that two units' columns have in common."""
    return np.einsum("ikjk->ij", matrix.reshape(len(matrix) // block, block, -1, block)) if block > 1 else matrix


def _part(matrix: Floats, rows: Indices, columns: Indices) -> Floats:
    return matrix.take(rows, axis=0).take(columns, axis=1)


class _ByAngle(Merger):
    """The unit i of larger norm stays, and gains norm(h_j) / norm(h_i) times the outgoing weights of j."""

    def __init__(
        self, angle: float | None = None, opposite: bool = False, centred: bool = False, **limits: Any
    ) -> None:
        super().__init__(**limits)
        self.angle = None if angle is None else positive("angle", angle, zero=True)
        self.opposite, self.centred = flag("opposite", opposite), flag("centred", centred)
        if self.angle is not None and (self.angle > 180 or self.sized):
            raise InputError("angle must be at most 180 degrees, and cannot be combined with widths or share.")

    @property
    def budgeted(self) -> bool:
        return self.angle is None and super().budgeted

    @abstractmethod
    def _merge(
        self, gram: Floats, products: Floats, cosines: Floats, widest: float, limit: Limit
    ) -> tuple[Indices, Floats]:
        """For each unit, the unit that stands in for it, and by what factor.

        `gram[i, j]` is the mean of h_i * h_j, and `products[i, j]` is w_i . w_j for the outgoing weights w.
        """

    def plan(self, layer: Hidden, limit: Limit) -> Plan:
        plan = self._plan(layer, limit)
        # The search takes a unit's columns to be uncorrelated, so its error is then an estimate.
        while layer.block > 1 and self.angle is None and not limit.forced and plan.changes(layer)[2] > limit.error:
            plan = self._plan(layer, limit._replace(fewest=len(layer) - int(0.9 * len(plan.removed))))
        return plan

    def _plan(self, layer: Hidden, limit: Limit) -> Plan:
        gram = _by_unit(layer.moments(self.centred), layer.block) / layer.block
        silent = np.flatnonzero(gram.diagonal() <= 0)[: len(layer) - limit.fewest]
        live = np.setdiff1d(np.arange(len(layer)), silent)
        gram, products = _part(gram, live, live), _part(_by_unit(layer.products, layer.block), live, live)
        norms = np.sqrt(gram.diagonal().clip(1e-300))
        cosines = gram / norms / norms[:, None]
        if self.angle is None:
            widest = 180.0 if limit.forced else _WIDEST
        else:
            widest, limit = self.angle, limit._replace(error=math.inf)
        keepers, factors = np.arange(len(live)), np.ones(len(live))
        if len(live) > limit.fewest:
            keepers, factors = self._merge(gram, products, abs(cosines) if self.opposite else cosines, widest, limit)
        stays = keepers == np.arange(len(live))
        kept, merged = live[stays], live[~stays]
        place_among_kept = stays.cumsum() - 1
        coefficients = np.zeros((len(merged) + len(silent), len(kept)))
        coefficients[np.arange(len(merged)), place_among_kept[keepers[~stays]]] = factors[~stays]
        return Plan(kept, np.concatenate([merged, silent]), coefficients, self.centred)

    def _factors(self, gram: Floats, keepers: Any, units: Any) -> Any:
        sign = np.where(self.opposite & (gram[keepers, units] < 0), -1, 1)
        norm_ratio = np.sqrt(gram[units, units].clip(0) / gram[keepers, keepers].clip(1e-300))
        return sign * norm_ratio


class Grouped(_ByAngle):
    """BCAP's search (Brantley 2016): links the pairs within an angle, and merges each connected group.

    The angle is that between two units' activation vectors h. A group's unit i of largest norm stays, and for each
    other member j its outgoing weights become `w_i + norm(h_j) / norm(h_i) * w_j`. Units that are always 0 just go.
    It takes the largest angle on a half-degree grid up to 45 degrees whose total error is within the limit,
    and links no more pairs once the layer is as narrow as it may get.

    Brantley 2016 also adds the biases together, which is a slip: here the next layer's bias stays as it is.
    `opposite` and `centred` are our additions.

    Args:
        angle: Fixes the threshold, in degrees up to 180, in place of the search and its limit. Not with a size.
        opposite: Also merges units of opposite direction, with a negative factor.
        centred: Measures angles about the means, which the next bias then takes over. With `opposite` too,
            a sigmoid unit h merges with 1 - h.
        **limits: `budget`, `epsilon`, `share`, `of`, `widths` and `keep`, as for `Merger`. For a size, angles go up
            to 180.

    Example:
        >>> model[0].weight.data[1], model[0].bias.data[1] = 2 * model[0].weight[0], 2 * model[0].bias[0]
        >>> [merged] = merge_units(model, loader, Grouped(angle=1))  # Unit 1 is twice unit 0.
        >>> merged.after, merged.relative_error < 1e-6
        (15, True)
    """

    def _merge(
        self, gram: Floats, products: Floats, cosines: Floats, widest: float, limit: Limit
    ) -> tuple[Indices, Floats]:
        # The groups at every angle are the cuts of one single-linkage tree.
        pair_cosines = scipy.spatial.distance.squareform(cosines, checks=False)
        angles = np.degrees(np.arccos(pair_cosines.clip(-1, 1)))
        tree, units = scipy.cluster.hierarchy.linkage(angles, "single"), np.arange(len(gram))
        grid = _GRID[widest >= _GRID] if self.angle is None else np.array([widest])
        fits, last_count = _ErrorCheck(gram, products, limit.error), 0
        for angle in grid[::-1]:
            groups = self._groups(tree, angle, limit.fewest)
            if (count := groups.max() + 1) == last_count:
                continue
            last_count = count
            largest_first = np.lexsort((-gram.diagonal(), groups))
            group_starts = np.searchsorted(groups[largest_first], np.arange(count))
            keepers = largest_first[group_starts][groups]
            factors = self._factors(gram, keepers, units)
            if math.isinf(limit.error) or fits(keepers, factors):
                return keepers, factors
        return units, np.ones(len(units))

    @staticmethod
    def _groups(tree: Floats, angle: float, fewest: int) -> Indices:
        """Labels from 0. The tree is cut after a count of links, so that ties cannot take it under `fewest`."""
        children, link_angles, sizes = tree[:, :2], tree[:, 2], tree[:, 3]
        links_within = int(np.searchsorted(link_angles, angle, side="right"))
        links = min(links_within, len(tree) + 1 - fewest)
        ranked = np.column_stack([children, np.arange(1.0, len(tree) + 1), sizes])
        return scipy.cluster.hierarchy.fcluster(ranked, links, "distance") - 1


@dataclass
class _ErrorCheck:
    """Whether a merge's error is within `limit`. A lower bound that is quick to compute rules out most."""

    gram: Floats
    products: Floats
    limit: float

    @cached_property
    def _leading(self) -> Floats:
        """F [rank, h], such that `products` less F'F is still positive semi-definite (Nystrom's approximation)."""
        probes = np.random.default_rng(0).normal(size=(len(self.gram), _RANK))
        values, vectors = np.linalg.eigh(probes.T @ (sketch := self.products @ probes))
        clear = values > 1e-6 * values[-1]
        return (sketch @ (vectors[:, clear] / np.sqrt(values[clear]))).T

    def __call__(self, keepers: Indices, factors: Floats) -> bool:
        going = np.flatnonzero(keepers != np.arange(len(keepers)))
        keepers, factors = keepers[going], factors[going]
        if len(going) > 8 * _RANK:
            change = np.zeros_like(self._leading)
            change[:, going] = -self._leading[:, going]
            np.add.at(change.T, keepers, (factors * self._leading[:, going]).T)
            if np.vdot(change @ self.gram, change) > 1.001 * self.limit:
                return False
        # The merge adds w_j * r_j to the next layer's input, for the residual r_j = factor * h_keeper - h_j.
        with_units = factors[:, None] * self.gram[keepers] - self.gram[going]
        residuals = with_units.take(keepers, axis=1) * factors - with_units.take(going, axis=1)
        return bool(np.vdot(_part(self.products, going, going), residuals) <= self.limit)


class Pairwise(_ByAngle):
    """BCAP's exact variant (Brantley 2016): merges the most similar pair of remaining units, again and again.

    Of the two, the unit i of larger norm stays, with outgoing weights `w_i + norm(h_j) / norm(h_i) * w_j`. It stops
    at the limit, or when no pair is within 45 degrees. It differs from the source as `Grouped` does.

    Args:
        angle: Fixes the threshold, in degrees up to 180, in place of the error limit. Not with a size.
        opposite: Also merges units of opposite direction, with a negative factor.
        centred: Measures angles about the means, which the next bias then takes over. With `opposite` too,
            a sigmoid unit h merges with 1 - h.
        **limits: `budget`, `epsilon`, `share`, `of`, `widths` and `keep`, as for `Merger`. For a size, angles go up
            to 180.

    Example:
        >>> model[0].weight.data[1], model[0].bias.data[1] = 2 * model[0].weight[0], 2 * model[0].bias[0]
        >>> [merged] = merge_units(model, loader, Pairwise(widths=[15]))  # Unit 1 is twice unit 0.
        >>> merged.after, merged.relative_error < 1e-6
        (15, True)
    """

    def _merge(
        self, gram: Floats, products: Floats, cosines: Floats, widest: float, limit: Limit
    ) -> tuple[Indices, Floats]:
        np.fill_diagonal(cosines, -np.inf)
        units, nearest = np.arange(len(gram)), cosines.argmax(axis=1)
        keepers, factors, error = units.copy(), np.ones(len(gram)), 0.0
        # Row j of `products` holds j's present outgoing weights times every unit's first ones.
        for _ in range(len(gram) - limit.fewest):
            best_cosines = np.where(keepers == units, cosines[units, nearest], -np.inf)
            first = int(best_cosines.argmax())
            i, j = sorted((first, int(nearest[first])), key=lambda unit: (-gram[unit, unit], unit))
            angle = math.degrees(math.acos(min(1, max(-1, cosines[i, j]))))
            if angle > widest:
                break
            factor, members = float(self._factors(gram, i, j)), keepers == j
            # The merge adds w_j * r to the next layer's input, for the residual r = factor * h_i - h_j.
            with_units = factor * gram[i] - gram[j]  # The mean of r * h_k, for each unit k.
            with_earlier_residuals = factors * with_units[keepers] - with_units
            cross_term = 2 * products[j] @ with_earlier_residuals
            weight_square = products[j, members] @ factors[members]
            residual_square = factor * with_units[i] - with_units[j]
            error = error + cross_term + weight_square * residual_square
            if error > limit.error:
                break
            products[i] += factor * products[j]
            keepers[members], factors[members] = i, factor * factors[members]
            cosines[:, j] = -np.inf
            stale = np.flatnonzero((nearest == j) & (keepers == units))
            nearest[stale] = cosines[stale].argmax(axis=1)
        return keepers, factors
