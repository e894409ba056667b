"""Runs a model on the side, without disturbing its training."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module's own mode, and the random state, are put back."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), forked_rng(next(model.parameters()).device):
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def unfused_attention() -> Iterator[None]:
    """In evaluation, a Transformer may take a fused path, or nested tensors, and bypass its Linear layers."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@contextmanager
def swapped(values: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Each pair's first tensor holds the second's values for a while. Any live autograd graph stays valid."""
    pairs = list(values)
    own = [tensor.data for tensor, _ in pairs]
    try:
        for tensor, value in pairs:
            tensor.data = value.detach().to(tensor)
        yield
    finally:
        for (tensor, _), value in zip(pairs, own, strict=True):
            tensor.data = value


@contextmanager
def unfrozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
