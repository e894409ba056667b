"""Turns a pruned model into a plain, smaller one."""

import copy
import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from regrow.errors import InputError, SettingWarning
from regrow.models import graphs
from regrow.models.coverage import listing
from regrow.models.layers import named_modules
from regrow.models.perceptron import DropConnect, QuickDropout
from regrow.models.pretrained import restate_widths
from regrow.models.products import wiring_of
from regrow.models.surgery import keep_units
from regrow.models.taps import Tap
from regrow.models.units.checking import difference, outputs_of
from regrow.models.units.constants import absorb_constants
from regrow.models.units.groups import UnitGroup
from regrow.models.units.survey import IDLE, IN_ATTENTION, OUTPUT, Obstacle, survey
from regrow.models.units.tracing import Trace

_UNSEEN_READER = "a layer that the example does not run may read them"
_Call = Callable[[nn.Module], object]


@torch.no_grad()
def export(model: nn.Module, *example: Any) -> nn.Module:
    """A copy for inference, without dead units, that holds nothing of this package.

    A unit is dead if no weight leaves it, or if none enters it and the next bias can take over its constant.
    Each cut is checked by running the copy, on the example and variations of it, and undone if an output changes.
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

    bound = inspect.signature(getattr(model, "_orig_mod", model).forward).bind(*example)
    bound.apply_defaults()
    calls = [_call(example, {}), _call(tree_map_only(Tensor, _varied, example), {})]
    calls += [] if isinstance(model, LightningModule) else _switched(bound)
    calls[1:] = [call for call in calls[1:] if not difference(model, partial(call, model), None)]  # It may refuse some.
    expected, small = outputs_of(model, lambda: [call(model) for call in calls]), _plain_copy(model)
    if not expected:
        raise InputError(f"{type(model).__name__} returns no tensor, so an export of it cannot be checked.")

    def fault(candidate: nn.Module) -> str | None:
        return difference(candidate, lambda: [call(candidate) for call in calls], expected)

    numbers = any(type(value) in (int, float) for value in tree_leaves(dict(bound.arguments)))
    cut = partial(_remove_dead_units, example=example, calls=calls, fault=fault, constants=not numbers)

    if isinstance(small, LightningModule):
        small = graphs.traced(small, example)
    if reason := fault(small):
        raise InputError(f"{type(model).__name__} cannot be exported: in a plain copy of it, {reason}.")
    stayed = cut(small)
    if any("fails" in reason for reason in stayed.values()) and not isinstance(small, fx.GraphModule):
        graph = graphs.traced_if_possible(copy.deepcopy(small), example)
        if graph and not fault(graph) and len(fewer := cut(graph)) < len(stayed):
            small, stayed = graph, fewer
    if stayed:
        warnings.warn(f"export keeps the dead units of {listing(stayed)}.", SettingWarning, stacklevel=3)
    restate_widths(small)
    return small


def _call(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Call:
    return lambda model: model(*arguments, **keywords)


def _switched(bound: inspect.BoundArguments) -> list[_Call]:
    """A call for each true-or-false argument, with its other value."""
    flags = [{name: not value} for name, value in bound.arguments.items() if isinstance(value, bool)]
    others = (inspect.BoundArguments(bound.signature, bound.arguments | flag) for flag in flags)
    return [_call(other.args, other.kwargs) for other in others]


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
    model: nn.Module,
    example: tuple[Any, ...],
    calls: list[_Call],
    fault: Callable[[nn.Module], str | None],
    constants: bool,
) -> dict[str, str]:
    """Returns the groups whose dead units had to stay, each with the reason. `constants` may move into biases."""
    found = survey(Trace(model).run(lambda: [call(model) for call in calls]))
    groups = list(dict.fromkeys(group for own in found.values() if isinstance(own, list) for group in own))
    # A branch that the example does not take may hold a reader that the run has not shown.
    widest_idle = max((_matrix(layer).shape[1] for layer, own in found.items() if own is IDLE), default=0)
    stayed = {
        name: own.reason
        for name, layer in named_modules(model).items()
        if isinstance(own := found.get(layer), Obstacle)
        and own not in (IDLE, IN_ATTENTION, OUTPUT)
        and not _matrix(layer).flatten(1).any(dim=1).all()
    }
    cuts = True
    while cuts:  # Removing units can leave others dead.
        cuts = False
        for group in (group for group in groups if group.name not in stayed):
            readers = [(reader.tensor.clone(), reader.module._parameters.get("bias")) for reader in group.readers]
            if constants and group.steady and not group.coupled:
                absorb_constants(model, group, example)
            alive = torch.stack([reader.of().flatten(1).any(dim=1) for reader in group.readers]).any(dim=0)
            alive[0] |= ~alive.any()  # A layer needs one unit.
            reason = group.coupled or (_UNSEEN_READER if group.count <= widest_idle else "")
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


def _matrix(layer: Any) -> Tensor:
    """Its weight as [outputs, inputs, ...]."""
    return layer.weight.transpose(0, 1) if wiring_of(layer).transposed else layer.weight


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
