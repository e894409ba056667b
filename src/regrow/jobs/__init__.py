"""Runs one resolved config to a results folder: checks, identity, checkpoints and reporting."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regrow.jobs.loading import load_network

__all__ = ["load_network"]


def __getattr__(name: str) -> Any:
    """On demand, since `--help` and config errors use this package and should not wait for torch."""
    if name != "load_network":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from regrow.jobs.loading import load_network

    return load_network
