"""A streaming task's network in torch's own layers."""

from collections.abc import Sequence

from torch import Tensor, nn

from regrow.models.perceptron import ACTIVATIONS


def sequential(layers: Sequence[tuple[Tensor, Tensor | None]], activation: str) -> nn.Sequential:
    """From each layer's weights [outputs, inputs] and bias, with `activation` between the layers."""
    modules: list[nn.Module] = []
    for weights, bias in layers:
        linear = nn.Linear(weights.shape[1], weights.shape[0], bias=bias is not None, device="meta")
        linear.weight = nn.Parameter(weights.contiguous().clone())
        if bias is not None:
            linear.bias = nn.Parameter(bias.clone())
        modules += [linear, ACTIVATIONS[activation]()]
    return nn.Sequential(*modules[:-1])
