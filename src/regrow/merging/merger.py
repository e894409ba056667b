"""What all ways of merging share: the layer as they see it, their plan, and when they stop."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from regrow.errors import InputError, fraction, one_of, positive
from regrow.errors import widths as checked_widths
from regrow.ops.regression import Floats, Indices


@dataclass
class Hidden:
    """A layer's units, as n columns of the next layer's inputs: their mean [n] and covariance [n, n], and their
    `outgoing` weights [o, n]. A unit has `block` consecutive columns, as a channel has one for each place in a kernel.
    """

    mean: Floats
    covariance: Floats
    outgoing: Floats
    has_bias: bool
    """Whether the next layer can take over a constant."""
    readings: Sequence[int] = (0,)
    """For each of a unit's columns, which input it is of. Only columns of one input can stand in for each other."""
    records: float = math.inf
    felt: Floats | None = None
    """`outgoing`, times a root of the sensitivity of the model's output to the next layer's."""

    def __len__(self) -> int:
        return len(self.mean) // self.block

    @property
    def block(self) -> int:
        return len(self.readings)

    @cached_property
    def products(self) -> Floats:
        return self.outgoing.T @ self.outgoing

    @cached_property
    def scale(self) -> float:
        """The total variance of the next layer's pre-activations."""
        return float(np.vdot(self.products, self.covariance))

    def columns(self, units: Indices) -> Indices:
        return (units[:, None] * self.block + np.arange(self.block)).ravel()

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
        moments = self.covariance if centred and self.has_bias else self.covariance + np.outer(self.mean, self.mean)
        inputs = np.tile(self.readings, len(self))
        return moments * (inputs[:, None] == inputs) if inputs.any() else moments


class Plan(NamedTuple):
    """Unit `removed[j]` is taken to be `coefficients[j] . h[kept]`, plus the rest of its mean if `centred`.

    `coefficients` may also be given for the units' columns, where they have several.
    """

    kept: Indices
    removed: Indices
    coefficients: Floats
    centred: bool

    def difference(self, layer: Hidden) -> tuple[Floats, Floats]:
        """What all the outgoing weights gain, and the next bias."""
        change, going = -layer.outgoing, layer.outgoing[:, layer.columns(self.removed)]
        if layer.block > 1 and self.coefficients.shape == (len(self.removed), len(self.kept)):
            by_place = going.reshape(len(going), len(self.removed), layer.block).mT
            gain = np.tensordot(by_place, self.coefficients, 1).mT.reshape(len(going), -1)
        else:
            gain = going @ self.coefficients
        change[:, layer.columns(self.kept)] = gain
        drift = change @ layer.mean
        return change, -drift if self.centred and layer.has_bias else np.zeros_like(drift)

    def changes(self, layer: Hidden) -> tuple[Floats, Floats, float]:
        """What to add to the kept units' outgoing weights and to the next bias, and the mean squared change."""
        change, shift = self.difference(layer)
        return change[:, layer.columns(self.kept)], shift, layer.error(change, shift)


class Limit(NamedTuple):
    error: float
    """The most that the next layer's pre-activation vector may change, as a mean square."""
    fewest: int
    forced: bool
    """Whether the layer must get down to `fewest` units."""


class Merger(ABC):
    """Chooses the units of a layer that go, and what stands in for them. Write `plan`.

    Its error E is the mean over records of the squared change in the next layer's pre-activation vector.
    It stops at a size, given by `share` or `widths`, or else at the first given of `epsilon` and `budget`.
    Brantley 2016 has `epsilon` alone, and no value.

    Args:
        budget: The most for E as a share of the pre-activations' variance. It holds on new data too: no more units go
            than pass a trial on a quarter of the examples, which the trial has not fitted.
        epsilon: The most for the MMSE of Brantley 2016, which is E on the fitted records over the layer's width.
        widths: One width for each merged layer.
        keep: A layer keeps at least this share of its first width, and two units. At 0 it may shrink to one.
            It does not hold against `widths`, or a `share` of the units.
        share: The share that is removed.
        of: What `share` is of. "units" are those of each merged layer. "parameters" and "multiply_adds" are the whole
            model's, and the layers then lose units where least squares finds that it changes the model's output least.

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
        self,
        budget: float = 1e-3,
        epsilon: float | None = None,
        widths: Sequence[int] | None = None,
        keep: float = 0.1,
        share: float | None = None,
        of: str = "units",
    ) -> None:
        self.budget, self.keep = positive("budget", budget, zero=True), fraction("keep", keep, zero=True, one=True)
        self.epsilon = None if epsilon is None else positive("epsilon", epsilon, zero=True)
        self.widths = None if widths is None else checked_widths("widths", widths)
        self.share = None if share is None else fraction("share", share, zero=True)
        self.of = one_of("of", of, ("units", "parameters", "multiply_adds"))
        if self.share is not None and (self.widths or self.epsilon is not None):
            raise InputError("share cannot be combined with widths or epsilon. Give one of them.")
        if self.share is None and of != "units":
            raise InputError(f"of={of} says what a share is of. Give share too.")

    @property
    def sized(self) -> bool:
        """Whether a size is what stops it."""
        return self.widths is not None or self.share is not None

    @property
    def budgeted(self) -> bool:
        """Whether `budget` is what stops it."""
        return not self.sized and self.epsilon is None

    @property
    def weighs(self) -> bool:
        """Whether `plan` looks at `Hidden.felt`."""
        return False

    @property
    def corrects(self) -> bool:
        """Whether each reader is then refitted, to make up for the merges before it."""
        return False

    def check(self, names: Sequence[str]) -> None:
        if self.widths and len(self.widths) != len(names):
            raise InputError(
                f"widths has {len(self.widths)} entries. Give one for each of: {', '.join(names)}. "
                "Or choose others, by `layers`."
            )

    def fewest(self, first_width: int) -> int:
        return max(2 if self.keep else 1, math.ceil(self.keep * first_width - 1e-9))

    def width(self, place: int, first_width: int) -> int:
        """That which `widths`, or a share of the units, asks of a layer."""
        return self.widths[place] if self.widths else max(1, first_width - round((self.share or 0) * first_width))

    def limit(self, layer: Hidden, place: int, first_width: int) -> Limit:
        if self.sized:
            return Limit(math.inf, min(self.width(place, first_width), len(layer)), True)
        error = self.budget * layer.scale if self.epsilon is None else self.epsilon * len(layer)
        free = 1e-12 * layer.scale  # Exact merges always pass.
        return Limit(error + free, min(self.fewest(first_width), len(layer)), False)

    def with_widths(self, widths: Sequence[int]) -> Self:
        other = copy.copy(self)
        other.widths, other.share, other.of = list(widths), None, "units"
        return other

    @abstractmethod
    def plan(self, layer: Hidden, limit: Limit) -> Plan: ...

    def follow(self, plan: Plan, layer: Hidden) -> Plan:
        """The plan for a running average of the network, which must keep the same units."""
        return plan
