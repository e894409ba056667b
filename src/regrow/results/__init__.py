"""Stored results, and their statistics. Nothing here imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from regrow.results.comparison import Comparison
    from regrow.results.store import Result
    from regrow.results.sweep import Sweep

__all__ = ["Comparison", "Result", "Sweep"]
_MODULES = {"Comparison": "comparison", "Result": "store", "Sweep": "sweep"}


def __getattr__(name: str) -> type:
    """On demand, since `--help` and config errors use this package and should not wait for pandas."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
