"""Finds, with torch.fx, the layers whose units can be removed or replaced one by one."""

import copy
import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from regrow.errors import InputError
from regrow.models.layers import (
    NOTHING_TRAINED,
    Layer,
    Selection,
    Trained,
    layer_learns,
    named_modules,
    owners,
    selected,
    unless_frozen,
)

_MIXING = {"softmax", "softmin", "log_softmax", "glu", "layer_norm", "group_norm", "rms_norm", "normalize"}
_MIXING_ACTIVATIONS = nn.Softmax | nn.Softmin | nn.LogSoftmax | nn.Softmax2d | nn.GLU | nn.MultiheadAttention
_UNTAGGED_ELEMENTWISE = {
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "contiguous", "float", "truediv"),
    *("relu6", "hardswish", "hardtanh", "selu", "celu", "softsign", "tanhshrink", "log_sigmoid", "_threshold"),
}


@dataclass
class Coupling:
    """Unit i is row i of `producer`, entry i of each of `per_unit`, and block i of each consumer's columns."""

    name: str
    producer: Layer
    consumers: list[Layer] = field(default_factory=list)
    per_unit: list[nn.Module] = field(default_factory=list)
    one_signal: bool = True
    """Whether all the consumers read the same activations."""
    activate: Callable[[Tensor], Tensor] = torch.clone
    """The activations of new units of a Linear producer, from their pre-activations [records, units]."""

    @property
    def count(self) -> int:
        return len(self.producer.weight)

    @property
    def parameters(self) -> list[Tensor]:
        """All that a change of its units must touch. A next layer's bias only gains by it."""
        own = [p for module in (self.producer, *self.per_unit) for p in module.parameters(recurse=False)]
        return [*own, *(consumer.weight for consumer in self.consumers)]


class _Obstacle(NamedTuple):
    reason: str
    hidden: bool
    """Whether the layer still looks like an ordinary hidden one, so that to skip it would surprise."""


_OUTPUT = _Obstacle("it is an output layer", False)


def couplings(
    model: nn.Module, selection: Selection, kinds: Any, verb: str, trained: Trained = lambda _: True
) -> list[Coupling]:
    """The chosen layers. With no choice, all but output layers, frozen ones and those whose units join other paths."""
    found, chosen, reasons, frozen = survey(model), set(), "", False
    named = selection is not None and not isinstance(selection, type)
    for group in selected(model, selection, kinds):
        layers, usable = unless_frozen(group, lambda layer: layer_learns(layer, trained), selection), {}
        for name, layer in layers.items():
            outcome = found[layer]
            if isinstance(outcome, Coupling):
                usable[name] = outcome
            elif outcome.hidden or (named and not (outcome is _OUTPUT and len(group) > 1)):
                raise InputError(f"The units of {name} cannot be {verb}: {outcome.reason}. Leave it out of `layers`.")
            else:
                reasons += f" {name}: {outcome.reason}."
        if not usable and named:
            raise InputError(f"layers: no units among {', '.join(layers)} can be {verb}.{reasons}")
        learning = unless_frozen(usable, lambda coupling: all(map(trained, coupling.parameters)), selection)
        frozen |= len(layers) < len(group) or len(learning) < len(usable)
        chosen |= {coupling.producer for coupling in learning.values()}
    if not chosen:
        reasons += f" {NOTHING_TRAINED}" * frozen
        raise InputError(f"{type(model).__name__} has no hidden layer whose units can be {verb}.{reasons}")
    in_order = (found[module] for module in dict.fromkeys(named_modules(model).values()) if module in chosen)
    return [coupling for coupling in in_order if isinstance(coupling, Coupling)]


def survey(model: nn.Module) -> dict[nn.Module, Coupling | _Obstacle]:
    names = {module: name for name, module in reversed(named_modules(model).items())}
    unseen = _Obstacle("no forward method that torch.fx can trace leads from it to another layer", False)
    found: dict[nn.Module, Coupling | _Obstacle] = {module: unseen for module in names if isinstance(module, Layer)}
    _trace(model, names, found)
    for module in names:
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):  # Opaque to torch.fx.
            found[module.linear1] = Coupling(
                names[module.linear1], module.linear1, [module.linear2], activate=module.activation
            )
    holders = owners(model)
    for layer, outcome in found.items():
        for part in [outcome.producer, *outcome.consumers] if isinstance(outcome, Coupling) else ():
            if len(holders.get(id(part.weight), ())) != 1:
                found[layer] = _Obstacle(f"the weight of {names[part]} is tied or computed", True)
    return found


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, Layer | _DropoutNd) or super().is_leaf_module(module, name)

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        return super().call_module(module, module.forward, args, kwargs)  # Hooks must not see proxies.


def _trace(module: nn.Module, names: dict[nn.Module, str], found: dict[nn.Module, Coupling | _Obstacle]) -> None:
    try:
        with torch.random.fork_rng(devices=[]):
            graph = _Tracer().trace(copy.copy(module))  # Tracing stores constants on the root.
    except Exception:  # A forward method may be missing, or do anything. Its parts can still be traced.
        for child in module.children():
            _trace(child, names, found)
        return
    called = {node: module.get_submodule(node.target) for node in graph.find_nodes(op="call_module")}
    uses = Counter(called.values())
    uses.update(module.get_submodule(node.target.rpartition(".")[0]) for node in graph.find_nodes(op="get_attr"))
    for node, layer in called.items():
        if isinstance(layer, Layer):
            found[layer] = _follow(node, Coupling(names[layer], layer), called, uses)


