"""Array primitives. Each is defined in torch, and the costly ones also have a CPU kernel."""

from regrow.ops.backend import use_kernels

__all__ = ["use_kernels"]
