"""Hooks that copies of a model do not inherit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class Tap:
    """Calls `listener`, outside any compiled graph. A deep copy or a pickle of it does nothing."""

    def __init__(self, listener: Callable[..., Any] | None = None) -> None:
        self._listener = listener and torch.compiler.disable(listener)

    def __call__(self, *arguments: Any) -> Any:
        return None if self._listener is None else self._listener(*arguments)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Tap, ()

    @staticmethod
    def strip(module: nn.Module) -> None:
        """Removes the taps from a copy, for which no handles exist."""
        for hooks in module._forward_hooks, module._forward_pre_hooks:
            for key in [key for key, hook in hooks.items() if isinstance(hook, Tap)]:
                del hooks[key]
