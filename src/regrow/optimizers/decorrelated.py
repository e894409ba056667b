"""Keeps the correlated units, and decorrelates their learning (Shah 2023, ch. 7)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from regrow.driver.network import ModelNetwork
from regrow.engine import Method
from regrow.engine.schedules import Periodic
from regrow.errors import InputError, fraction, positive, whole
from regrow.models.layers import Selection
from regrow.ops import directions, random, regression
from regrow.ops.updates import Factored, Layer, Preconditioner, Step
from regrow.optimizers import annealing
from regrow.optimizers.base import UpdateRule
from regrow.views import Field, Needs, Network, View
from regrow.views.state import Fields, State, States

_SPARE = 4
"""Directions that are followed beyond the rank, so that the last ones that count are accurate."""
_LEAST_SHARE = 0.05
"""Of the trace of C. No direction ends below it at the largest gain, or inputs of low rank would stop all learning."""
_ROWS = 256
"""About as many of a step's examples and positions are looked at."""


class Decorrelated(UpdateRule):
    """In each layer's gradient d * x', replaces the input x by P * x. The forward pass stays as it is.

    C holds the recent second moments of x, which ends in a 1 if there is a bias. P shrinks C's `rank` leading
    directions to the size of the next one. It is then scaled up, to give x' P x the mean of x' x.
    A step then moves its own example's output as far as before, and those of the others less.

    This is a low-rank form of the input factor of K-FAC (Martens and Grosse, 2015), which FOOF (Benzing, 2022) uses
    alone. P comes from past steps only. For a convolution, x is a patch.

    Args:
        rank: How many directions are shrunk. Far more than the default amplify noise.
        every: Steps between estimates of P. Until the first, P changes nothing.
        decay: Of C, at each estimate.
        max_gain: The most by which P is scaled up. Above the default, lower a step size that is near its limit.
        anneal: P is also multiplied by this power of the ratio, at most 4, of the recent to the usual squared gradient
            at the layers' outputs. Steps are then long just after a change of task, and short once it is learned.
        first_gain: On a plasticity task, a further factor on the first layer's P.
        first_l2: There, more weight decay for the first layer, so that it forgets what the inputs used to mean.
        layers: Names, patterns or types. By default, all that an optimizer trains, but for embeddings.
        seed: Of the first directions. By default, torch's initial seed.
        exclude: Names, patterns or types of layers to leave alone.

    Example:
        >>> _ = train(model, decorrelated := Decorrelated(rank=2, every=5))
        >>> first, second = decorrelated.preconditioners
        >>> second.basis.shape  # Seeds, groups of rows, 16 inputs and a bias, and the rank.
        torch.Size([1, 1, 17, 2])
    """

    def __init__(
        self,
        rank: int = 12,
        every: int = 100,
        decay: float = 0.5,
        max_gain: float = 2.0,
        anneal: float = 0.0,
        first_gain: float = 1.0,
        first_l2: float = 0.0,
        layers: Selection = None,
        seed: int | None = None,
        exclude: Selection = None,
    ) -> None:
        super().__init__(layers, seed, exclude)
        self.rank, self.schedule = whole("rank", rank, least=0), Periodic(every)
        self.decay = fraction("decay", decay, zero=True)
        self.max_gain, self.anneal = positive("max_gain", max_gain), positive("anneal", anneal, zero=True)
        if self.max_gain < 1:
            raise InputError(f"max_gain must be at least 1, not {max_gain!r}.")
        self.first_gain, self.first_l2 = positive("first_gain", first_gain), positive("first_l2", first_l2, zero=True)

    @property
    def preconditioners(self) -> list[Preconditioner]:
        """Each layer's P."""
        return [_preconditioner(state) for state in self._layer_states(self.state)]

    def adjust(self, layers: Sequence[Layer], step: Step) -> None:
        for layer in layers:
            _preconditioner(self.state[f"layer {layer.place}"]).apply_(layer.gradients)
            if self.first_l2 and not layer.place:
                layer.gradients.add_(layer.weights, alpha=self.first_l2)

    def for_kernel(self) -> Factored:
        return Factored(own := self.preconditioners, [self.first_l2, *[0.0] * (len(own) - 1)])

    def check(self, network: Network, methods: Sequence[Method]) -> None:
        super().check(network, methods)
        if isinstance(network, ModelNetwork) and (self.first_gain != 1 or self.first_l2):
            raise InputError(
                "first_gain and first_l2 serve the plasticity tasks. Give your first layer a parameter group of the "
                "optimizer instead, with its own lr and weight_decay."
            )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for state in self._layer_states(state_dict["state"]):
            if (rank := state["cuts"].shape[2]) != min(state["basis"].shape[2] - 1, self.rank):
                raise InputError(f"The saved state has rank={rank}. Give that rank, or start without the state.")
        super().load_state_dict(state_dict)

    def needs(self, step: int) -> Needs:
        return Needs.INPUTS | (Needs.GRADIENTS if self.anneal else Needs.NOTHING)

    def next_event(self, step: int) -> int:
        return self.schedule.next_event(step)

    def initial(self, view: View) -> Mapping[str, Fields]:
        states = {**super().initial(view), "annealing": annealing.initial(view)}
        for layer, width in enumerate(self.part.widths):
            keys, groups = random.keys(view.seeds, f"directions of layer {layer}"), view.row_groups(layer)
            basis = directions.random_basis(keys, groups, width, min(width, self.rank + _SPARE)).to(view.device)
            states[f"layer {layer}"] = {
                "basis": Field(basis, "none"),
                "cuts": Field(basis.new_zeros((*basis.shape[:2], min(width - 1, self.rank))), "none"),
                "gain": Field(basis.new_ones(basis.shape[:2]), "none"),
                "products": torch.zeros_like(basis),
                "trace": basis.new_zeros(basis.shape[:2]),
            }
        return states

    def observe(self, state: States, view: View) -> None:
        if self.anneal:
            annealing.observe(state["annealing"], view)
        for layer, own in enumerate(self._layer_states(state)):
            for groups, rows in view.input_groups(layer, _ROWS):
                if count := rows.shape[2]:
                    products, squares = directions.moments(rows, own["basis"][:, groups])
                    own["products"][:, groups].add_(products, alpha=view.steps / count)
                    own["trace"][:, groups].add_(squares, alpha=view.steps / count)

    def act(self, view: View) -> None:
        if self.schedule.due(view.stop):
            self.part.require_observed()
            with regression.blas_threads(1):
                for state in (states := self._layer_states(self.state)):
                    self._estimate(state)
            states[0]["gain"].mul_(self.first_gain)
            if self.anneal:
                ratio = annealing.ratio_at_event(self.state["annealing"], self.schedule.count(view.stop))
                factors = ratio.new_tensor([own**self.anneal for own in ratio.tolist()])  # Torch rounds by position.
                for state in states:
                    state["gain"].mul_(factors[:, None])

    def shortfall(self, steps: int) -> str | None:
        if self.schedule.first >= steps:
            return f"changes nothing before step {self.schedule.first:,}, and the run has {steps:,}. Lower `every`."
        return None

    def _estimate(self, state: State) -> None:
        values, vectors = directions.eigenpairs(state["basis"], state["products"])
        rank, trace = state["cuts"].shape[2], np.nan_to_num(state["trace"].cpu().numpy()).clip(min=1e-30)
        leading, floor = values[..., :rank], _LEAST_SHARE / self.max_gain * trace
        target = np.maximum(values[..., rank], floor)[..., None]
        excess = (leading - target).clip(0)
        found = {
            "cuts": excess / np.maximum(leading, target),
            "gain": 1 / (1 - excess.sum(axis=2) / trace).clip(1 / self.max_gain),
            "basis": vectors,
            "products": vectors * (self.decay * values[:, :, None]),
            "trace": self.decay * trace,
        }
        state |= {name: torch.from_numpy(own.astype(np.float32)).to(state[name].device) for name, own in found.items()}

    @staticmethod
    def _layer_states(states: States) -> list[State]:
        return [state for name, state in states.items() if name.startswith("layer ")]


def _preconditioner(state: State) -> Preconditioner:
    return Preconditioner(state["basis"][..., : state["cuts"].shape[2]], state["cuts"], state["gain"])
