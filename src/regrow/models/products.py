"""The ways in which a layer applies its weight, as torch's functions show them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd


@dataclass(frozen=True)
class Wiring:
    """A convolution over `kernel`, or with no kernel a matrix product. An embedding's inputs are one-hot indices.

    A `transposed` weight has its inputs on its first axis. `padding` has both sides of each axis, in order.
    """

    transposed: bool = False
    embedding: bool = False
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    groups: int = 1
    padding_mode: str = "zeros"

    @property
    def unit_axis(self) -> int:
        """Of its inputs and outputs."""
        return -1 - len(self.kernel)

    @property
    def has_gaps(self) -> bool:
        """Zero padding, or a transposed convolution's strides, make a constant's effect differ from place to place."""
        padded = self.padding_mode == "zeros" and any(map(any, self.padding))
        return bool(self.kernel) and (self.transposed or padded)


LINEAR, TRANSPOSED, EMBEDDING = Wiring(), Wiring(transposed=True), Wiring(transposed=True, embedding=True)


class Product(NamedTuple):
    wiring: Wiring
    inputs: Tensor
    weight: Tensor
    bias: Tensor | None = None


def is_from_transformers(module: nn.Module, name: str) -> bool:
    """`isinstance` for the class of that name in `transformers`, which need not be installed."""
    return any(kind.__name__ == name and kind.__module__.startswith("transformers") for kind in type(module).__mro__)


def is_gpt2_linear(module: nn.Module) -> bool:
    return is_from_transformers(module, "Conv1D")


def is_layer(module: nn.Module) -> bool:
    """Whether it has one weight, and units."""
    return isinstance(module, nn.Linear | _ConvNd) or is_gpt2_linear(module)


def wiring_of(layer: Any) -> Wiring:
    if isinstance(layer, _ConvNd):
        settings = layer.stride, layer.padding, layer.dilation, layer.groups
        return _convolution(layer.weight, layer.transposed, *settings, layer.padding_mode)
    return EMBEDDING if isinstance(layer, nn.Embedding) else TRANSPOSED if is_gpt2_linear(layer) else LINEAR


def is_plain(layer: nn.Module) -> bool:
    """Whether its call is just the product that `wiring_of` describes."""
    homes = [getattr(layer, name).__module__ for name in ("forward", "_conv_forward") if hasattr(layer, name)]
    plain = all(home.startswith("torch.nn.modules.") or home == "transformers.pytorch_utils" for home in homes)
    return plain and (is_layer(layer) or isinstance(layer, nn.Embedding))


def product_of(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Product | None:
    """What a call of a torch function does, if it may apply a weight."""
    name = getattr(function, "__name__", "").strip("_")
    if name not in _PARAMETERS:
        return None
    given = dict(zip(_PARAMETERS[name], arguments, strict=False)) | dict(keywords)
    inputs, weight, bias = given.get("input"), given.get("weight"), given.get("bias")
    if not (isinstance(inputs, Tensor) and isinstance(weight, Tensor)):
        return None
    if name.startswith("conv"):
        settings = (given.get(key, int(key != "padding")) for key in ("stride", "padding", "dilation", "groups"))
        return Product(_convolution(weight, "transpose" in name, *settings), inputs, weight, bias)
    if weight.dim() != 2:
        return None
    wiring = {"linear": LINEAR, "embedding": EMBEDDING}.get(name, TRANSPOSED)
    base = weight._base
    if base is not None and not wiring.embedding and not weight.is_contiguous() and weight.T.shape == base.shape:
        return Product(LINEAR if wiring.transposed else TRANSPOSED, inputs, base, bias)  # As in `x @ weight.T`.
    return Product(wiring, inputs, weight, bias)


def _convolution(
    weight: Tensor, transposed: bool, stride: Any, padding: Any, dilation: Any, groups: int, mode: str = "zeros"
) -> Wiring:
    kernel = tuple(weight.shape[2:])

    def each(value: Any) -> tuple[int, ...]:
        values = (value,) if isinstance(value, int) else tuple(value)
        return values * (len(kernel) // len(values))

    if padding == "same":
        totals = [gap * (size - 1) for gap, size in zip(each(dilation), kernel, strict=True)]
        sides = tuple((total // 2, total - total // 2) for total in totals)
    else:
        sides = tuple((side, side) for side in each(0 if padding == "valid" else padding))
    return Wiring(transposed, False, kernel, each(stride), each(dilation), sides, groups, mode)


_FIRST = "input", "weight", "bias", "stride", "padding"
_PARAMETERS = {
    **{f"conv{rank}d": (*_FIRST, "dilation", "groups") for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": (*_FIRST, "output_padding", "groups", "dilation") for rank in (1, 2, 3)},
    **dict.fromkeys(("matmul", "mm", "embedding"), _FIRST[:2]),
    "linear": _FIRST[:3],
    "addmm": ("bias", "input", "weight"),
}
