"""Runs a model on the side, without disturbing its training."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from regrow.errors import InputError
from regrow.models.pretrained import is_pretrained

Forward = Callable[[Any, Any], object]
Passes = Iterable[Callable[[], object]]
"""Each runs one batch, and returns its loss if there is one."""


def call_on_inputs(model: nn.Module, batch: Any) -> object:
    """A batch is the inputs, or a sequence that starts with them. A Hugging Face model also takes a dict."""
    if is_pretrained(getattr(model, "_orig_mod", model)):
        return _call_pretrained(model, batch)
    if isinstance(batch, Mapping):
        raise InputError("A batch is a dict. Say how to run it: forward=lambda model, batch: model(batch['x']).")
    return model(batch[0] if isinstance(batch, Sequence) else batch)


def _call_pretrained(model: nn.Module, batch: Any) -> object:
    if isinstance(batch, Mapping):
        if not any(isinstance(value, Tensor) for value in batch.values()):
            raise InputError("A batch holds no tensor. Call the tokenizer with return_tensors='pt', padding=True.")
        return model(**batch)
    inputs, *others = batch if isinstance(batch, Sequence) else [batch]
    for other in others:
        if isinstance(other, Tensor) and other.shape == inputs.shape and ((other == 0) | (other == 1)).all():
            raise InputError("A batch seems to hold a mask. Pass dicts, with the keys input_ids and attention_mask.")
    return model(inputs)


def on_device(batch: Any, device: torch.device) -> Any:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    if all(
        leaf.device == device if isinstance(leaf, Tensor) else isinstance(leaf, int | float | str) for leaf in leaves
    ):
        return batch
    from lightning.fabric.utilities import move_data_to_device  # It takes seconds, and memory, to load.

    return move_data_to_device(batch, device)


def tensor_leaves(tree: Any) -> list[Tensor]:
    return [tree] if isinstance(tree, Tensor) else [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def floating(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tensor_leaves(tree) if leaf.is_floating_point()]


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module's own mode, and the random state, are put back."""
    modes, caches = {module: module.training for module in model.modules()}, torch.is_autocast_cache_enabled()
    try:
        torch.clear_autocast_cache()  # Its copies of the weights would miss any change to them.
        torch.set_autocast_cache_enabled(False)
        with torch.no_grad(), forked_rng(next(model.parameters()).device):
            model.eval()
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)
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
def calibrating(model: nn.Module) -> Iterator[None]:
    """Evaluation in which hooks hear every layer, and gradients can still be switched on."""
    with torch.inference_mode(False), evaluating(model), unfused_attention(), torch.compiler.set_stance("force_eager"):
        yield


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
