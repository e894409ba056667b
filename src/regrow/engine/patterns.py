"""N:M sparsity."""

import re

import torch
from torch import Tensor

from regrow.errors import InputError, fraction
from regrow.ops import selection


class Pattern:
    """At most N remain of a unit's weights from each M consecutive inputs, or channels at one place of a kernel."""

    def __init__(self, text: str) -> None:
        match = re.fullmatch(r"(\d+):(\d+)", text) if isinstance(text, str) else None
        if not match or not 0 < int(match[1]) < int(match[2]):
            raise InputError(f'pattern must be a string "N:M" with 0 < N < M, such as "2:4", not {text!r}.')
        self.text, self.kept, self.group = text, int(match[1]), int(match[2])

    def sparsity(self, given: float | None) -> float:
        """1 - N / M. One that is `given` must agree, to two decimals."""
        own = 1 - self.kept / self.group
        if given is not None and abs(fraction("sparsity", given, zero=True, one=True) - own) > 0.005:
            raise InputError(f"pattern {self.text} means a sparsity of {own:.4g}, not {given}. Leave out `sparsity`.")
        return own

    def check(self, inputs: dict[str, int]) -> None:
        """Of each layer, by name."""
        if odd := [f"{name or 'the model'} ({count})" for name, count in inputs.items() if count % self.group]:
            raise InputError(
                f"pattern {self.text} needs a multiple of {self.group} inputs or channels for each unit, "
                f"which these layers lack: {', '.join(odd)}. Leave them out with `exclude`."
            )

    def excess(self, mask: Tensor, kernel_size: int) -> int:
        """How many more of the first seed's weights must go. `mask` is [S, outputs, fan-in]."""
        return int((self._groups(mask[0], kernel_size).sum(dim=-1) - self.kept).clamp(min=0).sum())

    def among_excess(self, scores: Tensor, mask: Tensor, kernel_size: int) -> Tensor:
        """`scores` [S, outputs, fan-in], but infinite for the N best of each group, which stay."""
        places = selection.places(self._groups(scores, kernel_size), self._groups(~mask, kernel_size))
        return scores.masked_fill(places.mT.flatten(-3) >= self.group - self.kept, torch.inf)

    def _groups(self, rows: Tensor, kernel_size: int) -> Tensor:
        return rows.unflatten(-1, (-1, self.group, kernel_size)).mT
