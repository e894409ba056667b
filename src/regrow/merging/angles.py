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
    """The unit i of larger norm stays, and gains norm(h_j) / norm(h_i) times the outgoing weights of j."""

    def __init__(
        self, angle: float | None = None, opposite: bool = False, centred: bool = False, **limits: Any
    ) -> None:
        super().__init__(**limits)
        self.angle = None if angle is None else positive("angle", angle, zero=True)
        self.opposite, self.centred = flag("opposite", opposite), flag("centred", centred)
        if self.angle is not None and (self.angle > 180 or self.widths):
            raise InputError("angle must be at most 180 degrees, and cannot be combined with widths.")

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
        gram = layer.moments(self.centred)
        silent = np.flatnonzero(gram.diagonal() <= 0)[: len(layer) - limit.fewest]
        live = np.setdiff1d(np.arange(len(layer)), silent)
        gram, products = gram[np.ix_(live, live)], layer.products[np.ix_(live, live)]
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
        angle: Fixes the threshold, in degrees up to 180, in place of the search and its limit. Not with `widths`.
        opposite: Also merges units of opposite direction, with a negative factor.
        centred: Measures angles about the means, which the next bias then takes over. With `opposite` too,
            a sigmoid unit h merges with 1 - h.
        **limits: `budget`, `epsilon`, `widths` and `keep`, as for `Merger`. With `widths`, angles go up to 180.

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
        # With y the next layer's input before the merge and y' after it, the error is y.y - 2 y.y' + y'.y'.
        overlaps = products @ gram  # [j, k] is the mean of y . (w_j * h_k).
        square_before, last_count = overlaps.trace(), 0
        for angle in grid[::-1]:
            groups = self._groups(tree, angle, limit.fewest)
            if (count := groups.max() + 1) == last_count:
                continue
            last_count = count
            largest_first = np.lexsort((-gram.diagonal(), groups))
            group_starts = np.searchsorted(groups[largest_first], np.arange(count))
            kept = largest_first[group_starts]
            keepers = kept[groups]
            factors = self._factors(gram, keepers, units)
            members = scipy.sparse.csr_array((factors, (groups, units)))
            merged_products = members @ (members @ products).T
            square_after = np.vdot(merged_products, gram[np.ix_(kept, kept)])
            cross_term = 2 * factors @ overlaps[units, keepers]
            if square_before - cross_term + square_after <= limit.error:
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


class Pairwise(_ByAngle):
    """BCAP's exact variant (Brantley 2016): merges the most similar pair of remaining units, again and again.

    Of the two, the unit i of larger norm stays, with outgoing weights `w_i + norm(h_j) / norm(h_i) * w_j`. It stops
    at the limit, or when no pair is within 45 degrees. It differs from the source as `Grouped` does.

    Args:
        angle: Fixes the threshold, in degrees up to 180, in place of the error limit. Not with `widths`.
        opposite: Also merges units of opposite direction, with a negative factor.
        centred: Measures angles about the means, which the next bias then takes over. With `opposite` too,
            a sigmoid unit h merges with 1 - h.
        **limits: `budget`, `epsilon`, `widths` and `keep`, as for `Merger`. With `widths`, angles go up to 180.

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
