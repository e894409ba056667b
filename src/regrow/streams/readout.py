"""The view of a linear readout that learns from normalised features."""

import copy
from functools import cached_property, reduce

import torch
from torch import Tensor

from regrow.ops import traces
from regrow.ops.batch import FORMS
from regrow.ops.features import Descent
from regrow.views import Term, View
from regrow.views.units import Signals


class ReadoutView(View):
    """One layer with one output, whose weights change at every step. The loss is the squared error."""

    def __init__(self, seeds: tuple[int, ...], start: int, descent: Descent, weights: Tensor) -> None:
        self.seeds, self.start, self.stop = seeds, start, start + descent.errors.shape[1]
        self.descent, self._weights, self._size = descent, weights, weights.shape[1]
        self.shapes = [(1, self._size)]
        self._errors = descent.errors
        self.signals = Signals(descent.z[:, :, None, : self._size], descent.z)

    @property
    def weights(self) -> Tensor:
        return self._weights

    @property
    def mask(self) -> Tensor:
        return torch.ones_like(self._weights, dtype=torch.bool)

    def inputs(self, layer: int) -> Tensor:
        return self.descent.z[..., : self._size]

    def output_gradients(self, layer: int) -> Tensor:
        return -2 * self._errors[..., None]

    def layer_weights(self, layer: int) -> Tensor:
        return self._path[:, :, None]

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        steps = slice(first, first + dropped.shape[1])
        weights, inputs = (part[:, steps].gather(2, dropped.flatten(2).long()) for part in (self._path, self.inputs(0)))
        return (weights * inputs).view(dropped.shape).sum(dim=3).abs()

    def against_unpruned(self) -> View:
        """A readout that learns is its own unpruned network."""
        view = copy.copy(self)
        view._errors = torch.zeros_like(self._errors)
        return view

    def trace_sum(self, decay: float, *terms: Term) -> Tensor:
        match terms:
            case [Term("contribution", "abs", 1)]:
                return self.descent.contribution_sum(torch.ones_like(self._errors), decay)[:, : self._size]
            case [Term("loss_change", "abs", 1)]:
                return self.descent.contribution_sum(2 * self._errors.abs(), decay)[:, : self._size]
        contributions = self._path * self.inputs(0)
        values = reduce(torch.Tensor.add_, (self._values(term, contributions) for term in terms))
        traces.running(total := traces.zeros(*self.mask.shape, device=self.device), values, decay)
        return total

    def ablation_sum(self, decay: float) -> Tensor:
        return self.trace_sum(decay, Term("contribution", "abs"))  # The readout is linear.

    def _values(self, term: Term, contributions: Tensor) -> Tensor:
        """[S, N, W] at each step. With one output, every quantity is the contribution times a number."""
        errors = self._errors[..., None]
        if term.quantity == "loss_change":
            contributions = 2 * errors * contributions
        elif term.quantity == "output_change" and term.form == "plain":
            contributions = contributions.where(errors > 0, -contributions)
        values = FORMS[term.form](contributions)
        return values if term.coefficient == 1 and term.quantity == "loss_change" else term.coefficient * values

    @cached_property
    def _path(self) -> Tensor:
        return self.descent.weights()[..., : self._size]
