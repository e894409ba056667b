"""The classifier of the BCAP experiments."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from regrow.errors import flag, fraction, one_of
from regrow.ops import random

ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "gelu": nn.GELU}


class QuickDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return random.dropout(input, self.p, self.training)


class DropConnect(nn.Linear):
    """Drops weights in training (Wan et al., 2013). Here a batch shares one mask, and inference uses the mean."""

    rate = 0.5

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, random.dropout(self.weight, self.rate, self.training), self.bias)


def perceptron(
    sizes: Sequence[int],
    activation: str,
    dropout: float = 0.0,
    input_dropout: float = 0.0,
    drop_connect: float = 0.0,
    batch_norm: bool = False,
) -> nn.Sequential:
    """`sizes` runs from the inputs to the classes. DropConnect acts on the hidden layers' incoming weights."""
    for name, rate in {"dropout": dropout, "input_dropout": input_dropout, "drop_connect": drop_connect}.items():
        fraction(name, rate, zero=True)
    modules: list[nn.Module] = [nn.Flatten(), QuickDropout(input_dropout)]
    for inputs, outputs in pairwise(sizes[:-1]):
        layer = (DropConnect if drop_connect else nn.Linear)(inputs, outputs)
        if isinstance(layer, DropConnect):
            layer.rate = drop_connect
        modules += [layer, *[nn.BatchNorm1d(outputs)] * flag("batch_norm", batch_norm)]
        modules += [ACTIVATIONS[one_of("activation", activation, ACTIVATIONS)](), QuickDropout(dropout)]
    return nn.Sequential(*modules, nn.Linear(sizes[-2], sizes[-1]))
