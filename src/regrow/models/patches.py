"""A layer as plain matrix products, one for each example, group and position."""

from torch import Tensor, nn

from regrow.models.products import Wiring


def input_patches(wiring: Wiring, inputs: Tensor, output_size: tuple[int, ...]) -> Tensor:
    """[examples, groups, positions, fan-in] from a layer's inputs, with the examples first."""
    if not wiring.kernel:
        return inputs.reshape(len(inputs), 1, -1, inputs.shape[-1])
    rank, strides, padding = len(wiring.kernel), wiring.stride, wiring.padding
    if wiring.transposed:
        inputs, strides, padding = _spread(wiring, inputs, output_size)
    mode = "constant" if wiring.padding_mode == "zeros" else wiring.padding_mode
    patches = nn.functional.pad(inputs, [side for sides in reversed(padding) for side in sides], mode)
    for axis, (size, stride, gap) in enumerate(zip(wiring.kernel, strides, wiring.dilation, strict=True)):
        patches = patches.unfold(2 + axis, (size - 1) * gap + 1, stride)[..., ::gap]
    patches = patches.flip(list(range(-rank, 0))) if wiring.transposed else patches
    patches = patches.unflatten(1, (wiring.groups, -1)).movedim(2, 2 + rank)
    return patches.flatten(2, 1 + rank).flatten(3)


def output_patches(wiring: Wiring, outputs: Tensor) -> Tensor:
    """[examples, groups, positions, outputs of a group]."""
    if not wiring.kernel:
        return outputs.reshape(len(outputs), 1, -1, outputs.shape[-1])
    return outputs.flatten(2).unflatten(1, (wiring.groups, -1)).mT


def _spread(
    wiring: Wiring, inputs: Tensor, output_size: tuple[int, ...]
) -> tuple[Tensor, tuple[int, ...], tuple[tuple[int, int], ...]]:
    """A transposed convolution is a plain one, flipped, on inputs with zeros between. Gives its arguments."""
    sizes = [(size - 1) * stride + 1 for size, stride in zip(inputs.shape[2:], wiring.stride, strict=True)]
    spread = inputs.new_zeros((*inputs.shape[:2], *sizes))
    spread[(slice(None),) * 2 + tuple(slice(None, None, stride) for stride in wiring.stride)] = inputs
    axes = zip(sizes, output_size, wiring.kernel, wiring.dilation, wiring.padding, strict=True)
    padding = tuple(((k - 1) * gap - side, wanted - size + side) for size, wanted, k, gap, (side, _) in axes)
    return spread, (1,) * len(sizes), padding
