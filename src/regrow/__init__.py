"""Prune and regrow neural networks while they learn."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regrow.attachment import attach
    from regrow.oneshot import prune_weights

__all__ = ["attach", "prune_weights"]
_HOMES = {"attach": "regrow.attachment", "prune_weights": "regrow.oneshot"}


def __getattr__(name: str) -> Any:
    """Torch takes seconds to load, which `regrow --help` must not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module 'regrow' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
