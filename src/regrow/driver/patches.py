"""A Linear or Conv layer as plain matrix products, one for each example, group and position."""

from torch import Tensor, nn

from regrow.models.layers import Layer


def input_patches(layer: Layer, inputs: Tensor) -> Tensor:
    """[examples, groups, positions, fan-in] from a layer's inputs, with the examples first."""
    if isinstance(layer, nn.Linear):
        return inputs.reshape(len(inputs), 1, -1, inputs.shape[-1])
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    patches, rank = nn.functional.pad(inputs, layer._reversed_padding_repeated_twice, mode), len(layer.stride)
    for axis, (size, stride, gap) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        patches = patches.unfold(2 + axis, (size - 1) * gap + 1, stride)[..., ::gap]
    patches = patches.unflatten(1, (layer.groups, -1)).movedim(2, 2 + rank)
    return patches.flatten(2, 1 + rank).flatten(3)


def output_patches(layer: Layer, outputs: Tensor) -> Tensor:
    """[examples, groups, positions, outputs of a group]."""
    if isinstance(layer, nn.Linear):
        return outputs.reshape(len(outputs), 1, -1, outputs.shape[-1])
    return outputs.flatten(2).unflatten(1, (layer.groups, -1)).mT
