"""Picks jobs by their settings, and finds each method's baseline."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from regrow.errors import InputError
from regrow.results.arm import Arm
from regrow.results.differences import differing
from regrow.results.settings import ABSENT, flatten, hashable
from regrow.results.store import Result

Wanted = str | Mapping[str, Any] | None
"""Settings, as a dict or as on the command line: "pruner=gradient pruner.decay=0.9"."""


def chosen(results: Sequence[Result], where: Mapping[str, Any], baseline: Wanted) -> list[Result]:
    kept = list(results)
    for key, wanted in where.items():
        values = [_value(result, key) for result in kept]
        kept = [result for result, value in zip(kept, values, strict=True) if _matches(value, wanted)]
        lacking = [each for each in wanted if hashable(each) not in values] if isinstance(wanted, list) else []
        if not kept or (lacking and hashable(wanted) not in values):
            wanted = lacking[0] if kept else wanted
            found = ", ".join(sorted({str(value) for value in values if value is not ABSENT})) or "no such key"
            raise InputError(f"No job in {results[0].folder.parent} has {key}={wanted}. Found: {found}.")
    if not (marks := parsed(baseline)):
        return kept
    shared = {key: wanted for key, wanted in where.items() if not _under(key, marks)}
    tasks = {result.settings["task"] for result in kept}
    baselines = [
        result
        for result in results
        if result.settings["task"] in tasks
        and _has(result, marks)
        and _has(result, {k: v for k, v in shared.items() if k in result.settings or k in ("seed", "runs")})
    ]
    return sorted({*kept, *baselines}, key=lambda result: result.folder)


def baselines_of(arms: Mapping[str, Arm], baseline: Wanted) -> dict[Arm, Arm]:
    """Each arm's baseline: the one that has those settings and is otherwise the same. It is its own baseline."""
    marks = parsed(baseline)
    candidates = [arm for arm in arms.values() if _has(arm.results[0], marks)]
    if not candidates:
        found = {" ".join(f"{key}={arm.settings.get(key, '')}" for key in marks) for arm in arms.values()}
        raise InputError(f"No job has the baseline's settings, {baseline}. Found: {', '.join(sorted(found))}.")
    varying = differing([arm.results[0] for arm in arms.values()])
    keys = [key for key in varying if key != "method" and not _under(key, marks)]
    if "optimizer" in marks:
        keys = [key for key in keys if not _comes_with_optimizer(key, arms.values())]
    pairs = {arm: arm for arm in candidates}
    for label, arm in arms.items():
        if arm in pairs:
            continue
        near = [other for other in candidates if _agree(arm, other, keys)]
        apart = {other: set(differing([arm.results[0], other.results[0]])) for other in near}
        alike = [other for other in near if not apart[other].intersection(keys)]
        nearest = [other for other in alike if not any(apart[rival] < apart[other] for rival in alike)]
        if len(nearest) > 1:
            key = differing([other.results[0] for other in nearest])[0]
            raise InputError(f"{label} has {len(nearest)} baselines, which differ in {key}. Add that to the baseline.")
        pairs |= {arm: nearest[0]} if nearest else {}
    return pairs


def parsed(wanted: Wanted) -> dict[str, Any]:
    if not isinstance(wanted, str):
        return dict(wanted or {})
    try:
        overrides = OverridesParser.create().parse_overrides(wanted.split())
    except HydraException:
        overrides = []
    if not overrides or any(override.is_sweep_override() for override in overrides):
        raise InputError(f"baseline must be KEY=VALUE, or several with spaces between, not {wanted!r}.")
    return {override.key_or_group: override.value() for override in overrides}


def _comes_with_optimizer(key: str, arms: Collection[Arm]) -> bool:
    """Each optimizer may bring its own step size and decay. They are part of it unless a sweep varied them."""
    methods = [(arm.settings["task"], arm.settings.get("optimizer"), arm.settings.get(key)) for arm in arms]
    return key in ("task.lr", "task.l2") and len(set(methods)) == len({method[:2] for method in methods})


def _agree(first: Arm, second: Arm, keys: Sequence[str]) -> bool:
    """In the keys that both have. This is quick, and leaves few to look at more closely."""
    return all(first.settings[k] == second.settings[k] for k in keys if k in first.settings and k in second.settings)


def _has(result: Result, wanted: Mapping[str, Any]) -> bool:
    return all(_matches(_value(result, key), value) for key, value in wanted.items())


def _value(result: Result, key: str) -> Any:
    return result.settings[key] if key in result.settings else dict(flatten(result.config)).get(key, ABSENT)


def _matches(value: Any, wanted: Any) -> bool:
    """A list is a choice of values, or a value such as `task.hidden=[20,20]`."""
    return value == hashable(wanted) or (isinstance(wanted, list) and value in map(hashable, wanted))


def _under(key: str, groups: Mapping[str, Any]) -> bool:
    return any(key == group or key.startswith(f"{group}.") for group in groups)
