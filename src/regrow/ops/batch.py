"""Traces of one layer's weights over one mini-batch. `trace` and `weights` are matrices [outputs, inputs]."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from regrow.ops import kernels
from regrow.ops.backend import at_once, has_kernel

Form = Literal["plain", "abs", "square"]
FORMS: dict[Form, Callable[[Tensor], Tensor]] = {"plain": torch.positive, "abs": torch.abs, "square": torch.square}
_CODES = {form: code for code, form in enumerate(FORMS)}
_ROWS_IN_CACHE = 4096


class Update(NamedTuple):
    """`trace <- kept * trace + scale * form(weights) * factors`, in place, for factors that are still to be given."""

    trace: Tensor
    kept: float
    form: Form
    weights: Tensor
    scale: float

    def by(self, factors: Tensor) -> None:
        """`factors` may have fewer rows, each of which then serves an equal group of the outputs."""
        trace, kept, form, weights, scale = self
        if has_kernel(trace):
            kernels.batch.update(trace, kept, _CODES[form], weights.contiguous(), scale, factors.contiguous())
            return
        groups = (len(factors), -1)
        grouped = (trace if kept == 1 else trace.mul_(kept)).unflatten(0, groups)
        grouped.addcmul_(FORMS[form](weights).unflatten(0, groups), factors[:, None], value=scale)

    def by_gradients(self, slopes: Tensor, inputs: Tensor) -> None:
        """The factors are the sum of form(each example's own gradient), from float32 patches.

        Those are [examples, groups, positions, outputs or inputs of a group].
        """
        (trace, kept, form, weights, scale), (_, groups, positions, _) = self, slopes.shape
        if has_kernel(trace) and groups == 1:
            patches = slopes.contiguous(), inputs.contiguous()
            kernels.batch.update_by_gradients(trace, kept, _CODES[form], weights.contiguous(), scale, *patches)
        elif positions == 1:  # One outer product an example, so the form can be taken first.
            left, right = (FORMS[form](part[:, :, 0]).transpose(0, 1) for part in (slopes, inputs))
            self.by((left.mT @ right).flatten(0, 1))
        else:
            self.by(FORMS[form](slopes.mT @ inputs).sum(dim=0).flatten(0, 1))


def examples_at_once(weights: Tensor, groups: int, positions: int) -> int:
    """For `Update.by_gradients`. The kernel stores no example's gradient, and torch does for several positions."""
    if has_kernel(weights) and groups == 1:
        return max(1, _ROWS_IN_CACHE // positions)
    return at_once((positions > 1) * weights.numel() + groups * positions * weights.shape[1], weights.device)


def column_means(rows: Tensor, form: Form) -> Tensor:
    """[1, columns] float32 means of form(`rows`)."""
    if has_kernel(rows) and rows.dtype == torch.float32:
        out = rows.new_empty((1, rows.shape[1]))
        kernels.batch.column_means(out, rows.contiguous(), _CODES[form])
        return out
    return FORMS[form](rows.float() if form == "square" else rows).mean(dim=0, keepdim=True, dtype=torch.float32)
