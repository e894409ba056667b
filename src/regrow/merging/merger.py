"""What all ways of merging share: the layer as they see it, their plan, and when they stop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from regrow.errors import InputError, fraction, positive
from regrow.errors import widths as checked_widths
from regrow.ops.regression import Floats, Indices


@dataclass
class Hidden:
    """A layer of h units: their activations' mean [h] and covariance [h, h], and their `outgoing` weights [o, h]."""

    mean: Floats
    covariance: Floats
    outgoing: Floats
    has_bias: bool
    """Whether the next layer can take over a constant."""

    def __len__(self) -> int:
        return len(self.mean)

    @cached_property
    def products(self) -> Floats:
        return self.outgoing.T @ self.outgoing

    @cached_property
    def scale(self) -> float:
        """The total variance of the next layer's pre-activations."""
        return float(np.vdot(self.products, self.covariance))

    def on(self, mean: Floats, covariance: Floats) -> "Hidden":
        """The same layer on other records."""
        other = replace(self, mean=mean, covariance=covariance)
        other.products = self.products
        return other

    def error(self, change: Floats, shift: Floats) -> float:
        """The mean squared change in the next layer, if its weights gain `change` and its bias `shift`."""
        drift = change @ self.mean + shift
        return max(0.0, float(np.vdot(change @ self.covariance, change) + np.square(drift).sum()))

    def moments(self, centred: bool) -> Floats:
        return self.covariance if centred and self.has_bias else self.covariance + np.outer(self.mean, self.mean)


class Plan(NamedTuple):
    """Unit `removed[j]` is taken to be `coefficients[j] . h[kept]`, plus the rest of its mean if `centred`."""

    kept: Indices
    removed: Indices
    coefficients: Floats
    centred: bool

    def difference(self, layer: Hidden) -> tuple[Floats, Floats]:
        """What all the outgoing weights gain, and the next bias."""
        change = -layer.outgoing.copy()
        change[:, self.kept] = layer.outgoing[:, self.removed] @ self.coefficients
        drift = change @ layer.mean
        return change, -drift if self.centred and layer.has_bias else np.zeros_like(drift)

    def changes(self, layer: Hidden) -> tuple[Floats, Floats, float]:
        """What to add to the kept units' outgoing weights and to the next bias, and the mean squared change."""
        change, shift = self.difference(layer)
        return change[:, self.kept], shift, layer.error(change, shift)


class Limit(NamedTuple):
    error: float
    """The most that the next layer's pre-activation vector may change, as a mean square."""
    fewest: int
    forced: bool
    """Whether the layer must get down to `fewest` units."""


class Merger(ABC):
    """Chooses the units of a layer that go, and what stands in for them. Write `plan`.

    Its error E is the mean over records of the squared change in the next layer's pre-activation vector.
    It stops at the first given of `widths`, `epsilon` and `budget`. Brantley 2016 has `epsilon` alone, and no value.

    Args:
        budget: The most for E as a share of the pre-activations' variance. It holds on new data too: no more units go
            than pass a trial on a quarter of the examples, which the trial has not fitted.
        epsilon: The most for the MMSE of Brantley 2016, which is E on the fitted records over the layer's width.
        widths: One width for each merged layer.
        keep: Unless `widths` is given, a layer keeps at least this share of its first width, and two units.
            At 0 it may shrink to one.

    Example:
        >>> import numpy as np
        >>> from regrow.merging.merger import Plan
        >>> class Truncate(Merger):  # The last units go, and the next bias takes over their means.
        ...     def plan(self, layer, limit):
        ...         kept, removed = np.split(np.arange(len(layer)), [limit.fewest])
        ...         return Plan(kept, removed, np.zeros((len(removed), len(kept))), centred=True)
        >>> merge_units(model, loader, Truncate(widths=[12]))[0].after
        12
    """

    version = 1

    def __init__(
        self, budget: float = 1e-3, epsilon: float | None = None, widths: Sequence[int] | None = None, keep: float = 0.1
    ) -> None:
        self.budget, self.keep = positive("budget", budget, zero=True), fraction("keep", keep, zero=True, one=True)
        self.epsilon = None if epsilon is None else positive("epsilon", epsilon, zero=True)
        self.widths = None if widths is None else checked_widths("widths", widths)

    @property
    def budgeted(self) -> bool:
        """Whether `budget` is what stops it."""
        return self.widths is None and self.epsilon is None

    def check(self, names: Sequence[str]) -> None:
        if self.widths and len(self.widths) != len(names):
            raise InputError(f"widths has {len(self.widths)} entries. Give one for each of: {', '.join(names)}.")

    def limit(self, layer: Hidden, place: int, first_width: int) -> Limit:
        if self.widths:
            return Limit(math.inf, min(self.widths[place], len(layer)), True)
        error = self.budget * layer.scale if self.epsilon is None else self.epsilon * len(layer)
        fewest = max(2 if self.keep else 1, math.ceil(self.keep * first_width - 1e-9))
        return Limit(error + 1e-12 * layer.scale, min(fewest, len(layer)), False)  # Exact merges are always free.

    @abstractmethod
    def plan(self, layer: Hidden, limit: Limit) -> Plan: ...

    def follow(self, plan: Plan, layer: Hidden) -> Plan:
        """The plan for a running average of the network, which must keep the same units."""
        return plan
