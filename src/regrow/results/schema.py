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
    sparsity: Any = None
    end: Any = None
    amount: Any = None
    scope: Any = None
    threshold: Any = None


@dataclass(kw_only=True)
class Decorrelation:
    """The Decorrelator's arguments. With `estimator=none` it is never built, and so cannot check them itself."""

    _target_: str
    estimator: Any
    share: Any = None
    extra: Any = None
    stop: Any = None


@dataclass(kw_only=True)
class CustomTask:
    """A task with no `_target_`: anyone's LightningModule, and their DataModule unless it has its own loaders."""

    _name_: str | None = None
    module: dict[str, Any]
    data: dict[str, Any]
    test: Any


@dataclass(kw_only=True)
class Score:
    """What a command asks of the rows when its jobs have ended. `regrow.results.score` explains the keys."""

    metric: str | None
    last: Any
    direction: Any = None
    plot: list[str]
    also: list[str] | None = None
    x: str | None = None


@dataclass(kw_only=True)
class Settings:
    """The keys that can change a seed's results. Jobs that agree in these are pooled."""

    task: dict[str, Any]
    data: dict[str, Any]
    pruner: dict[str, Any]
    estimator: dict[str, Any]
    generator: dict[str, Any]
    growth: dict[str, Any]
    optimizer: dict[str, Any] | None = None
    """Only the plasticity tasks have one by default."""
    decorrelator: Decorrelation | None = None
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
