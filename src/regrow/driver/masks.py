"""Keeps a model's pruned weights at zero. The model keeps its own Parameters, in which they are plain zeros."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from regrow.models.averages import Average
from regrow.models.optimizers import restarting
from regrow.models.running import unfrozen
from regrow.models.weights import Weight

_CHANCE = 1e-5
"""More than the share of exact zeros that a random draw or rounding leaves."""


class _Mask:
    def __init__(self, weight: Weight) -> None:
        self.weight, self.version, self.gradient_masked = weight, -1, False
        with unfrozen([weight.parameter]):  # After each backward pass, and so before any clipping.
            self.handle = weight.parameter.register_post_accumulate_grad_hook(self.mask_gradient)

    def set(self, remaining: Tensor) -> None:
        self.remaining, self.pruned = remaining, remaining.numel() - int(remaining.count_nonzero())
        # To multiply by floats is several times faster than to fill by a mask.
        self._factors = torch.empty_like(self.weight.parameter).copy_(remaining)

    @torch.no_grad()
    def apply(self) -> None:
        self.version = self.weight.parameter.mul_(self._factors)._version

    def mask_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce() * self._factors
        elif parameter.grad is not None:
            parameter.grad.data.mul_(self._factors)  # The recorder takes a new version for the loop's doing.
            self.gradient_masked = True


class Masks:
    """One for each parameter that has lost a weight, whichever method pruned it. `version` counts the changes."""

    def __init__(self, averages: Sequence[Average]) -> None:
        self._averages, self.version = averages, 0
        self._masks: dict[int, _Mask] = {}

    def remaining(self, weight: Weight) -> Tensor:
        """In the parameter's shape. It is never changed in place."""
        mask, parameter = self._masks.get(id(weight.parameter)), weight.parameter
        return mask.remaining if mask else torch.ones(parameter.shape, dtype=torch.bool, device=parameter.device)

    def pruned(self, weight: Weight) -> int:
        return mask.pruned if (mask := self._masks.get(id(weight.parameter))) else 0

    @torch.no_grad()
    def set(self, weight: Weight, remaining: Tensor, optimizers: Sequence[Optimizer]) -> None:
        """Weights that go or come lose their optimizer state."""
        if not (changed := remaining != self.remaining(weight)).any():
            return
        if id(weight.parameter) not in self._masks:
            self._masks[id(weight.parameter)] = _Mask(weight)
        self._masks[id(weight.parameter)].set(remaining)
        self.version += 1
        with restarting(weight.parameter, optimizers, lambda tensor: (tensor, changed)):
            self.apply([weight.parameter], averages=True)

    @torch.no_grad()
    def apply(self, parameters: Iterable[Tensor] | None = None, averages: bool = False) -> None:
        """An average of zeros stays zero, so averages need it only after a change."""
        for mask in self._among(parameters):
            mask.apply()
            for twin in (twin for average in self._averages if averages for twin in average.weight(mask.weight)):
                twin.masked_fill_(~mask.remaining.to(twin.device), 0)

    def apply_where_changed(self) -> None:
        """Mends weights that something other than an optimizer has written to."""
        for mask in self._masks.values():
            if mask.weight.parameter._version != mask.version:
                mask.apply()

    @torch.no_grad()
    def mask_assigned_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Those that a loop has set by hand, and no backward pass has masked."""
        for mask in self._among(parameters):
            if not mask.gradient_masked:
                mask.mask_gradient(mask.weight.parameter)
            mask.gradient_masked = False

    def detach(self) -> None:
        for mask in self._masks.values():
            mask.handle.remove()
        self._masks = {}

    def _among(self, parameters: Iterable[Tensor] | None) -> list[_Mask]:
        if parameters is None or not self._masks:
            return list(self._masks.values())
        return [self._masks[key] for key in map(id, parameters) if key in self._masks]


def earlier_pruning(weights: Sequence[Weight]) -> dict[Weight, Tensor]:
    """The masks that the weights' zeros show.

    A layer whose other weights are all equal, or that has no others, was initialised so: to zero, or to the identity.
    """
    found, zeros = {}, 0
    for weight in weights:
        values = weight.parameter.detach()
        if (count := values.numel() - int(values.count_nonzero())) and not _initialised(values[values != 0]):
            found[weight], zeros = values != 0, zeros + count
    return found if zeros > 1 + _CHANCE * sum(weight.parameter.numel() for weight in weights) else {}


def _initialised(others: Tensor) -> bool:
    return not len(others) or (len(others) > 1 and bool((others == others[0]).all()))
