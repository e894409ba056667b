"""Hooks that copies of a model do not inherit."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn


class Tap:
    """Calls `listener`, outside any compiled graph. A deep copy or a pickle of it does nothing."""

    def __init__(self, listener: Callable[..., Any] | None = None) -> None:
        self._listener = listener and torch.compiler.disable(listener)

    def __call__(self, *arguments: Any) -> Any:
        return None if self._listener is None else self._listener(*arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tap":
        return Tap()

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved model must load without this package. Logging at level 0 takes any arguments, and does nothing."""
        return partial, (logging.getLogger().log, logging.NOTSET, "")

    @staticmethod
    def strip(module: nn.Module) -> None:
        """Removes the taps from a copy, for which no handles exist."""
        for hooks in module._forward_hooks, module._forward_pre_hooks:
            for key in [key for key, hook in hooks.items() if isinstance(hook, Tap)]:
                del hooks[key]
                for marks in (
                    module._forward_hooks_with_kwargs,
                    module._forward_pre_hooks_with_kwargs,
                    module._forward_hooks_always_called,
                ):
                    marks.pop(key, None)
