"""Follows the units of each layer through the torch functions of a run.

Each tensor has labels, which broadcast to its shape and say which unit each entry belongs to. A function that only
moves entries is run on the labels too, so every spelling of a flatten, a split or a concatenation works alike.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from regrow.models.layers import holders
from regrow.models.products import Product, product_of
from regrow.models.running import tensor_leaves
from regrow.models.units import operations
from regrow.models.units.links import NONE, Axis, Links, along, compressed, couple, obstruct, unsettle, varying


@dataclass(frozen=True)
class Flow:
    """`sources` produced the labelled units. `lost` are units that went into the tensor through some other function."""

    labels: Tensor | None = None
    sources: frozenset[Axis] = frozenset()
    lost: frozenset[tuple[Axis, str]] = frozenset()
    signal: Hashable = None
    activate: Callable[[Tensor], Tensor] | None = None


@dataclass
class _Call:
    function: Any
    name: str
    arguments: Any
    keywords: Any
    tensors: list[Tensor]
    results: list[Tensor]


class Flows:
    def __init__(self, model: nn.Module) -> None:
        self.links, self._holders = Links(), holders(model)
        self._flows, self._weights, self._derived = (WeakIdKeyDictionary() for _ in range(3))

    def of(self, tensor: Tensor) -> Flow:
        """A vector of the model's own, such as a bias, is labelled with its entries."""
        if id(tensor) in self._holders and len(axes := varying(tensor)) == 1:
            return Flow(along(self.links.axis(tensor, axis := axes.pop()).labels(), axis, tensor.dim()))
        return self._flows.get(tensor, Flow())

    def follow(self, function: Any, arguments: Any, keywords: Any, result: Any) -> None:
        name, results = operations.name_of(function), tensor_leaves(result)
        if name == "setitem":
            results = [arguments[0]]
        tensors = tensor_leaves((arguments, keywords)) if results else []
        if (
            not tensors
            or id(results[0]) in self._holders
            or (name in ("data", "detach") and id(tensors[0]) in self._holders)
        ):
            return  # The model's own tensors are being updated, or read for something else.
        call = _Call(function, name, arguments, keywords, tensors, results)
        self.links.used.update(id(tensor) for tensor in tensors if id(tensor) in self._holders)
        if all(map(self._is_own, tensors)):
            self._derived.update(dict.fromkeys(results))
        if (product := product_of(function, arguments, keywords)) and self._layer(product, results[0]):
            return
        kind = operations.kind_of(name)
        if kind in ("pointwise", "cast"):
            self._note_weight(call, kind)
        flows = [self.of(tensor) for tensor in tensors]
        rotary = name in ("cos", "sin") and not flows[0].sources  # Positions, at frequencies that all heads share.
        if kind == "fresh" or all((rotary or flow.labels is None) and not flow.lost for flow in flows):
            return
        if kind == "reduction" and len(tensors) > 1:
            kind = "pointwise"
        handler = getattr(self, f"_{kind}")
        labels = handler(call) if any(flow.labels is not None for flow in flows) else [None] * len(results)
        carried = flows[:1] if kind == "cast" else flows
        sources = frozenset().union(*(flow.sources for flow in carried))
        lost = frozenset().union(*(flow.lost for flow in carried))
        if (kind in ("spatial", "reduction") and not operations.keeps_a_constant(name, arguments, keywords)) or (
            kind == "pointwise" and not all(f.sources or self._is_own(t) for t, f in zip(tensors, flows, strict=True))
        ):
            unsettle(sources)
        if labels is None:
            couple(sources, reason := f"they pass through {operations.title(name)}, which does not keep them apart")
            labels, lost = [None] * len(results), lost | {(source, reason) for source in sources}
        same_values = kind in ("cast", "movement")
        signal: Hashable = hash(
            tuple(f.signal for f in carried if f.sources) + (() if same_values else self._mark(call))
        )
        if same_values and len(signals := {flow.signal for flow in carried if flow.sources}) == 1:
            signal = signals.pop()
        for tensor, own in zip(results, labels, strict=True):
            kept = frozenset() if own is None else sources
            self._flows[tensor] = Flow(own, kept, lost, signal, self._activation(call, kind))

    def _is_own(self, tensor: Tensor) -> bool:
        """Whether it is the model's, or computed from the model's alone."""
        return id(tensor) in self._holders or tensor in self._derived

    def _mark(self, call: _Call) -> tuple[Hashable, ...]:
        """Tells one computation on the same units from another."""
        leaves = tree_leaves((call.arguments, call.keywords))
        numbers = () if operations.kind_of(call.name) == "norm" else (leaf for leaf in leaves if type(leaf) is float)
        return call.name, *numbers, *(id(tensor) for tensor in call.tensors if id(tensor) in self._holders)

    def _layer(self, product: Product, output: Tensor) -> bool:
        wiring, flow = product.wiring, self.of(product.inputs)
        weight, reason = (
            (product.weight, None)
            if id(product.weight) in self._holders
            else self._weights.get(product.weight, (None, None))
        )
        if weight is None:
            return False
        outputs = self.links.axis(weight, int(wiring.transposed and wiring.groups == 1))
        depthwise = wiring.groups == len(weight) > 1 == weight.shape[1]
        inputs = outputs if depthwise else self.links.axis(weight, int(not wiring.transposed))
        for source, why in flow.lost:
            obstruct([source], why)
        if reason:
            couple([inputs, outputs], reason)
        if wiring.embedding or (wiring.groups > 1 and not depthwise):
            kind = "an embedding" if wiring.embedding else "a grouped convolution"
            obstruct([inputs, outputs, *flow.sources], f"they are tied to those of {kind}")
        else:
            own = along(inputs.labels(), wiring.unit_axis, product.inputs.dim())
            self.links.join(own, own.new_tensor(NONE) if flow.labels is None else flow.labels)
        if not (depthwise or wiring.embedding):
            inputs.reads, inputs.activate = wiring, flow.activate
            inputs.signals.add(flow.signal)
        outputs.produces = wiring
        if depthwise and wiring.has_gaps:
            unsettle([outputs])
        if (
            product.bias is not None
            and (bias := self.of(product.bias).labels) is not None
            and len(bias) == outputs.size
        ):
            self.links.join(outputs.labels(), bias)
        sources = flow.sources | {outputs} if depthwise else frozenset([outputs])
        labels = (
            along(outputs.labels(), wiring.unit_axis, output.dim())
            if outputs.size == output.shape[wiring.unit_axis]
            else None
        )
        self._flows[output] = Flow(labels, sources, signal=id(weight), activate=None if wiring.kernel else torch.clone)
        return True

    def _note_weight(self, call: _Call, kind: str) -> None:
        """A weight that is masked or cast is still that weight. One that is, say, standardised cannot be cut."""
        for tensor in call.tensors:
            known = (tensor, None) if id(tensor) in self._holders else self._weights.get(tensor)
            if (
                known
                and tensor.dim() > 1
                and tensor.shape == call.results[0].shape
                and isinstance(known[0], nn.Parameter)
            ):
                exact = kind == "cast" or call.name in operations.PRODUCTS
                self._weights[call.results[0]] = (
                    known[0],
                    known[1] or (None if exact else "a layer's weight is computed"),
                )
                return

    def _pointwise(self, call: _Call) -> Sequence[Tensor | None] | None:
        rank = call.results[0].dim()
        flows = [(tensor, self.of(tensor)) for tensor in call.tensors]
        if call.name in operations.SUMS and len({flow.sources for _, flow in flows if flow.sources}) > 1:
            for source in frozenset().union(*(flow.sources for _, flow in flows)):
                source.residual = True
        return [self._broadcast(flows, rank, call.name in operations.PRODUCTS)] * len(call.results)

    def _broadcast(self, operands: Sequence[tuple[Tensor, Flow]], rank: int, scales: bool) -> Tensor | None:
        """Operands that change along the units must be units too, unless they only scale them."""

        def aligned(tensor: Tensor) -> Tensor:
            return tensor[(None,) * (rank - tensor.dim())]

        labelled = [(aligned(flow.labels), flow) for _, flow in operands if flow.labels is not None]
        first, leading = max(labelled, key=lambda pair: bool(pair[1].sources))
        along_units = [labels for labels, flow in labelled if flow.sources or varying(labels) & varying(first)]
        joined = reduce(self.links.join, along_units or [first])
        others = (aligned(tensor) for tensor, flow in operands if flow.labels is None)
        if leading.sources and not scales and any(varying(other) & varying(first) for other in others):
            self.links.join(joined, joined.new_tensor(NONE))
        return joined

    def _cast(self, call: _Call) -> Sequence[Tensor | None] | None:
        return [self.of(call.tensors[0]).labels] * len(call.results)

    def _movement(self, call: _Call) -> Sequence[Tensor | None] | None:
        def labels(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                return value
            own = self.of(value).labels
            return (
                (torch.tensor(NONE, dtype=torch.int32, device=value.device) if own is None else own)
                .expand(value.shape)
                .contiguous()
            )

        if operations.in_place(call.function) or not call.results[0].is_floating_point():
            return None
        moved = tensor_leaves(call.function(*tree_map(labels, call.arguments), **tree_map(labels, call.keywords)))
        return [compressed(each) if each.numel() and each.max() != NONE else None for each in moved]

    def _spatial(self, call: _Call) -> Sequence[Tensor | None] | None:
        labels = self.of(call.tensors[0]).labels
        mixes = labels is None or varying(labels) & {*operations.spatial_axes(call.name, call.arguments, call.keywords)}
        return None if mixes else [labels] * len(call.results)

    def _reduction(self, call: _Call) -> Sequence[Tensor | None] | None:
        flow, axes = self.of(call.tensors[0]), operations.reduced_axes(call.name, call.arguments, call.keywords)
        assert flow.labels is not None
        if varying(flow.labels) & set(axes):  # A statistic of the units, as in a norm that is written out.
            couple(flow.sources, f"they pass through a {call.name} over all of them, which does not keep them apart")
            return [None] * len(call.results)
        return [flow.labels if each.dim() == flow.labels.dim() else flow.labels.squeeze(axes) for each in call.results]

    def _norm(self, call: _Call) -> Sequence[Tensor | None] | None:
        (values, flow), *vectors = [(tensor, self.of(tensor)) for tensor in call.tensors]
        if flow.labels is None:
            return [None]
        by_channel = call.name not in ("layer_norm", "rms_norm", "normalize")
        if call.name not in ("batch_norm", "instance_norm", "prelu") or varying(flow.labels) - {1}:
            couple(flow.sources, f"they pass through {operations.title(call.name)}, which does not keep them apart")
        if by_channel:
            vectors = [
                (v, replace(f, labels=along(f.labels, 1, values.dim()))) for v, f in vectors if f.labels is not None
            ]
        return [self._broadcast([(values, flow), *vectors], values.dim(), scales=False)]

    def _glu(self, call: _Call) -> Sequence[Tensor | None] | None:
        labels, axis = self.of(call.tensors[0]).labels, call.keywords.get("dim", *call.arguments[1:2] or [-1])
        return [labels if labels is None or labels.shape[axis] == 1 else self.links.join(*labels.chunk(2, axis))]

    def _attention(self, call: _Call) -> Sequence[Tensor | None] | None:
        flows = [self.of(tensor) for tensor in call.tensors[:3]]
        stacks = [f.labels for f in flows if f.sources and f.labels is not None and math.prod(f.labels.shape[:-2]) > 1]
        if (whole := len(stacks) == len(flows)) or "attention" in call.name:
            for source in frozenset().union(*(flow.sources for flow in flows)):
                source.heads, source.steady = True, False
        if not whole:
            self._other(call)
            return None
        return [self.links.join_heads(stacks)]

    def _softmax(self, call: _Call) -> Sequence[Tensor | None] | None:
        flow, axis = self.of(call.tensors[0]), call.keywords.get("dim", *call.arguments[1:2] or [None])
        within_heads = flow.sources and all(source.heads for source in flow.sources) and isinstance(axis, int)
        return [flow.labels] if within_heads and flow.labels is not None and flow.labels.shape[axis] == 1 else None

    def _other(self, call: _Call) -> None:
        if any(self._is_own(tensor) and tensor.dim() > 1 for tensor in call.tensors):
            reason = f"{operations.title(call.name)} reads them, with a weight that is computed or of no known layer"
            for tensor in call.tensors:
                obstruct(self.of(tensor).sources, reason)

    def _activation(self, call: _Call, kind: str) -> Callable[[Tensor], Tensor] | None:
        """Computes the same for new units: without dropout, and with per-unit modules as a new unit finds them."""
        first = self.of(call.tensors[0]).activate
        if first is None or kind in ("cast", "movement"):
            return first
        if call.name in ("batch_norm", "prelu"):
            return partial(_then, first, _FRESH[call.name])
        if kind != "pointwise" or not all(self.of(tensor).activate for tensor in call.tensors):
            return None
        recipe = tree_map(
            lambda x: _Input(self.of(x).activate) if isinstance(x, Tensor) else x, (call.arguments, call.keywords)
        )
        return partial(_recompute, call.function, recipe)


@dataclass
class _Input:
    compute: Any


def _recompute(function: Any, recipe: Any, sums: Tensor) -> Tensor:
    arguments, keywords = tree_map(lambda x: x.compute(sums) if isinstance(x, _Input) else x, recipe)
    return function(*arguments, **keywords)


def _then(first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor], sums: Tensor) -> Tensor:
    return second(first(sums))


_FRESH = {
    "batch_norm": lambda values: nn.functional.batch_norm(values, None, None, training=True),
    "prelu": lambda values: nn.functional.leaky_relu(values, 0.25),
}