def _follow(
    start: fx.Node, coupling: Coupling, called: dict[fx.Node, nn.Module], uses: Counter
) -> Coupling | _Obstacle:
    """Walks on from a layer through everything that keeps its units apart."""
    spatial = not isinstance(coupling.producer, nn.Linear)
    flat = {start: not spatial}  # For each node: are the units on its last axis?
    signals = []
    for node in start.graph.nodes:
        sources = [source for source in node.all_input_nodes if source in flat]
        if not sources:
            continue
        module, name = called.get(node), getattr(node.target, "__name__", str(node.target))
        is_flat, alone = flat[sources[0]], len(sources) == len(node.all_input_nodes)
        if name == "size" or (node.target is getattr and node.args[1] == "shape"):
            continue
        if isinstance(module, Layer) and isinstance(module, nn.Linear) == is_flat and getattr(module, "groups", 1) == 1:
            coupling.consumers.append(module)
            signals.append(sources[0])
        elif _has_unit_state(module) and len(next(iter(module.state_dict().values()))) == coupling.count:  # type: ignore[union-attr]
            coupling.per_unit.append(module)  # type: ignore[arg-type]
            flat[node] = is_flat
        elif alone and (_elementwise(module, name) or (not is_flat and "pool" in _kind(module, name).lower())):
            flat[node] = is_flat
        elif spatial and _flattens(node, module, name):
            flat[node] = True
        else:
            return _obstacle(node, called, name)
    parts = [coupling.producer, *coupling.per_unit, *coupling.consumers]
    if any(uses[part] > 1 for part in parts):
        return _Obstacle("it, or a layer that it feeds, is used more than once", True)
    if not coupling.consumers or getattr(coupling.producer, "groups", 1) > 1:
        return _Obstacle("its units are grouped, or feed nothing", False)
    coupling.one_signal = len(set(signals)) == 1
    coupling.activate = partial(_activate, {node: called.get(node) for node in flat}, signals[0])
    return coupling


def _activate(path: dict[fx.Node, nn.Module | None], last: fx.Node, sums: Tensor) -> Tensor:
    """Retraces the path from a producer, without dropout, and with per-unit modules as a new unit finds them."""
    values: dict[fx.Node, Any] = {}
    args: Any
    kwargs: Any
    for node, module in path.items():
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__) if values else ((sums,), {})
        if not values or "dropout" in _kind(module, str(node.target)).lower():
            values[node] = args[0]
        elif isinstance(module, _NormBase):
            values[node] = nn.functional.batch_norm(args[0], None, None, training=True)
        elif isinstance(module, nn.PReLU):
            values[node] = nn.functional.leaky_relu(args[0], module.init)
        else:
            function: Any = module or (getattr(Tensor, node.target) if isinstance(node.target, str) else node.target)
            values[node] = function(*args, **kwargs)
    return values[last]


def _kind(module: nn.Module | None, name: str) -> str:
    return name if module is None else type(module).__name__


def _has_unit_state(module: nn.Module | None) -> bool:
    return isinstance(module, _NormBase | nn.PReLU) and bool(module.state_dict())


def _elementwise(module: nn.Module | None, name: str) -> bool:
    if module is not None:
        activation = type(module).__module__ == nn.ReLU.__module__ and not isinstance(module, _MIXING_ACTIVATIONS)
        shared = not isinstance(module, nn.PReLU) or module.num_parameters == 1
        return bool(activation and shared) or isinstance(module, _DropoutNd | nn.Identity)
    overloads = getattr(torch.ops.aten, name.rstrip("_"), None)
    tags = [getattr(overloads, overload).tags for overload in overloads.overloads()] if overloads else []
    return name in _UNTAGGED_ELEMENTWISE or any(torch.Tag.pointwise in each for each in tags)


def _flattens(node: fx.Node, module: nn.Module | None, name: str) -> bool:
    if isinstance(module, nn.Flatten):
        return (module.start_dim, module.end_dim) == (1, -1)
    if name == "flatten":
        return [*node.args[1:], *node.kwargs.values()] in ([1], [1, -1])
    return name in ("view", "reshape") and len(node.args) == 3 and node.args[2:] == (-1,)


def _obstacle(node: fx.Node, called: dict[fx.Node, nn.Module], name: str) -> _Obstacle:
    later, module = {node}, called.get(node)
    for other in node.graph.nodes:
        later |= {other} if later.intersection(other.all_input_nodes) else set()
    if not any(isinstance(called.get(other), Layer) for other in later):
        return _OUTPUT
    if node.target in (operator.add, operator.iadd, torch.add, torch.cat):
        return _Obstacle("they join another path", False)
    mixes = name in _MIXING if module is None else not (isinstance(module, Layer) or list(module.children()))
    return _Obstacle(f"they pass through {_kind(module, name)}, which does not keep them apart", mixes)
