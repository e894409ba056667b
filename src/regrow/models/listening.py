"""Hears each product that a module computes, whatever its `forward` does around it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from regrow.models.products import Product, is_plain, product_of, wiring_of
from regrow.models.taps import Tap


class Heard(NamedTuple):
    """Inside attention the rows come sequence first, and `examples` says how many examples they are of."""

    product: Product
    output: Tensor
    examples: int | None = None

    @property
    def batched_inputs(self) -> Tensor:
        """With an axis of examples, which torch's layers let a single one go without."""
        wiring, inputs = self.product[:2]
        return inputs if inputs.dim() > -wiring.unit_axis else inputs[None]

    @property
    def output_size(self) -> tuple[int, ...]:
        """Along each axis of a convolution's kernel."""
        return tuple(self.output.shape[self.output.dim() - len(self.product.wiring.kernel) :])


Listener = Callable[[Heard], Tensor | None]
"""It may return a tensor to take the output's place."""


def listen(module: nn.Module, listener: Listener) -> list[RemovableHandle]:
    if is_plain(module):
        wiring = wiring_of(module)

        def hear(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Tensor) -> Tensor | None:
            inputs = arguments[0] if arguments else next(iter(keywords.values()))
            return listener(Heard(Product(wiring, inputs, layer.weight), output))

        return [module.register_forward_hook(Tap(hear), with_kwargs=True)]
    mode = _Products(listener)
    return [
        module.register_forward_pre_hook(Tap(partial(_enter, mode))),
        module.register_forward_hook(Tap(partial(_leave, mode)), always_call=True),
    ]


def callers(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """For each layer that is applied without being called, the module to listen to in its place."""
    return {module.out_proj: module for module in model.modules() if isinstance(module, nn.MultiheadAttention)}


@contextmanager
def hearing(model: nn.Module, layers: Iterable[nn.Module], listener: Listener) -> Iterator[None]:
    """Meanwhile `listener` hears the products of these layers of the model, and of any attention around them."""
    around = callers(model)
    with ExitStack() as hooks:
        for module in dict.fromkeys(around.get(layer, layer) for layer in layers):
            for handle in listen(module, listener):
                hooks.enter_context(handle)
        yield


def _enter(mode: TorchFunctionMode, *_: Any) -> None:
    mode.__enter__()


def _leave(mode: TorchFunctionMode, *_: Any) -> None:
    remove_mode(mode)


def remove_mode(mode: TorchFunctionMode) -> None:
    """From wherever it is on torch's stack, if it is there."""
    stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


class _Products(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self._examples: int | None = None

    @torch.compiler.disable
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is functional.multi_head_attention_forward:
            self._examples = arguments[0].shape[1] if arguments[0].dim() == 3 else 1
            try:
                with self:
                    return _open_attention()(*arguments, **keywords)
            finally:
                self._examples = None
        output = function(*arguments, **keywords)
        if product := product_of(function, arguments, keywords):
            replacement = self._listener(Heard(product, output, self._examples))
            return output if replacement is None else replacement
        return output


@cache
def _open_attention() -> Callable[..., Any]:
    """Torch's own attention, which does not hand itself to a mode as one call. The mode then sees its projections."""
    original: Any = functional.multi_head_attention_forward
    names = original.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(original.__code__, names, original.__name__, original.__defaults__, original.__closure__)
