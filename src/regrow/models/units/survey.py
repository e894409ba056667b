"""Sorts what a trace has linked into groups of units."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import scipy.sparse
from torch import nn

from regrow.models.layers import holders, named_modules
from regrow.models.listening import callers
from regrow.models.products import is_layer
from regrow.models.units.groups import Positions, Slice, UnitGroup, evenly_spaced
from regrow.models.units.links import Axis
from regrow.models.units.tracing import Trace


class Obstacle(NamedTuple):
    """`wanted` is false for units that a method would not take by default in any case."""

    reason: str
    wanted: bool = True


OUTPUT, IDLE = Obstacle("it is an output layer", False), Obstacle("it did not run", False)
IN_ATTENTION = Obstacle("it is a part of attention, as nn.MultiheadAttention has it, at a fixed width", False)
COMPUTED = Obstacle("a layer's weight is computed")
Survey = dict[nn.Module, list[UnitGroup] | Obstacle]
"""For each layer, its units. They may fall into several groups, and a group may have several layers."""


def survey(trace: Trace) -> Survey:
    links, model = trace.flows.links, trace.model
    graph = scipy.sparse.coo_array((np.ones((pairs := links.pairs()).shape[1]), tuple(pairs)), (links.labels + 1,) * 2)
    units = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    members: dict[int, dict[Axis, list[int]]] = defaultdict(lambda: defaultdict(list))
    for axis in links.axes.values():
        for position, unit in enumerate(units[axis.first : axis.first + axis.size].tolist()):
            members[unit][axis].append(position)
    alike = defaultdict(list)  # Units that have as many entries on the same axes make a group.
    for unit, own in members.items():
        if any(axis.produces for axis in own):
            alike[tuple((axis, len(positions)) for axis, positions in own.items())].append(unit)
    owners, foreign = holders(model), set(units[list(links.foreign)].tolist())
    names = {module: name for name, module in reversed(named_modules(model).items())}
    found: Survey = {module: IDLE for module in names if is_layer(module)}
    for signature, own_units in alike.items():
        positions = {axis: np.array([members[unit][axis] for unit in own_units]) for axis, _ in signature}
        outcome = _group(positions, owners, names, not foreign.isdisjoint(own_units))
        if isinstance(outcome, Obstacle) and any(axis.residual or axis.heads for axis in positions):
            outcome = outcome._replace(wanted=False)
        for module in {
            module for axis in positions if axis.produces for module, _ in owners[id(axis.tensor)]
        } & found.keys():
            if isinstance(earlier := found[module], list):
                found[module] = earlier + [outcome] * isinstance(outcome, UnitGroup)  # type: ignore[list-item]
            elif earlier in (IDLE, OUTPUT) or isinstance(outcome, UnitGroup):
                found[module] = [outcome] if isinstance(outcome, UnitGroup) else outcome
    inside = callers(model)
    for module in found:
        if found[module] is IDLE and not links.used.isdisjoint(map(id, module.parameters())):
            found[module] = IN_ATTENTION if module in inside else COMPUTED
    return found


def _group(
    positions: dict[Axis, Positions],
    owners: dict[int, list[tuple[nn.Module, str]]],
    names: dict[nn.Module, str],
    foreign: bool,
) -> UnitGroup | Obstacle:
    def slices(axis: Axis, role: str = "") -> list[Slice]:
        """One, or one for each entry of a unit if those are not evenly spaced or cannot join a kernel's axes."""
        own, wiring = positions[axis], getattr(axis, role, None)
        whole = evenly_spaced(own) and (role == "reads" and not wiring.kernel)  # type: ignore[union-attr]
        signal = frozenset(axis.signals) if role == "reads" else None
        parts = [own] if whole else np.hsplit(own, own.shape[1])
        return [Slice(owners[id(axis.tensor)], axis.axis, part, wiring, signal) for part in parts]

    producers, readers = [axis for axis in positions if axis.produces], [axis for axis in positions if axis.reads]
    if reason := next((axis.obstacle for axis in positions if axis.obstacle), None):
        return Obstacle(reason)
    if not readers:
        return OUTPUT
    if foreign:
        return Obstacle("they join values that no layer produces, or share a reader with such")
    if len(positions[producers[0]]) == 1 < producers[0].size:
        return Obstacle("the next layer mixes them along another axis")
    if unknown := [
        module for axis in producers + readers for module, _ in owners[id(axis.tensor)] if not is_layer(module)
    ]:
        return Obstacle(f"they are tied to a weight of {type(unknown[0]).__name__}, which is no layer that is known")
    if any(name != "weight" for axis in producers + readers for _, name in owners[id(axis.tensor)]):
        return COMPUTED
    group = UnitGroup(
        names[owners[id(producers[0].tensor)][0][0]],
        [part for axis in producers for part in slices(axis, "produces")],
        [part for axis in readers for part in slices(axis, "reads")],
        [part for axis in positions if not (axis.produces or axis.reads) for part in slices(axis)],
        residual=any(axis.residual for axis in producers),
        heads=any(axis.heads for axis in producers),
        steady=all(axis.steady for axis in producers),
        coupled=next((axis.coupled for axis in positions if axis.coupled), None),
    )
    if not all(evenly_spaced(part.positions) for part in group):
        return Obstacle("they are shuffled on their way")
    if group.heads:
        layers = {part.module for part in group.producers}
        group.around = [module for module in names if not layers.isdisjoint(module.children())]
    if len(group.producers) == 1:
        group.activate = next(axis.activate for axis in readers if axis.tensor is group.main_readers[0].tensor)
    return group
