"""The keys of a job's config, as structured configs.

A value is `Any` where `regrow.errors` checks it: OmegaConf would refuse 5e7 as an int, and name no fix.
A node with a `_target_` is a plain dict, whose keys its constructor checks.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(kw_only=True)
class Schedule:
    """Each option of the group sets some of these."""

    _name_: str | None = None
    every: Any = None
    start: Any = None
    share: Any = None
    rate: Any = None
    maturity: Any = None


@dataclass(kw_only=True)
class Score:
    """A seed's score is the mean of `metric` over the `last` share of its run. Tables show `also` beside it."""

    metric: str
    last: Any
    plot: list[str]
    also: list[str] | None = None


@dataclass(kw_only=True)
class Settings:
    """The keys that can change a seed's results. Jobs that agree in these are pooled."""

    task: dict[str, Any]
    data: dict[str, Any]
    pruner: dict[str, Any]
    estimator: dict[str, Any]
    generator: dict[str, Any]
    decorrelator: dict[str, Any] | None = None
    schedule: Schedule
    callbacks: dict[str, Any]
    trainer: dict[str, Any]
    steps: Any
    kernels: Any


@dataclass(kw_only=True)
class JobConfig(Settings):
    """Adds the keys that say which seeds run, where, and how they are reported."""

    seed: Any
    runs: Any
    data_dir: Any
    results_dir: Any
    threads: Any
    checkpoint_seconds: Any
    logger: dict[str, Any]
    score: Score
    method: str | None = None
    """Only names the option that filled in `callbacks`. The configs of 0.1.0 lack it."""
