"""Tells tokens from padding, by the masks that a model is given."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

_MASKS = "attention_mask", "src_key_padding_mask", "tgt_key_padding_mask"


class Padding:
    """A mask holds within the call that it is passed to, unless that runs both an encoder and a decoder."""

    def __init__(self, model: nn.Module, layers: Iterable[nn.Module]) -> None:
        own = set(layers)
        around = (module for module in model.modules() if not own.isdisjoint(module.modules()))
        self._parameters = {module: list(inspect.signature(module.forward).parameters) for module in around}
        self._masks: list[Tensor | None] = []

    @contextmanager
    def of(self, batch: Any) -> Iterator[None]:
        """While the model runs `batch`, which may have a mask that it does not pass on."""
        self._masks = [_mask_in(batch, None) if isinstance(batch, Mapping) else None]
        with ExitStack() as hooks:
            for module, names in self._parameters.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, names), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def present(self, values: Tensor) -> Tensor | None:
        """False at the padding among `values` [..., features], if the present mask is of their tokens."""
        if (mask := self._masks[-1]) is None:
            return None
        fits = values.shape[:-1] in (mask.shape, (math.prod(mask.shape),))
        return mask.reshape(values.shape[:-1]) if fits else None

    def _enter(self, names: list[str], module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = dict.fromkeys(names) | dict(zip(names, arguments, strict=False)) | keywords
        mask = _mask_in(given, self._masks[-1])
        attention = getattr(module, "self_attn", None)
        sequence_first = isinstance(attention, nn.MultiheadAttention) and not attention.batch_first
        self._masks.append(mask.T if mask is not None and sequence_first else mask)

    def _leave(self, *_: object) -> None:
        self._masks.pop()


def _mask_in(arguments: Mapping[str, Any], outer: Tensor | None) -> Tensor | None:
    """Torch's masks are 0 at the tokens. Hugging Face's are 1, until a model has made them additive."""
    if "decoder_input_ids" in arguments or {"src", "tgt"} <= arguments.keys():
        return None
    for name in _MASKS:
        if isinstance(mask := arguments.get(name), Tensor) and mask.dim() == 2:
            return mask > 0 if name == _MASKS[0] and not (mask < 0).any() else mask == 0
    return outer
