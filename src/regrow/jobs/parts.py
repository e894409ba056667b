"""Divides a job's seeds into parts, each one fit with one checkpoint, and takes over what other jobs have stored."""

import contextlib
import copy
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from regrow.errors import InputError
from regrow.jobs.config import Config
from regrow.jobs.identity import folder_name
from regrow.results.settings import ABSENT, select
from regrow.results.store import Result


class Part(NamedTuple):
    seeds: range
    checkpoint: Path

    @classmethod
    def of(cls, seeds: range, job: Result, all_seeds: range) -> "Part":
        name = f"-seed-{seeds[0]}" if len(seeds) == 1 else f"-seeds-{seeds[0]}-{seeds[-1]}"
        return cls(seeds, job.folder / f"checkpoint{name * (seeds != all_seeds)}.ckpt")

    @property
    def network(self) -> Path:
        """Where a seed of `task=custom` leaves its final weights."""
        return self.checkpoint.with_name(f"network-seed-{self.seeds[0]}.pt")


def stored_parts(job: Result, all_seeds: range) -> list[Part]:
    found = (re.fullmatch(r"checkpoint(?:-seeds?-(\d+)(?:-(\d+))?)?\.ckpt", path.name) for path in job.folder.iterdir())
    spans = (range(int(m[1]), int(m[2] or m[1]) + 1) if m[1] else all_seeds for m in found if m)
    return [Part.of(seeds, job, all_seeds) for seeds in sorted(spans, key=lambda seeds: seeds.start)]


def divide(job: Result, seeds: range, together: bool) -> list[Part]:
    """The parts that have a checkpoint, and new ones for the other seeds."""
    parts = stored_parts(job, seeds)
    taken = {seed for part in parts for seed in part.seeds}
    for is_taken, run in groupby(seeds, taken.__contains__):
        if not is_taken:
            span = range((left := list(run))[0], left[-1] + 1)
            parts += [Part.of(each, job, seeds) for each in ([span] if together else (range(s, s + 1) for s in span))]
    return sorted(parts, key=lambda part: part.seeds.start)


def relatives(job: Result, config: Config, provenance: Config, length_keys: Sequence[str]) -> list[Result]:
    """The finished jobs that differ from this one only in their seeds and their length, the longest first.

    They have run on the same kind of processor, with the same libraries.
    """
    keys, names, found = ("seed", "runs", *length_keys), dict[str, str](), []
    for folder in sorted(job.folder.parent.glob(f"{job.folder.name.rpartition('-')[0]}-*")):
        with contextlib.suppress(InputError, OSError):  # A damaged neighbour is no reason to stop.
            if not (other := Result(folder)).finished:
                continue
            values = {key: value for key in keys if (value := select(_stored_config(folder), key)) is not ABSENT}
            if repr(values) not in names:
                names[repr(values)] = folder_name(_with(config, values), provenance["methods"], provenance["data"])
            if names[repr(values)] == folder.name and _platform(other.provenance) == _platform(provenance):
                found.append((other.metrics.step.max(), len(other.seeds), other))
    return [other for *_, other in sorted(found, key=lambda entry: entry[:2], reverse=True)]


@lru_cache(maxsize=4096)
def _stored_config(folder: Path) -> Config:
    """Each job of a sweep looks at all the others. What it reads is part of a folder's name, and so never changes."""
    return Result(folder).config


def _with(config: Config, values: dict[str, Any]) -> Config:
    changed = copy.deepcopy(config)
    for key, value in values.items():
        parent, _, name = key.rpartition(".")
        (select(changed, parent) if parent else changed)[name] = value
    return changed


def _platform(provenance: Config) -> list[Any]:
    libraries = [provenance["versions"].get(name) for name in ("torch", "lightning", "numba", "numpy")]
    return libraries + [provenance["hardware"].get(name) for name in ("cpu", "device")]
