"""The groups of units that a user's `layers` and `exclude` ask for."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from regrow.errors import InputError
from regrow.models import layers
from regrow.models.coverage import Coverage
from regrow.models.layers import Group, Selection, Trained
from regrow.models.products import is_layer, wiring_of
from regrow.models.units.groups import Slice, UnitGroup
from regrow.models.units.survey import Obstacle, Survey

Objections = Callable[[Sequence[UnitGroup]], Mapping[UnitGroup, str]]
"""Says which of the groups a method cannot take, and why."""

_ONLY_IF_NAMED = {
    1: "a Hugging Face config has no width for them, so they are merged only if named",
    2: "they are attention heads, which are merged only if named",
    3: "they join a residual path, and are taken only if named",
}
"""A selector stands for its groups of the lowest rank. With none, that is 0."""


def _no_heads(groups: Sequence[UnitGroup]) -> dict[UnitGroup, str]:
    return {group: "they are attention heads" for group in groups if group.heads}


def chosen_groups(
    model: nn.Module,
    found: Survey,
    choice: tuple[Selection, Selection],
    trained: Trained,
    verb: str,
    objections: Objections = _no_heads,
    fixed: Collection[nn.Module] = (),
) -> tuple[list[UnitGroup], Coverage]:
    """In the model's order. `choice` is `layers` and `exclude`. The layers in `fixed` had better keep their widths."""

    def rank(group: UnitGroup) -> int:
        return 3 if group.residual else 2 if group.heads else int(group.producers[0].module in fixed)

    (selection, exclude), coverage = choice, Coverage([], "")
    left_out = layers.excluded(model, exclude)
    chosen = [declared(model, each) for each in layers.selectors(selection) if isinstance(each, Group)]
    if refused := objections(chosen):
        raise InputError(_refusal({group.name: reason for group, reason in refused.items()}, verb))
    for members in layers.selected(model, selection, exclude, is_layer):
        learning = layers.usually(members, lambda layer: layers.layer_learns(layer, trained), selection)
        groups: dict[str, list[UnitGroup]] = {}
        for name, layer in learning.items():
            if isinstance(outcome := found[layer], Obstacle):
                coverage.leave(name, outcome.reason, unable=outcome.wanted)
            elif all(left_out.isdisjoint(part.module for part in group.producers) for group in outcome):
                groups[name] = outcome
        ranks = {name: max(map(rank, own)) for name, own in groups.items()}
        lowest = 0 if selection is None else min(ranks.values(), default=0)
        plain = {name: own for name, own in groups.items() if ranks[name] == lowest}
        taken = layers.usually(plain, lambda own: all(trained(p) for g in own for p in g.parameters), selection)
        for name in (members.keys() - learning.keys()) | (groups.keys() - taken.keys()):
            unusual = name in groups and name not in plain
            coverage.leave(name, _ONLY_IF_NAMED[ranks[name]] if unusual else "it or its reader is not trained")
        refused = objections(list(dict.fromkeys(group for own in taken.values() for group in own)))
        for name, own in list(taken.items()):
            if reason := next(filter(None, map(refused.get, own)), None):
                coverage.leave(name, reason, unable=True)
                del taken[name]
        if not taken and selection is not None:
            raise InputError(_refusal(_telling(coverage, members), verb))
        chosen += [group for own in taken.values() for group in own]
    order = {name: place for place, name in enumerate(layers.named_modules(model))}
    if not chosen:
        reasons = _refusal(_telling(coverage, order), verb)
        raise InputError(f"{type(model).__name__} has no hidden layer whose units can be {verb}. {reasons}")
    chosen = sorted(dict.fromkeys(chosen), key=lambda group: order[group.name.partition("[")[0]])
    for group in chosen:
        if sum(other.name == group.name for other in chosen) > 1:
            for other in [other for other in chosen if other.name == group.name]:
                other.name += f"[{other.producers[0].positions[0, 0]}:]"
    producers = {part.module for group in chosen for part in group.producers}
    coverage.covered = [name for name, module in layers.named_modules(model).items() if module in producers]
    coverage.left = {name: coverage.left[name] for name in order if name in coverage.left.keys() - coverage.covered}
    coverage.summary = (
        f"{sum(group.count for group in chosen):,} units in {len(chosen)} group{'s' * (len(chosen) != 1)}"
    )
    return chosen, coverage


def _telling(coverage: Coverage, names: Iterable[str]) -> dict[str, str]:
    """The first layer with each reason, from those that the method would take if it could."""
    left = sorted((name for name in names if name in coverage.left), key=lambda name: name not in coverage.unable)
    firsts = {coverage.left[name]: name for name in reversed(left)}
    return {name: coverage.left[name] for name in left if name in firsts.values()}


def _refusal(reasons: dict[str, str], verb: str) -> str:
    first = list(reasons.items())[:6]
    return " ".join(f"The units of {name} cannot be {verb}: {reason}." for name, reason in first)


def declared(model: nn.Module, declaration: Group) -> UnitGroup:
    modules, owners = layers.named_modules(model), layers.holders(model)
    names: list[Any] = [[part] if isinstance(part, str) else list(part) for part in declaration]
    readers = [(entry, 0, None) if isinstance(entry, str) else entry for entry in names[1]]
    for name in *names[0], *(reader[0] for reader in readers), *names[2]:
        if name not in modules or not (name in names[2] or is_layer(modules[name])):
            raise InputError(
                f"Group: {name} is no {'module' if name in names[2] else 'Linear or Conv layer'} of the model."
            )
    if not (names[0] and readers):
        raise InputError("A Group needs a producer and a reader.")

    def weight(name: str, reads: bool, start: int = 0, stop: int | None = None) -> Slice:
        wiring, tensor = wiring_of(modules[name]), modules[name].get_parameter("weight")
        axis = int(reads != wiring.transposed)
        positions = np.arange(tensor.shape[axis])[start:stop]
        units = count or len(positions)
        if (
            not len(positions)
            or len(positions) % units
            or (len(positions) > units and (not reads or wiring.kernel))
            or (reads and wiring.groups > 1)
        ):
            raise InputError(
                f"Group: {name} has {len(positions)} {'inputs' if reads else 'outputs'} for {units} units."
            )
        return Slice(owners[id(tensor)], axis, positions.reshape(units, -1), wiring)

    count = 0
    count = len(weight(names[0][0], False).positions)
    vectors = [
        Slice(owners[id(tensor)], 0, np.arange(count)[:, None])
        for name in [*names[0], *names[2]]
        for tensor in (modules[name]._parameters | modules[name]._buffers).values()
        if tensor is not None and tensor.shape == (count,)
    ]
    if idle := [name for name in names[2] if all(part.module is not modules[name] for part in vectors)]:
        raise InputError(f"Group: {idle[0]} has no parameter or buffer with an entry for each of the {count} units.")
    producers = [weight(name, False) for name in names[0]]
    return UnitGroup(names[0][0], producers, [weight(name, True, *span) for name, *span in readers], vectors)
