"""Stands between a method and anyone's model, as a streaming task does for its own networks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from regrow.errors import InputError
from regrow.models.layers import Weight
from regrow.models.recorder import Recorder
from regrow.models.surgery import moments
from regrow.ops import selection
from regrow.views.hooked import HookedView
from regrow.views.units import State, Units


class HookedModel:
    """The model keeps its own Parameters, in which pruned weights are plain zeros.

    `state` belongs to the Callback, and holds the seed, the count of optimizer steps, and the mask.
    """

    view: HookedView

    def __init__(
        self, model: nn.Module, weights: Sequence[Weight], optimizers: Sequence[Optimizer], state: State
    ) -> None:
        self.model, self.weights, self.optimizers, self.state = model, weights, optimizers, state
        self.shapes = [weight.shape for weight in weights]
        self._sizes = [weight.parameter.numel() for weight in weights]
        self.units: list[Units] = []
        self._others: list[Weight] = []
        self.seen: set[int] = set()
        self.asked: set[int] = set()
        device = weights[0].parameter.device
        state["mask"] = state.get("mask", torch.ones(1, sum(self._sizes), dtype=torch.bool)).to(device)
        if self.mask.shape[1] != sum(self._sizes):
            raise InputError("This Callback's state is from other layers than the model has now. Use a new Callback.")
        self.seeds, self.position = (int(state["seed"]),), int(state["position"])
        self.view = HookedView(self, self.position)
        self._mask_changed()

    @property
    def mask(self) -> Tensor:
        return self.state["mask"]

    @cached_property
    def remaining(self) -> Tensor:
        return selection.positions(self.mask)

    @cached_property
    def recorder(self) -> Recorder:
        """Made on first use, so that a criterion with no trace costs no hooks."""
        return Recorder(self.model, [*self.weights, *self._others])

    def also_record(self, weight: Weight) -> int:
        """Returns its place among the recorder's calls."""
        self._others.append(weight)
        return len(self.weights) + len(self._others) - 1

    def finish_step(self) -> None:
        self.position += 1
        self.state["position"] = torch.tensor(self.position)

    def detach(self) -> None:
        if recorder := self.__dict__.pop("recorder", None):
            recorder.detach()

    def unobservable(self, layer: int) -> InputError:
        return InputError(
            f"This criterion cannot observe {self.weights[layer].name}: it is not used by calling a Linear or Conv "
            "layer alone, as with attention's projections, a weight tied to an embedding, or a layer that never ran. "
            "Leave it out of `layers`, or use Magnitude or Dropout."
        )

    def require_all_seen(self) -> None:
        if never := self.asked - self.seen:
            raise self.unobservable(min(never))

    def shaped(self, flat: Tensor) -> list[Tensor]:
        """Views of `flat` [1, W] in the shapes of the parameters."""
        return [
            part.view(weight.parameter.shape)
            for part, weight in zip(flat[0].split(self._sizes), self.weights, strict=True)
        ]

    def batch_gradient(self) -> Tensor:
        """[1, W], pruned weights included."""
        parameters = [weight.parameter for weight in self.weights]
        return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])[None]

    @torch.no_grad()
    def hold(self, gradients: bool = False) -> None:
        """Zeroes the pruned weights, or their gradients."""
        for parameter, factors in self._factors:
            if (tensor := parameter.grad if gradients else parameter) is not None:
                tensor.mul_(factors)

    def remove_weights(self, positions: Tensor) -> None:
        self._set(positions, False)

    def restore_weights(self, positions: Tensor) -> None:
        """They come back at 0."""
        self._set(positions, True)

    @contextmanager
    def without(self, positions: Tensor) -> Iterator[None]:
        """Drops weights for a while. Writing through `data` leaves any live autograd graph valid."""
        ordered, starts = positions.sort().values, [0, *accumulate(self._sizes)]
        bounds = torch.searchsorted(ordered, ordered.new_tensor(starts)).tolist()
        saved = []
        for weight, start, low, high in zip(self.weights, starts, bounds, bounds[1:], strict=False):
            if high > low:
                data, local = weight.parameter.data, ordered[low:high] - start
                saved.append((data, local, values := data.take(local)))
                data.put_(local, torch.zeros_like(values))
        try:
            yield
        finally:
            for data, local, values in saved:
                data.put_(local, values)

    def _set(self, positions: Tensor, present: bool) -> None:
        self.mask.scatter_(1, positions, present)
        changed = torch.zeros_like(self.mask).scatter_(1, positions, True)
        for weight, part in zip(self.weights, self.shaped(changed), strict=True):
            for moment in moments(weight.parameter, self.optimizers):
                moment.masked_fill_(part, 0)
        self._mask_changed()

    def _mask_changed(self) -> None:
        self.__dict__.pop("remaining", None)
        pairs = zip((weight.parameter for weight in self.weights), self.shaped(self.mask), strict=True)
        # To multiply by floats is several times faster than to fill by a mask.
        self._factors = [(p, torch.empty_like(p).copy_(part)) for p, part in pairs if not part.all()]
        self.hold()
