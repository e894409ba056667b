"""Turns a pruned model into a plain, smaller one."""

import copy
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, fx, nn

from regrow.errors import InputError
from regrow.models.coupling import Coupling, survey
from regrow.models.layers import Layer
from regrow.models.perceptron import DropConnect, QuickDropout
from regrow.models.running import unfused_attention
from regrow.models.surgery import by_unit, keep_units
from regrow.models.taps import Tap


@torch.no_grad()
def export(model: nn.Module, *example: Any) -> nn.Module:
    """A copy for inference, without dead units, that holds nothing of this package.

    A unit is dead if no weight leaves it, or if none enters it and the next bias can take over its constant.

    Args:
        model: Any torch model. A LightningModule comes back as a `torch.fx.GraphModule`.
        *example: Arguments for one call of the model.

    Example:
        >>> model[0].weight.data[:3], model[2].weight.data[:, -2:] = 0, 0
        >>> inputs = torch.randn(4, 8)
        >>> small = export(model, inputs)
        >>> small[0].out_features, torch.allclose(small(inputs), model(inputs), atol=1e-5)
        (11, True)
    """
    model = copy.deepcopy(getattr(model, "_orig_mod", model)).eval()
    for module in list(model.modules()):
        Tap.strip(module)
        for name, child in module.named_children():
            setattr(module, name, getattr(child, "_orig_mod", child))
        if type(module) in (DropConnect, QuickDropout):
            module.__class__ = type(module).__bases__[0]
    model.zero_grad()
    coupled = [found for found in survey(model).values() if isinstance(found, Coupling)]
    while _remove_dead_units(model, coupled, example):
        pass
    if isinstance(model, LightningModule):
        try:
            return fx.symbolic_trace(model).eval()
        except Exception as error:
            raise InputError(
                f"torch.fx cannot trace {type(model).__name__} ({error}). Export its network instead."
            ) from error
    return model


def _remove_dead_units(model: nn.Module, coupled: list[Coupling], example: tuple[Any, ...]) -> bool:
    """One sweep. Removing units can leave others dead."""
    for coupling in coupled:
        _absorb_constants(model, coupling, example)
    removed = False
    for coupling in coupled:
        has_outgoing = [
            by_unit(layer.weight, coupling.count).transpose(0, 1).flatten(1).any(1) for layer in coupling.consumers
        ]
        alive = torch.stack(has_outgoing).any(dim=0)
        alive[0] |= ~alive.any()  # A layer needs one unit.
        if not alive.all():
            keep_units(coupling, alive.nonzero()[:, 0])
            removed = True
    return removed


def _absorb_constants(model: nn.Module, coupling: Coupling, example: tuple[Any, ...]) -> None:
    constant = ~coupling.producer.weight.flatten(1).any(dim=1)
    if not constant.any():
        return

    def absorb(layer: Layer, arguments: tuple[Tensor, ...]) -> None:
        units = arguments[0].movedim(-1 if isinstance(layer, nn.Linear) else 1, 0).reshape(coupling.count, -1)
        values = units[:, 0]
        # A convolution's zero padding would make a constant channel's effect differ at the borders.
        padded = (
            not isinstance(layer, nn.Linear)
            and layer.padding_mode == "zeros"
            and any(layer._reversed_padding_repeated_twice)
        )
        movable = constant & (units == values[:, None]).all(dim=1) & ((values == 0) | (not padded))
        columns = by_unit(layer.weight, coupling.count)
        if (shift := columns[:, movable].flatten(2).sum(dim=2) @ values[movable]).any():
            layer.bias = nn.Parameter(shift if layer.bias is None else layer.bias + shift)
        columns[:, movable] = 0

    handles = [layer.register_forward_pre_hook(absorb) for layer in coupling.consumers]
    with unfused_attention():
        model(*example)
    for handle in handles:
        handle.remove()
