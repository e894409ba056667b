"""Stored results, and their statistics. Nothing here imports torch."""

from regrow.results.store import Result
from regrow.results.sweep import Sweep

__all__ = ["Result", "Sweep"]
