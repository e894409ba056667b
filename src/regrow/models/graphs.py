"""A model as a `torch.fx` graph, in which sizes that its code spells out can be changed."""

import inspect
from contextlib import suppress
from typing import Any

from torch import Tensor, fx, nn

from regrow.errors import InputError


def traced(model: nn.Module, example: tuple[Any, ...]) -> fx.GraphModule:
    """Arguments that are no tensors, or that the example leaves out, keep their values."""
    arguments = inspect.signature(model.forward).bind(*example)
    arguments.apply_defaults()
    named = {n for n, p in arguments.signature.parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    fixed = {
        n: v for n, v in arguments.arguments.items() if n in named and isinstance(v, bool | int | float | str | None)
    }
    try:
        return fx.symbolic_trace(model, fixed).eval()
    except Exception as error:  # A forward method may do anything.
        raise InputError(
            f"torch.fx cannot trace {type(model).__name__} ({error}). Export its network instead."
        ) from error


def traced_if_possible(model: nn.Module, example: tuple[Any, ...]) -> fx.GraphModule | None:
    with suppress(InputError):
        return traced(model, example)
    return None


class Views(fx.Interpreter):
    """Notes how many entries each `view` and `reshape` of a graph meets. For any other model it does nothing."""

    def __init__(self, model: nn.Module, example: tuple[Any, ...]) -> None:
        self._model, self._example = model, example
        self._before: dict[fx.Node, tuple[int, Any]] = {}
        if isinstance(model, fx.GraphModule):
            super().__init__(model)
            self.run(*example)

    def adjust(self) -> None:
        """Where a view now meets fewer entries and has no size to infer them by, scales a size that is spelled out."""
        if isinstance(self._model, fx.GraphModule):
            with suppress(Exception):  # The check that follows reports it.
                self.run(*self._example)
            self._model.recompile()

    def restore(self) -> None:
        if isinstance(self._model, fx.GraphModule):
            for node, (_, arguments) in self._before.items():
                node.args = arguments
            self._model.recompile()

    def run_node(self, node: fx.Node) -> Any:
        if getattr(node.target, "__name__", node.target) in ("view", "reshape"):
            tensor: Tensor = self.env[node.args[0]]  # type: ignore[index]
            before = self._before.setdefault(node, (tensor.numel(), node.args))[0]
            sizes: list[Any] = list(node.args[1] if isinstance(node.args[-1], tuple | list) else node.args[1:])  # type: ignore[arg-type]
            places = [
                n
                for n, size in enumerate(sizes)
                if type(size) is int and size > 1 and not size * tensor.numel() % before
            ]
            if tensor.numel() != before and places and -1 not in sizes[1:]:
                place = next((n for n in places if n), places[0])
                sizes[place] = sizes[place] * tensor.numel() // before
                node.args = (node.args[0], tuple(sizes))
        return super().run_node(node)
