"""Scores a unit by how badly the others would stand in for it."""

import itertools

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
            traces.running(state["mean"], signals.means, self.decay)

    def utility(self, state: State, units: Units, eligible: Tensor, count: int) -> Tensor:
        """The order in which units would go; the rest score `count`."""
        outgoing = torch.cat([consumer.weights.transpose(1, 2).flatten(2) for consumer in units.consumers()], dim=2)
        outgoing = outgoing.cpu().double().nan_to_num(0, 0, 0) / state["mass"].cpu().sqrt()[..., None]
        ranks = np.full(eligible.shape, float(count), np.float32)
        for own, moments, w, allowed in zip(
            ranks, self._moments(state, units), outgoing.numpy(), eligible.cpu().numpy(), strict=True
        ):
            order = regression.eliminations(regression.inverse(moments, self.ridge), w @ w.T, allowed)
            for rank, (unit, _) in enumerate(itertools.islice(order, count)):
                own[unit] = rank
        return torch.from_numpy(ranks).to(eligible.device)

    def hand_over(self, state: State, units: Units, chosen: Tensor) -> None:
        means = (state["mean"] / state["mass"]).cpu().numpy()
        constants = np.zeros_like(means)
        for seed, (moments, going) in enumerate(zip(self._moments(state, units), chosen.cpu().numpy(), strict=True)):
            kept, removed = np.flatnonzero(~going), np.flatnonzero(going)
            coefficients = np.zeros((len(removed), units.count))
            coefficients[:, kept] = regression.regress(moments, kept, removed, self.ridge)
            constants[seed, removed] = means[seed, removed] - coefficients @ means[seed]
            for weights, _ in units.consumers():
                gain = np.einsum("ork,rj->ojk", weights[seed][:, removed].cpu().double().numpy(), coefficients)
                weights[seed].add_(torch.from_numpy(gain).to(weights))
        units.add_to_biases(torch.from_numpy(constants).float())

    def forget(self, state: State, chosen: Tensor) -> None:
        super().forget(state, chosen)
        self._products.forget(state, chosen)

    def renew(self, state: State, units: Units, chosen: Tensor, utility: Tensor) -> None:
        means = (state["mean"] / state["mass"]).nan_to_num_(0)[:, None]
        before = state.pop("before", means)
        self.forget(state, chosen)
        if self._centred(units):
            state["before"] = torch.where(chosen[..., None], means, before)

    @staticmethod
    def _centred(units: Units) -> bool:
        return all(consumer.bias is not None for consumer in units.consumers())

    def _moments(self, state: State, units: Units) -> regression.Floats:
        """[S, d, d]. A young unit counts as having sat at its mean before it was born.

        A pair is centred by the older unit's mean over the younger's life, or the result could be indefinite. That
        follows from `before`, in which row i has each unit's mean when unit i was born.
        """
        products, mass, total = (state[name].cpu().numpy().astype(float) for name in ("r", "mass", "mean"))
        with np.errstate(all="ignore"):
            if self._centred(units):
                mean, shared = total / mass, np.minimum(mass[:, None], mass[..., None])
                products -= shared * mean[:, None] * mean[..., None]
                if "before" in state:
                    drift = (mass[:, None] - shared) * (mean[:, None] - state["before"].cpu().numpy()) * mean[..., None]
                    products -= drift + drift.mT
            products[~np.isfinite(products)] = 0
        # A unit that has been nearly silent may wake up, and must not have been handed huge weights.
        variances = np.einsum("sii->si", products)
        variances += self.ridge * (variances.mean(axis=1, keepdims=True) - variances).clip(0)
        return products
