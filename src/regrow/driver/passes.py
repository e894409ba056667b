"""What is recorded of a weight's part in a forward and a backward pass."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from regrow.driver.runs import Arrivals, Run
from regrow.models import patches
from regrow.models.products import Wiring
from regrow.models.weights import Weight

UNRECORDED = torch.empty(0)


@dataclass(eq=False)
class Call:
    """One use of a weight. Its tensors have the examples first, and are empty unless they are needed.

    `rows` are the outputs that it computes, if not all. `applied` is the weight as it was used, if that was computed.
    """

    wiring: Wiring
    examples: int
    inputs: Tensor = UNRECORDED
    gradient: Tensor = UNRECORDED
    output_size: tuple[int, ...] = ()
    rows: tuple[int, int] | None = None
    applied: Tensor | None = None

    def input_patches(self, inputs: Tensor | None = None) -> Tensor:
        return patches.input_patches(self.wiring, self.inputs if inputs is None else inputs, self.output_size)

    def output_patches(self) -> Tensor:
        return patches.output_patches(self.wiring, self.gradient)


@dataclass
class Pass:
    """One weight's share of one backward pass. `scale` turns its gradients into those of the batch's mean loss."""

    calls: list[Call] = field(default_factory=list)
    weight_gradient: Tensor | None = None
    arrivals: Arrivals = field(default_factory=dict)
    scale: float = 1.0
    differentiated: bool = True

    def runs(self, weight: Weight) -> list[Run]:
        return [run for run in self.arrivals if id(weight.parameter) in run.parameters]
