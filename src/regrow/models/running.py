"""Runs a model on the side, without disturbing its training."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn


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
