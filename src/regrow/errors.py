"""Errors that the command line shows without a traceback, and the checks that raise them."""

import math
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

Option = TypeVar("Option")


class InputError(ValueError):
    """A setting or a file is unusable. The message names the cause and the fix."""


class Damaged(InputError):
    """A stored file is not as it was written."""

    def __init__(self, path: Path, advice: str, state: str = "damaged") -> None:
        super().__init__(path, advice, state)
        self.path, self.advice, self.state = path, advice, state

    def __str__(self) -> str:
        return f"{self.path} is {self.state}. {self.advice}"


class SettingWarning(UserWarning):
    """A run goes on, but does less than a setting asks for. The message names the cause and the fix."""


@contextmanager
def one_line_warnings() -> Iterator[None]:
    """Shows a `SettingWarning` without the place in our source, which means nothing on the command line."""

    def one_line(message: Warning | str, category: type[Warning], *where: Any) -> str:
        return f"Warning: {message}\n" if issubclass(category, SettingWarning) else usual(message, category, *where)

    usual, warnings.formatwarning = warnings.formatwarning, one_line  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.formatwarning = usual


class Stopped(SystemExit):
    """A signal ended the job. The exit status is by default the shell's usual one."""

    def __init__(self, signal: int, status: int | str | None = None) -> None:
        super().__init__(status or 128 + signal)


def whole(name: str, value: object, least: int = 1) -> int:
    """`value` as an int. Floats such as 5e7 are accepted when they are whole."""
    number = _number(value)
    if not (math.isfinite(number) and number == int(number) and number >= least):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return value if isinstance(value, int) else int(number)


def fraction(name: str, value: object, *, zero: bool = False, one: bool = False) -> float:
    """`value` as a float between 0 and 1. `zero` and `one` admit the ends."""
    number = _number(value)
    if not (0 < number < 1 or (zero and number == 0) or (one and number == 1)):
        low, high = "at least" if zero else "above", "at most" if one else "below"
        raise InputError(f"{name} must be {low} 0 and {high} 1, not {value!r}.")
    return number


def positive(name: str, value: object, *, zero: bool = False) -> float:
    """`value` as a finite float above 0. `zero` admits 0."""
    number = _number(value)
    if not (0 < number < math.inf or (zero and number == 0)):
        raise InputError(f"{name} must be a number {'of at least' if zero else 'above'} 0, not {value!r}.")
    return number


def one_of(name: str, value: Option, options: Collection[Option]) -> Option:
    if not any(value == option and type(value) is type(option) for option in options):
        raise InputError(f"{name} must be one of {', '.join(map(str, options))}, not {value!r}.")
    return value


def checked(name: str, value: object, kind: type[Option], examples: str) -> Option:
    if not isinstance(value, kind):
        raise InputError(f"{type(value).__name__} cannot be the {name} here. Use one such as {examples}.")
    return value


def flag(name: str, value: bool) -> bool:
    return one_of(name, value, (True, False))


def widths(name: str, values: object) -> list[int]:
    if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
        raise InputError(f"{name} must be a list of layer widths such as [20,20], not {values!r}.")
    return [whole(f"Each width in {name}", value) for value in values]


def _number(value: object) -> float:
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
