"""Runs a forward pass again, with the same dropout draws, and leaves no trace in the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from regrow.models.running import floating, forked_rng, swapped, tensor_leaves


class Recording:
    """A call as it begins. `output` is then all its floating-point outputs in one vector, if it has any."""

    def __init__(self, network: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._network, self._call = network, (arguments, keywords)
        self._device = device = next(network.parameters()).device
        # A loop may fill the same tensors with its next batch before the step ends.
        tensors = [*network.buffers(), *(leaf for leaf in tensor_leaves(self._call) if not leaf.requires_grad)]
        self._values = [(tensor, tensor.clone()) for tensor in tensors]
        self._autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        self._cpu_draws = torch.get_rng_state()
        self._draws = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        self.output: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for _, value in self._values) + (0 if self.output is None else self.output.nbytes)

    def keep(self, output: Any) -> None:
        flat = _flat(output)
        self.output = flat.detach() if flat.numel() else None

    def replay(self) -> Tensor:
        device, (arguments, keywords) = self._device, self._call
        autocast = torch.autocast(device.type, self._autocast, self._autocast is not None, cache_enabled=False)
        with forked_rng(device), autocast, swapped((tensor, value.clone()) for tensor, value in self._values):
            torch.set_rng_state(self._cpu_draws)
            if self._draws is not None:
                torch.get_device_module(device).set_rng_state(self._draws, device)
            return _flat(self._network(*arguments, **keywords))


@contextmanager
def without(weights: Sequence[Tensor], positions: Tensor) -> Iterator[None]:
    """Drops entries of the joined weights for a while. To give their `data` leaves any live autograd graph valid."""
    ordered, starts = positions.sort().values, [0, *accumulate(weight.numel() for weight in weights)]
    bounds = torch.searchsorted(ordered, ordered.new_tensor(starts)).tolist()
    saved = []
    for weight, start, low, high in zip(weights, starts, bounds, bounds[1:], strict=False):
        if high > low:
            local, flat = ordered[low:high] - start, weight.is_contiguous()
            data, index = (weight.view(-1), (local,)) if flat else (weight, torch.unravel_index(local, weight.shape))
            saved.append((data, index, data[index]))
            data[index] = 0
    try:
        yield
    finally:
        for data, index, values in saved:
            data[index] = values


def _flat(output: Any) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in floating(output)] or [torch.empty(0)])
