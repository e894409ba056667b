"""Gives new weights the optimizer state of weights that have taken no step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

Entries = Callable[[Tensor], tuple[Tensor, Tensor]]
"""For a tensor in the parameter's shape: a view of it, and a mask of the entries that are new."""


@contextmanager
def restarting(parameter: Tensor, optimizers: Sequence[Optimizer], entries: Entries) -> Iterator[None]:
    """Wraps the change of some entries. Their moments become 0, and Rprop's step size the learning rate.

    State that is a copy of the weights, such as Lookahead's slow ones, gets the new values.
    """
    copies = []
    for optimizer in optimizers:
        for name, state in optimizer.state.get(parameter, {}).items():
            if not (isinstance(state, Tensor) and state.shape == parameter.shape):
                continue
            view, new = entries(state)
            if name not in _MOMENTS and torch.dist(state.to(parameter), parameter) < 0.5 * parameter.norm():
                copies.append(state)
            elif name == "step_size":
                groups = optimizer.param_groups
                view[new] = next(group["lr"] for group in groups if any(p is parameter for p in group["params"]))
            else:
                view.masked_fill_(new.to(view.device).view(*new.shape, *[1] * (view.dim() - new.dim())), 0)
    yield
    for state in copies:
        view, new = entries(state)
        view[new] = entries(parameter.detach())[0][new].to(view)


_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
