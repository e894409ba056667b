"""Scores a unit by how badly the others would stand in for it."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from regrow.criteria.units import UnitCriterion
from regrow.errors import fraction
from regrow.estimators import AllPairs
from regrow.ops import regression, traces
from regrow.views import Needs, Units
from regrow.views.state import State


class Refit(UnitCriterion):
    """Removes the units that the others can best replace, and hands their weights over by least squares.

    With a trace G of the activations' products, unit i costs |w_i|^2 / inv(G)_ii. Units are picked one after
    another, so that two copies do not both go. This is the step of Optimal Brain Surgeon (Hassibi and Stork, 1993)
    for whole units. Time and memory are quadratic in d, and an event is cubic.

    Args:
        decay: Of the trace G.
        ridge: Added to G's diagonal, as a share of it or, if that is more, of its mean. It keeps the weights that
            are handed over small.

    Example:
        >>> train(model, GenerateAndTest(Refit(decay=0.9), every=10, share=0.25))["regrow/replaced"]
        8
    """

    version = 2
    needs = Needs.INPUTS

    def __init__(self, decay: float = 0.999, ridge: float = 1e-3) -> None:
        super().__init__(decay)
        self.ridge, self._products = fraction("ridge", ridge), AllPairs(decay)

    def initial(self, units: Units, device: torch.device) -> State:
        self._products.check(units)
        return self._products.initial(units, device) | units.zeros(device, "mean", "mass")

    def observe(self, state: State, units: Units) -> None:
        signals = units.activations()
        steps = signals.values.shape[1]
        self._products.observe(state, signals, steps)
        traces.advance_mass(state["mass"], self.decay, steps)
        if self._centred(units):
            traces.follow(state["mean"], signals.means, self.decay)

    def utility(self, state: State, units: Units, eligible: Tensor, count: int) -> Tensor:
        """The order in which units would go. It leaves inv(G) in the state until `renew`, for `hand_over`."""
        precisions = self._precisions(state, units)
        state["precisions"] = torch.from_numpy(precisions)
        outgoing = torch.cat([consumer.weights.transpose(1, 2).flatten(2) for consumer in units.consumers()], dim=2)
        scaled = (outgoing.cpu().nan_to_num(0, 0, 0) / state["mass"].cpu().double().sqrt()[..., None]).numpy()
        if count == 1:
            costs = np.einsum("sij,sij->si", scaled, scaled) / precisions.diagonal(axis1=1, axis2=2)
            return torch.from_numpy(costs).to(state["mass"])
        ranks = np.full(eligible.shape, float(count), np.float32)
        for own, precision, w, allowed in zip(ranks, precisions, scaled, eligible.cpu().numpy(), strict=True):
            order = regression.eliminations(precision, w @ w.T, allowed)
            for rank, (unit, _) in enumerate(itertools.islice(order, count)):
                own[unit] = rank
        return torch.from_numpy(ranks).to(eligible.device)

    def hand_over(self, state: State, units: Units, chosen: Tensor) -> None:
        means, going = (state["mean"] / state["mass"]).cpu().numpy(), chosen.cpu().numpy()
        constants, factors = np.zeros_like(means), []
        precisions = state["precisions"].numpy() if "precisions" in state else self._precisions(state, units)
        for precision, removed, mean, constant in zip(precisions, going, means, constants, strict=True):
            factors.append(regression.stand_ins(precision, removed))
            constant[removed] = mean[removed] - factors[-1] @ mean
        for weights, _ in units.consumers():
            rows = weights.transpose(1, 2)
            handed = np.split(
                rows[chosen.to(rows.device)].flatten(1).cpu().double().numpy(), going.sum(1).cumsum()[:-1]
            )
            gains = np.stack([np.dot(own.T, lost) for own, lost in zip(factors, handed, strict=True)])
            rows.add_(torch.from_numpy(gains).view(rows.shape).to(rows))
        units.add_to_biases(torch.from_numpy(constants).float())

    def forget(self, state: State, chosen: Tensor) -> None:
        super().forget(state, chosen)
        self._products.forget(state, chosen)

    def renew(self, state: State, units: Units, chosen: Tensor, utility: Tensor) -> None:
        means = (state["mean"] / state["mass"]).nan_to_num_(0)[:, None]
        before = state.pop("before", means)
        state.pop("precisions", None)
        self.forget(state, chosen)
        if self._centred(units):
            state["before"] = torch.where(chosen[..., None], means, before)

    @staticmethod
    def _centred(units: Units) -> bool:
        return all(consumer.bias is not None for consumer in units.consumers())

    def _precisions(self, state: State, units: Units) -> regression.Floats:
        """[S, d, d]: inv(G)."""
        return np.stack([regression.inverse(own, self.ridge) for own in self._moments(state, units)])

    def _moments(self, state: State, units: Units) -> Iterator[regression.Floats]:
        """[d, d] for each seed."""
        names = ("r", "mass", "mean", "before") if self._centred(units) else ("r",)
        fields = (state[name].cpu().double().numpy() for name in names if name in state)
        for products, *centring in zip(*fields, strict=True):
            with np.errstate(all="ignore"):
                moments = products - _centres(*centring) if centring else products.copy()
            moments[~np.isfinite(moments)] = 0
            # A unit that has been nearly silent may wake up, and must not have been handed huge weights.
            variances = np.einsum("ii->i", moments)
            variances += self.ridge * np.maximum(variances.sum() / len(variances) - variances, 0)
            yield moments


def _centres(
    mass: regression.Floats, total: regression.Floats, before: regression.Floats | None = None
) -> regression.Floats:
    """[d, d]: the means' part in the products. A young unit counts as having sat at its mean before it was born.

    A pair is centred by the older unit's mean over the younger's life, or the result could be indefinite. That
    follows from `before`, in which row i has each unit's mean when unit i was born.
    """
    mean, head_start = total / mass, mass - mass[:, None]
    centres = (total - head_start * (mean if before is None else before)) * mean[:, None]
    return np.where(head_start >= 0, centres, centres.T)
