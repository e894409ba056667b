"""Numba versions of the primitives for the CPU. Each seed is computed by one thread, in a fixed order.

A module is imported when it is first used, as in `kernels.traces.running`, since numba is slow to load.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from regrow.ops.kernels import (
        ablation,
        batch,
        draws,
        elementwise,
        factored,
        features,
        frozen,
        layout,
        masks,
        online,
        sparse,
        traces,
        training,
    )

__all__ = [
    "ablation",
    "batch",
    "draws",
    "elementwise",
    "factored",
    "features",
    "frozen",
    "layout",
    "masks",
    "online",
    "sparse",
    "traces",
    "training",
]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
