"""Drives the methods: each observes a window of a network, and then each may act on it."""

from regrow.engine.engine import Engine
from regrow.engine.method import Method

__all__ = ["Engine", "Method"]
