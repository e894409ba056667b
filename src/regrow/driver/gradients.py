"""Listens to backward passes."""

from collections.abc import Callable

import torch
from torch import Tensor

NO_BACKWARD = -1


def backward_id() -> int:
    """Tells one backward pass from another, as `torch.autograd.graph.register_multi_grad_hook` does."""
    return torch._C._current_graph_task_id()


def on_gradient(tensor: Tensor, listener: Callable[[Tensor], None], may_copy: bool = True) -> Tensor:
    """Calls `listener` with the gradient of `tensor` as it is now. Returns the tensor to use in its place.

    The hook of a view is lost if an activation then works on it in place, so it goes on the base, or on a copy.
    """
    base, shape = tensor._base, tensor.shape
    if base is None:
        base = tensor
    elif not (base.grad_fn and base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()):
        base = tensor = tensor.clone() if may_copy else tensor
    base.register_hook(lambda gradient: None if gradient is None else listener(gradient.detach().reshape(shape)))
    return tensor
