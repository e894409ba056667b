"""Expands an experiment's arms into jobs, and keeps the settings that searches select.

An arm is a line of overrides, which may hold sweeps. `@search.arm` in it stands for the overrides that were
best in that arm of that search.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from regrow.errors import InputError
from regrow.files import reading

_INCIDENTAL = (
    "threads",
    "logger",
    "hydra/",
    "hydra.launcher",
    "trainer.enable_progress_bar",
    "data_dir",
    "results_dir",
)


class Planned(NamedTuple):
    arm: str
    overrides: tuple[str, ...]
    swept: tuple[str, ...]
    """The overrides that came from a sweep."""


def quoted(text: object) -> str:
    """`text` as a literal value in an override."""
    return QuotedString(str(text), Quote.single).with_quotes()


def decisive(overrides: Sequence[str]) -> list[str]:
    """Without those that only say where and how a job runs."""
    return [text for text in overrides if not text.lstrip("+~").startswith(_INCIDENTAL)]


def job_name(overrides: Sequence[str]) -> str:
    """The overrides that say what a job is."""
    kept = [text for text in decisive(overrides) if not text.lstrip("+~").startswith(("experiment", "hydra", "score."))]
    return " ".join(kept) or "regrow"


def with_labels(overrides: Sequence[str]) -> list[str]:
    """`pruner._name_=NAME` needs no plus, although the YAML files have no such key."""
    return [f"++{text}" if re.match(r"\w+\._name_=", text) else text for text in overrides]


def expand(
    arms: Mapping[str, str], arguments: Sequence[str], selected: Path | None, parser: OverridesParser
) -> list[Planned]:
    """The command line's `arguments` win over an arm's overrides of the same key."""
    planned = []
    for arm, line in (arms or {"": ""}).items():
        words = with_labels([word for token in str(line).split() for word in _substitute(token, selected)])
        overrides = {override.get_key_element(): override for override in parser.parse_overrides([*words, *arguments])}
        choices = [
            [(f"{key}={value}", True) for value in override.sweep_string_iterator()]
            if override.is_sweep_override()
            else [(str(override.input_line), False)]
            for key, override in overrides.items()
        ]
        for job in itertools.product(*choices):
            planned.append(Planned(arm, tuple(text for text, _ in job), tuple(text for text, swept in job if swept)))
    return planned


def on_edges(jobs: Sequence[Planned], selected: Mapping[str, str]) -> list[str]:
    """The choices that are the least or the largest number that their arm tried. Nothing lies beyond a 0."""
    found = []
    for arm, choice in selected.items():
        tried = [text.split("=", 1) for job in jobs if job.arm == arm for text in job.swept]
        for key, _, value in (text.partition("=") for text in choice.split()):
            with suppress(ValueError):
                grid = [float(own) for name, own in tried if name == key]
                if float(value) in {min(grid), max(grid)} - {0}:
                    found.append(f"{key}={value} for {arm}")
    return found


def searches_behind(arms: Mapping[str, str]) -> list[str]:
    tokens = (token for line in arms.values() for token in str(line).split())
    return list(dict.fromkeys(token[1:].split(".")[0] for token in tokens if token.startswith("@")))


def _substitute(token: str, selected: Path | None) -> list[str]:
    if not token.startswith("@"):
        return [token]
    search, _, arm = token[1:].partition(".")
    path = (selected or files("regrow.conf") / "selected") / f"{search}.yaml"
    choices: Any = {}
    if path.is_file():
        with reading(Path(str(path)), f"Run `regrow -m experiment={search}` again.") as file:
            choices = OmegaConf.create(file.read().decode("utf-8-sig"))
    if arm not in choices:
        raise InputError(f"{path} has no selection for {arm}. Run `regrow -m experiment={search}`.")
    return str(choices[arm]).split()
