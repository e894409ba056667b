"""What a rule that changes SGD's update is given, and how it describes itself to the CPU kernels."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

PULL, PERTURB, CLIP, GATE, ADAM = range(5)
Step = int | Tensor
"""Counts from 1. It is a tensor in a CUDA graph, which only a rule with a kernel meets."""


class Layer(Protocol):
    """One layer at one step. A rule changes its tensors in place."""

    @property
    def place(self) -> int:
        """Among the rule's layers."""

    @property
    def weights(self) -> Tensor:
        """[S, outputs, inputs], with any bias as the last input."""

    @property
    def gradients(self) -> Tensor: ...

    @property
    def memory(self) -> Tensor:
        """[S, slots, outputs, inputs]: what the rule keeps for each weight."""

    @property
    def fan_in(self) -> int: ...

    @property
    def lr(self) -> float | Tensor:
        """[inputs] where the bias has a step size of its own."""


class Preconditioner(NamedTuple):
    """P = gain * (I - basis diag(cuts) basis'), for each of G equal groups of a layer's rows."""

    basis: Tensor
    """[S, G, inputs, rank]."""
    cuts: Tensor
    """[S, G, rank]."""
    gain: Tensor
    """[S, G]."""

    def apply_(self, rows: Tensor) -> Tensor:
        """Multiplies `rows` [S, N, inputs] by P, in place."""
        grouped, basis = rows.unflatten(1, (self.basis.shape[1], -1)), self.basis.to(rows.dtype)
        along = (grouped @ basis).mul_(self.cuts[:, :, None])
        grouped.sub_(along @ basis.mT).mul_(self.gain[..., None, None])
        return rows


class Factored(NamedTuple):
    """Each layer steps by `w <- w - lr * (gradient @ P + (l2 + decay) * w)`."""

    preconditioners: Sequence[Preconditioner]
    decays: Sequence[float]


class Elementwise(NamedTuple):
    """The rule `code` of `kernels.elementwise`, with its settings and its memory [S, slots, parameters]."""

    code: int
    settings: tuple[float, ...]
    memory: Tensor


class Rule(Hashable, Protocol):
    restarts: bool
    """Whether its memory of a weight that starts anew is cleared."""
    constrains: bool
    """Whether `constrain` does anything."""

    @property
    def memory(self) -> Tensor:
        """[S, slots, parameters]."""

    @property
    def seeds(self) -> tuple[int, ...]: ...

    def adjust(self, layers: Sequence[Layer], step: Step) -> None:
        """Changes the gradients or the weights in place, before the optimizer's update."""

    def constrain(self, layers: Sequence[Layer]) -> None:
        """Changes the weights in place, after it."""

    def for_kernel(self) -> Factored | Elementwise | None:
        """The same rule as a kernel takes it, if there is one."""
