"""Numba versions of the primitives for the CPU. Each seed is computed by one thread, in a fixed order."""
