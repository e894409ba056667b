"""Keeps paths out of what a logger records, since they tell of a user and a machine."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

HIDDEN = "(a path)"

_PATH_KEY = re.compile(r"(^|[._])(\w*(dir|path)|root|folder|directory|file|filename|ckpt|checkpoint)s?$")
_METRIC_KEY = re.compile(r"(^|\.)(monitor|score\.\w+)$")


def public(value: Any, key: str = "") -> Any:
    """A copy with `HIDDEN` for any text that has a slash or is named like a path, but for a metric such as val/loss."""
    if isinstance(value, Mapping):
        return {name: public(inner, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [public(inner, key) for inner in value]
    if isinstance(value, os.PathLike):
        return HIDDEN
    if value is None or isinstance(value, int | float) or _METRIC_KEY.search(key):
        return value
    named = isinstance(value, str) and _PATH_KEY.search(key)
    return HIDDEN if named or re.search(r"[/\\]|^~", str(value)) else value


def public_overrides(overrides: Sequence[str]) -> list[str]:
    split = (text.partition("=") for text in overrides)
    return [key + sign + value for key, sign, value in split if public(value, key.lstrip("+~")) is not HIDDEN]
