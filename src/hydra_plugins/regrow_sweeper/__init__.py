"""Hydra takes sweepers from this namespace only, and imports it in every application, so it is a thin shell."""

from typing import Any

from hydra.plugins.sweeper import Sweeper


class RegrowSweeper(Sweeper):
    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._parts = hydra_context, task_function, config

    def sweep(self, arguments: list[str]) -> None:
        from regrow.jobs.sweeping import sweep

        sweep(*self._parts, arguments, **self._settings)
