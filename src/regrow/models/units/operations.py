"""What torch's functions do to the units of their inputs, by their names."""

from functools import cache
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_leaves

Kind = Literal[
    "pointwise", "cast", "movement", "spatial", "reduction", "norm", "glu", "attention", "softmax", "fresh", "other"
]

_POINTWISE = {
    *("relu6", "hardswish", "hardtanh", "hardsigmoid", "selu", "celu", "elu", "softsign", "softplus", "tanhshrink"),
    *("log_sigmoid", "threshold", "gelu", "silu", "mish", "leaky_relu", "rrelu", "truediv", "rdiv", "rtruediv", "clip"),
    *("radd", "rmul", "rsub", "rpow", "iadd", "imul", "isub", "idiv", "itruediv", "multiply", "divide", "subtract"),
}
_CASTS = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16"),
    *("contiguous", "clone", "detach", "data", "cpu"),
}
_MOVEMENTS = {
    *("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "T", "mT", "movedim", "moveaxis", "swapaxes"),
    *("expand", "expand_as", "repeat", "repeat_interleave", "flip"),
    *("getitem", "narrow", "select", "index_select", "chunk", "split", "tensor_split", "unbind", "roll", "unfold"),
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack"),
    *("channel_shuffle", "pixel_shuffle", "pixel_unshuffle"),
}
_REDUCTIONS = {"mean", "sum", "amax", "amin", "max", "min", "var", "std", "var_mean", "norm", "linalg_vector_norm"}
_NORMS = {"batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm", "prelu", "normalize"}
SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub", "subtract"}
PRODUCTS = {"mul", "rmul", "imul", "multiply"}


def name_of(function: Any) -> str:
    """Without the underscores of operators and of in-place forms."""
    name = getattr(function, "__name__", "")
    return (function.__self__.__name__ if name == "__get__" else name).strip("_")


def in_place(function: Any) -> bool:
    """For a function that moves entries, such as `squeeze_`."""
    name = getattr(function, "__name__", "")
    return name.endswith("_") and not name.endswith("__")


def title(name: str) -> str:
    """As its module is called."""
    return name.title().replace("_", "")


@cache
def kind_of(name: str) -> Kind:
    if name in _CASTS or "dropout" in name:
        return "cast"
    if "pool" in name or name in ("interpolate", "pad"):
        return "spatial"
    if name.startswith("new_") or name == "grad":
        return "fresh"
    kinds: dict[Kind, set[str]] = {"movement": _MOVEMENTS, "reduction": _REDUCTIONS, "norm": _NORMS, "glu": {"glu"}}
    kinds |= {"attention": {"scaled_dot_product_attention", "matmul", "bmm"}, "softmax": {"softmax"}}
    if found := next((kind for kind, names in kinds.items() if name in names), None):
        return found
    overloads = getattr(torch.ops.aten, name, None)
    tags = [getattr(overloads, each).tags for each in overloads.overloads()] if hasattr(overloads, "overloads") else []  # type: ignore[union-attr]
    pointwise = name in _POINTWISE or name.endswith("_like") or any(torch.Tag.pointwise in each for each in tags)
    return "pointwise" if pointwise else "other"


def keeps_a_constant(name: str, arguments: Any, keywords: Any) -> bool:
    """Whether a pool or a reduction gives back a constant as it is."""
    if name.startswith("avg_pool"):
        given = dict(zip(("padding", "ceil_mode", "", "divisor_override"), arguments[3:], strict=False)) | keywords
        return not any(tree_leaves([given.get(key) for key in ("padding", "divisor_override")]))
    return name in ("mean", "amax", "amin", "max", "min", "interpolate") or "max_pool" in name or "adaptive" in name


def spatial_axes(name: str, arguments: Any, keywords: Any) -> list[int]:
    """Those along which a pool, a padding or a resizing mixes or moves entries."""
    rank = arguments[0].dim()
    if name == "pad":
        sides = keywords.get("pad", *arguments[1:2])
        return [rank - 1 - place // 2 for place, side in enumerate(sides) if side]
    spatial = next((int(letter) for letter in name if letter.isdigit()), rank - 2)
    return list(range(rank - spatial, rank))


def reduced_axes(name: str, arguments: Any, keywords: Any) -> list[int]:
    rank, place = arguments[0].dim(), 2 if "norm" in name else 1
    axes = keywords.get("dim", keywords.get("axis", arguments[place] if len(arguments) > place else None))
    if axes is None or isinstance(axes, bool):
        return list(range(rank))
    return [axis % rank for axis in ([axes] if isinstance(axes, int) else axes)]
