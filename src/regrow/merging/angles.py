"""BCAP (Brantley 2016): units whose activation vectors point the same way are merged."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import scipy.cluster.hierarchy
import scipy.sparse
import scipy.spatial.distance

from regrow.errors import InputError, flag, positive
from regrow.merging.merger import Hidden, Limit, Merger, Plan
from regrow.ops.regression import Floats, Indices

_WIDEST = 45.0
_GRID = np.array([0.1, *np.arange(0.5, 180.1, 0.5)])


class _ByAngle(Merger):
    """The unit i of larger norm stays, and gains norm(h_j) / norm(h_i) times the outgoing weights of j.

    The slides also add the biases together, which is a slip: the next layer's bias stays as it is.
    `angle` fixes the threshold, in degrees, in place of a search. `opposite` also merges units of opposite
    direction. `centred` measures angles about the means, which the next bias then takes over; with both,
    a sigmoid unit h merges with 1 - h.
    """

    def __init__(
        self, angle: float | None = None, opposite: bool = False, centred: bool = False, **limits: Any
    ) -> None:
        super().__init__(**limits)
        self.angle = None if angle is None else positive("angle", angle, zero=True)
        self.opposite, self.centred = flag("opposite", opposite), flag("centred", centred)
        if self.angle is not None and (self.angle > 180 or self.widths):
            raise InputError("angle must be at most 180 degrees, and cannot be combined with widths.")

    @abstractmethod
    def _merge(
        self, gram: Floats, products: Floats, cosines: Floats, widest: float, limit: Limit
    ) -> tuple[Indices, Floats]:
        """For each unit, the unit that stands in for it, and by what factor."""

    def plan(self, layer: Hidden, limit: Limit) -> Plan:
        gram = layer.moments(self.centred)
        silent = np.flatnonzero(gram.diagonal() <= 0)[: len(layer) - limit.fewest]
        live = np.setdiff1d(np.arange(len(layer)), silent)
        gram, products = gram[np.ix_(live, live)], layer.products[np.ix_(live, live)]
        norms = np.sqrt(gram.diagonal().clip(1e-300))
        cosines = gram / norms / norms[:, None]
        widest = self.angle if self.angle is not None else 180.0 if limit.forced else _WIDEST
        limit = limit if self.angle is None else limit._replace(error=math.inf)
        keepers, factors = np.arange(len(live)), np.ones(len(live))
        if len(live) > limit.fewest:
            keepers, factors = self._merge(gram, products, abs(cosines) if self.opposite else cosines, widest, limit)
        stays = keepers == np.arange(len(live))
        coefficients = np.zeros((len(layer) - stays.sum(), stays.sum()))
        coefficients[np.arange((~stays).sum()), (stays.cumsum() - 1)[keepers[~stays]]] = factors[~stays]
        return Plan(live[stays], np.concatenate([live[~stays], silent]), coefficients, self.centred)

    def _factors(self, gram: Floats, keepers: Any, units: Any) -> Any:
        sign = np.where(self.opposite & (gram[keepers, units] < 0), -1, 1)
        return sign * np.sqrt(gram[units, units].clip(0) / gram[keepers, keepers].clip(1e-300))


class Grouped(_ByAngle):
    """The slides' search. At an angle, the pairs within it are linked and each connected group is merged.

    It takes the largest angle on a half-degree grid up to 45 degrees whose total error is within the limit,
    and links no more pairs once the layer is as narrow as it may get.
    """

    def _merge(
        self, gram: Floats, products: Floats, cosines: Floats, widest: float, limit: Limit
    ) -> tuple[Indices, Floats]:
        # The groups at every angle are the cuts of one single-linkage tree.
        angles = np.degrees(np.arccos(scipy.spatial.distance.squareform(cosines, checks=False).clip(-1, 1)))
        tree, units = scipy.cluster.hierarchy.linkage(angles, "single"), np.arange(len(gram))
        grid = _GRID[widest >= _GRID] if self.angle is None else np.array([widest])
        mixed, tried = products @ gram, 0
        for angle in grid[::-1]:
            groups = self._groups(tree, angle, limit.fewest)
            if groups.max() + 1 == tried:
                continue
            tried, order = groups.max() + 1, np.lexsort((-gram.diagonal(), groups))
            kept = order[np.searchsorted(groups[order], np.arange(tried))]
            factors = self._factors(gram, kept[groups], units)
            members = scipy.sparse.csr_array((factors, (groups, units)))
            merged = np.vdot(members @ (members @ products).T, gram[np.ix_(kept, kept)])
            if mixed.trace() - 2 * factors @ mixed[units, kept[groups]] + merged <= limit.error:
                return kept[groups], factors
        return units, np.ones(len(units))

    @staticmethod
    def _groups(tree: Floats, angle: float, fewest: int) -> Indices:
        """Labels from 0. The tree is cut after a count of links, so that ties cannot take it under `fewest`."""
        links = min(int(np.searchsorted(tree[:, 2], angle, side="right")), len(tree) + 1 - fewest)
        ranked = np.column_stack([tree[:, :2], np.arange(1.0, len(tree) + 1), tree[:, 3]])
        return scipy.cluster.hierarchy.fcluster(ranked, links, "distance") - 1


class Pairwise(_ByAngle):
    """The exact variant: merges the most similar pair of remaining units, again and again, until the limit."""

    def _merge(
        self, gram: Floats, products: Floats, cosines: Floats, widest: float, limit: Limit
    ) -> tuple[Indices, Floats]:
        np.fill_diagonal(cosines, -np.inf)
        units, nearest = np.arange(len(gram)), cosines.argmax(axis=1)
        keepers, factors, error = units.copy(), np.ones(len(gram)), 0.0
        # Row j of `products` holds j's present outgoing weights times every unit's first ones.
        for _ in range(len(gram) - limit.fewest):
            first = int(np.where(keepers == units, cosines[units, nearest], -np.inf).argmax())
            i, j = sorted((first, int(nearest[first])), key=lambda unit: (-gram[unit, unit], unit))
            if math.degrees(math.acos(min(1, max(-1, cosines[i, j])))) > widest:
                break
            factor, members = float(self._factors(gram, i, j)), keepers == j
            residual = factor * gram[i] - gram[j]
            error += 2 * products[j] @ (factors * residual[keepers] - residual)
            error += (products[j, members] @ factors[members]) * (factor * residual[i] - residual[j])
            if error > limit.error:
                break
            products[i] += factor * products[j]
            keepers[members], factors[members], cosines[:, j] = i, factor * factors[members], -np.inf
            stale = np.flatnonzero((nearest == j) & (keepers == units))
            nearest[stale] = cosines[stale].argmax(axis=1)
        return keepers, factors
