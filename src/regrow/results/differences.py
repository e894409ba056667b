"""What sets jobs apart, and which of it makes their scores incomparable."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from regrow.results.settings import ABSENT
from regrow.results.store import Result

_ORDER = (
    "schedule",
    "pruner",
    "estimator",
    "generator",
    "growth",
    "optimizer",
    "decorrelator",
    "steps",
    "data",
    "task",
)
_GROUPS = ("task", "pruner", "method", "estimator", "generator", "growth", "optimizer")
_OWNERS = {
    "method": "pruner",
    "schedule": "method",
    "generator": "method",
    "callbacks.pruner": "method",
    "decorrelator": "estimator",
    "callbacks.estimator": "estimator",
    "callbacks.optimizer": "optimizer",
}
"""A key that exists only under some options of another, where its name does not show that."""

_IMPLIED = re.compile(r"method|schedule|callbacks\.(pruner|optimizer)|.*\.(_target_|version|fingerprint)")
"""These follow from their owner's option as a rule, so they count as differences only where they do not."""

_PROBLEM = re.compile(
    r"(task|data)(\..*)?|steps|trainer\.(max|min|limit|overfit)_.*|(schedule|callbacks\.pruner)\.(sparsity|amount)"
    r"|pruner\.share"
)
_LEARNER = re.compile(
    r"task\.(lr|l2|init|hidden|wiring|features|activation|batch_size|dropout|input_dropout|drop_connect|batch_norm|label_smoothing"
    r"|normaliser_decay|variance_floor|window|correlations|test|test_every|optimizer(\..*)?"
    r"|module\.(?!_target_$|version$).*)|(task\.)?data\.batch_size"
)


def differing(results: Sequence[Result]) -> list[str]:
    """The keys in which the jobs differ, most telling first, without those that repeat another."""
    return [key for key in _differing(results) if not _always_repeats(key, results)]


def unlike(results: Sequence[Result]) -> list[str]:
    """The differences in the problem, budget or sparsity. Any key of a task counts, unless it is a learner's."""
    keys = [key for key in _differing(results) if _PROBLEM.fullmatch(key) and not _LEARNER.fullmatch(key)]
    return [key for key in keys if not any(_original(key, result) in keys for result in results)]


def _differing(results: Sequence[Result]) -> list[str]:
    rows = [result.settings for result in results]
    keys = dict.fromkeys(key for row in rows for key in row)
    return sorted((key for key in keys if _differs(key, _owner(key, keys), rows)), key=_priority)


def _differs(key: str, owner: str, rows: list[dict[str, Any]]) -> bool:
    """That magnitude lacks the `pruner.p` of dropout is no further difference."""
    if not _IMPLIED.fullmatch(key) and len({row[key] for row in rows if key in row}) > 1:
        return True
    if key == "callbacks.pruner.version":  # A correction, which follows the plus, may come with the pruner.
        numbers = ((row.get(owner), str(row.get(key)).partition("+")[0]) for row in rows)
        return _is_ambiguous(numbers) or _is_ambiguous((row.get("pruner"), row.get(key)) for row in rows)
    return _is_ambiguous((row.get(owner), row.get(key, ABSENT)) for row in rows)


def _is_ambiguous(pairs: Iterable[tuple[Any, Any]]) -> bool:
    """Whether some option comes with more than one value."""
    by_option = defaultdict(set)
    for option, value in pairs:
        by_option[option].add(value)
    return any(len(values) > 1 for values in by_option.values())


def _owner(key: str, keys: Collection[str]) -> str:
    parent = key.rpartition(".")[0]
    return _OWNERS.get(key) or (parent if not parent or parent in keys else _owner(parent, keys))


def _always_repeats(key: str, results: Sequence[Result]) -> bool:
    return all(_original(key, result) in result.settings for result in results if key in result.settings)


def _original(key: str, result: Result) -> str | None:
    for copy, original in result.references.items():
        if key == copy or key.startswith(f"{copy}."):
            return original + key.removeprefix(copy)
    return None


def _priority(key: str) -> tuple[int, bool, int]:
    group = key.partition(".")[0]
    return (
        _GROUPS.index(key) if key in _GROUPS else len(_GROUPS),
        bool(_IMPLIED.fullmatch(key)),
        _ORDER.index(group) if group in _ORDER else len(_ORDER),
    )
