"""The state that a method keeps for a criterion, an estimator or a generator."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

from regrow.errors import one_of

Reduction = Literal["mean", "sum", "max", "min", "none"]
State = dict[str, Tensor]
States = dict[str, State]
"""A method's whole state, in named groups."""


@dataclass(frozen=True)
class Field:
    """A first value of state, and how a step combines what its accumulated batches and DDP's ranks made of it.

    Each batch moves its own copy of the field. A bare tensor in place of a Field is combined by "mean" if it is
    floating, and otherwise by "max". The idea is that of `add_state` in torchmetrics.

    Args:
        initial: The value before the first step.
        reduce: "mean", "max" or "min" of the copies; "sum" of their changes; or "none", for which the batches move
            the field itself in turn, and each rank keeps its own.

    Example:
        >>> state = {"size": torch.zeros(1, 5), "examples": Field(torch.tensor(0), reduce="sum")}
        >>> [Field.of(value).reduce for value in state.values()]
        ['mean', 'sum']
    """

    initial: Tensor
    reduce: Reduction

    def __post_init__(self) -> None:
        one_of("reduce", self.reduce, get_args(Reduction))

    @classmethod
    def of(cls, value: "Tensor | Field") -> "Field":
        return value if isinstance(value, Field) else cls(value, "mean" if value.is_floating_point() else "max")


Fields = Mapping[str, Tensor | Field]
