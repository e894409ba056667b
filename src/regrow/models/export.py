"""Turns a pruned model into a plain, smaller one."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map_only

from regrow.errors import InputError, SettingWarning
from regrow.models import graphs
from regrow.models.coverage import listing
from regrow.models.listening import Heard, hearing
from regrow.models.perceptron import DropConnect, QuickDropout
from regrow.models.products import wiring_of
from regrow.models.running import unfused_attention
from regrow.models.surgery import keep_units
from regrow.models.taps import Tap
from regrow.models.units.checking import difference, outputs_of
from regrow.models.units.groups import Slice, UnitGroup
from regrow.models.units.survey import IDLE, survey
from regrow.models.units.tracing import Trace


@torch.no_grad()
def export(model: nn.Module, *example: Any) -> nn.Module:
    """A copy for inference, without dead units, that holds nothing of this package.

    A unit is dead if no weight leaves it, or if none enters it and the next bias can take over its constant.
    Each cut is checked by running the copy, on the example and a variation of it, and undone if an output changes.
    A warning names the layers whose dead units had to stay.

    Args:
        model: Any torch model. A LightningModule, or one whose `forward` spells out a width that changes, comes back
            as a `torch.fx.GraphModule`. That takes only the arguments which the example has.
        *example: Arguments for one call of the model.

    Example:
        >>> model[0].weight.data[:3], model[2].weight.data[:, -2:] = 0, 0
        >>> inputs = torch.randn(4, 8)
        >>> small = export(model, inputs)
        >>> small[0].out_features, torch.allclose(small(inputs), model(inputs), atol=1e-5)
        (11, True)
    """
    from lightning import LightningModule  # It takes seconds, and memory, to load.

    examples = [example, tree_map_only(Tensor, _varied, example)]
    if difference(model, lambda: [model(*examples[1])], None):  # The model takes only certain values.
        del examples[1]
    expected, small = outputs_of(model, lambda: [model(*each) for each in examples]), _plain_copy(model)
    if not expected:
        raise InputError(f"{type(model).__name__} returns no tensor, so an export of it cannot be checked.")

    def fault(candidate: nn.Module) -> str | None:
        return difference(candidate, lambda: [candidate(*each) for each in examples], expected)

    if isinstance(small, LightningModule):
        small = graphs.traced(small, example)
    if reason := fault(small):
        raise InputError(f"{type(model).__name__} cannot be exported: in a plain copy of it, {reason}.")
    stayed = _remove_dead_units(small, example, fault)
    if any("fails" in reason for reason in stayed.values()) and not isinstance(small, fx.GraphModule):
        graph = graphs.traced_if_possible(copy.deepcopy(small), example)
        if graph and not fault(graph) and len(fewer := _remove_dead_units(graph, example, fault)) < len(stayed):
            small, stayed = graph, fewer
    if stayed:
        warnings.warn(f"export keeps the dead units of {listing(stayed)}.", SettingWarning, stacklevel=3)
    return small


def _varied(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor + torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)


def _plain_copy(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(getattr(model, "_orig_mod", model)).eval()
    for module in list(model.modules()):
        Tap.strip(module)
        for name, child in module.named_children():
            setattr(module, name, getattr(child, "_orig_mod", child))
        if type(module) in (DropConnect, QuickDropout):
            module.__class__ = type(module).__bases__[0]
    model.zero_grad()
    return model


def _remove_dead_units(
    model: nn.Module, example: tuple[Any, ...], fault: Callable[[nn.Module], str | None]
) -> dict[str, str]:
    """Returns the groups whose dead units had to stay, each with the reason."""
    found = survey(Trace(model).run(lambda: model(*example)))
    groups = list(dict.fromkeys(group for own in found.values() if isinstance(own, list) for group in own))
    # A branch that the example does not take may hold a reader that the run has not shown.
    idle = {
        layer.get_parameter("weight").shape[not wiring_of(layer).transposed]
        for layer, own in found.items()
        if own is IDLE and "weight" in layer._parameters
    }
    stayed: dict[str, str] = {}
    cuts = True
    while cuts:  # Removing units can leave others dead.
        cuts = False
        for group in (group for group in groups if group.name not in stayed):
            readers = [(reader.tensor.clone(), reader.module._parameters.get("bias")) for reader in group.readers]
            if not group.coupled:
                _absorb_constants(model, group, example)
            alive = torch.stack([reader.of().flatten(1).any(dim=1) for reader in group.readers]).any(dim=0)
            alive[0] |= ~alive.any()  # A layer needs one unit.
            reason = group.coupled or ("a layer that the example does not run may read them" * (group.count in idle))
            if not (alive.all() or reason):
                reason = _cut(model, group, alive, groups, example, fault)
                cuts |= not reason
            if reason or alive.all():
                for reader, (weights, bias) in zip(group.readers, readers, strict=True):
                    reader.tensor.copy_(weights)
                    reader.module.register_parameter("bias", bias)
            if reason and not alive.all():
                stayed[group.name] = reason
    return stayed


def _cut(
    model: nn.Module,
    group: UnitGroup,
    alive: Tensor,
    groups: list[UnitGroup],
    example: tuple[Any, ...],
    fault: Callable[[nn.Module], str | None],
) -> str:
    """Returns why the cut had to be undone, if it had."""
    views = graphs.Views(model, example)
    undo = keep_units(group, alive.nonzero()[:, 0].cpu().numpy(), groups)
    views.adjust()
    if reason := fault(model):
        undo()
        views.restore()
    return f"without them {reason}" if reason else ""


def _absorb_constants(model: nn.Module, group: UnitGroup, example: tuple[Any, ...]) -> None:
    producers = [part for part in group.producers if part.wiring and part.wiring.groups == 1] or group.producers
    constant = torch.stack([~producer.of().flatten(1).any(dim=1) for producer in producers])
    if not constant.all(dim=0).any():
        return
    read: dict[Slice, list[Tensor]] = {reader: [] for reader in group.readers}

    def note(heard: Heard) -> None:
        for reader, blocks in read.items():
            if heard.product.weight is reader.tensor:
                blocks.append(reader.read(heard.product.inputs).transpose(0, 1).flatten(1))

    with hearing(model, [reader.module for reader in read], note), unfused_attention():
        model(*example)
    for reader, blocks in read.items():
        if blocks:
            _move_into_bias(reader, torch.cat(blocks, dim=1), constant.all(dim=0))


def _move_into_bias(reader: Slice, units: Tensor, constant: Tensor) -> None:
    wiring, values, columns = reader.wiring, units[:, 0], reader.by_output()
    assert wiring
    # Zero padding, or the gaps of a transposed convolution, would make a constant's effect differ from place to place.
    uneven = wiring.kernel and (wiring.transposed or (wiring.padding_mode == "zeros" and any(map(any, wiring.padding))))
    movable = constant & (units == values[:, None]).all(dim=1) & ((values == 0) | (not uneven))
    if (shift := columns[:, movable].sum(dim=2) @ values[movable]).any():
        bias = reader.module._parameters.get("bias")
        reader.module.bias = nn.Parameter(shift if bias is None else bias + shift)
    columns[:, movable] = 0
