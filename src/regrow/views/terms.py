"""The terms of which a criterion builds its formula, and which every view can sum over a window."""

from dataclasses import dataclass
from typing import Literal, get_args

from regrow.errors import one_of
from regrow.ops.batch import FORMS, Form

Quantity = Literal["contribution", "loss_change", "output_change"]


@dataclass(frozen=True)
class Term:
    """`coefficient * form(quantity)`, for each weight w and each example.

    Args:
        quantity: One of these. The two changes are first-order estimates of what removing w would do.

            - "contribution": w * x, where x is the weight's input.
            - "loss_change": -w * dL/dw, for the example's own loss L.
            - "output_change": the change in the network's outputs f, along the direction of dL/df. It equals
              the loss's change over |dL/df|, and with one output it is -w * df/dw, up to its sign.
        form: "plain", "abs" or "square".
        coefficient: Any number.

    Example:
        >>> Term("contribution", "square")
        Term(quantity='contribution', form='square', coefficient=1.0)
    """

    quantity: Quantity
    form: Form = "plain"
    coefficient: float = 1.0

    def __post_init__(self) -> None:
        one_of("quantity", self.quantity, get_args(Quantity))
        one_of("form", self.form, FORMS)
