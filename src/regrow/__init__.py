"""Prune and regrow neural networks while they learn."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regrow.attachment import attach

__all__ = ["attach"]


def __getattr__(name: str) -> Any:
    """Torch takes seconds to load, which `regrow --help` must not wait for."""
    if name != "attach":
        raise AttributeError(f"module 'regrow' has no attribute {name!r}")
    from regrow.attachment import attach

    return attach
