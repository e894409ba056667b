"""Anyone's torch model as a `Network`."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from regrow.driver.masks import Masks
from regrow.driver.parts import ModelPart, ModelWeights
from regrow.driver.recorder import Recorder
from regrow.driver.units import HiddenLayers
from regrow.errors import InputError
from regrow.models.averages import averages_of
from regrow.models.coupling import couplings
from regrow.models.layers import Layer, Trained, chosen_weights, named_parameters, trained_by
from regrow.views import Choice, Network
from regrow.views.network import Saved

Value = TypeVar("Value")
Kind = TypeVar("Kind", bound=ModelPart)


class ModelNetwork(Network):
    """`ranks` are the processes that train the model together, if there are several."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        averages: nn.Module | Sequence[nn.Module],
        ranks: ProcessGroup | None,
        spill: Callable[[], None],
    ) -> None:
        self.model, self.optimizers, self.ranks = model, optimizers, ranks
        self.averages = averages_of(model, averages)
        self.masks, self.recorder = Masks(self.averages), Recorder(model, spill)
        self.parameters = named_parameters(model)
        self.learning: dict[int, bool] = {}
        """By id: whether a parameter has had a gradient, and was not frozen at its optimizer's latest step."""
        self.loss_factor = 1.0
        """The latest step's passes, over its loss scale."""
        self.default_seed = self.first_ranks(torch.initial_seed() % 2**63)

    def weights(self, choice: Choice, saved: Saved, keep_zeros: bool) -> ModelWeights:
        def part(trained: Trained) -> ModelWeights:
            weights = chosen_weights(self.model, choice.layers, trained)
            return ModelWeights(self, choice, saved, trained, weights, keep_zeros)

        return self._as_saved(part, saved)

    def units(self, choice: Choice, saved: Saved) -> HiddenLayers:
        def part(trained: Trained) -> HiddenLayers:
            coupled = couplings(self.model, choice.layers, Layer, "replaced", trained)
            return HiddenLayers(self, choice, saved, trained, coupled)

        return self._as_saved(part, saved)

    def parameter_count(self) -> int:
        averaged = {id(p) for p in chain.from_iterable(average.module.parameters() for average in self.averages)}
        return sum(p.numel() for p in self.model.parameters() if id(p) not in averaged)

    def first_ranks(self, value: Value) -> Value:
        box = [value]
        if self.ranks:
            torch.distributed.broadcast_object_list(box, group=self.ranks, group_src=0)
        return box[0]

    def _as_saved(self, part: Callable[[Trained], Kind], saved: Saved) -> Kind:
        """A run that carries on keeps its layers, whatever has been frozen or unfrozen since it began."""
        now = trained_by(self.model, self.optimizers)
        if "layers" not in saved and "mask" not in saved:
            return part(now)
        names = saved.get("trained", self.parameters)  # Format 1 took all layers to be trained.
        then = {id(self.parameters[name]) for name in names if name in self.parameters}
        for trained in (lambda parameter: id(parameter) in then), now:
            if (candidate := part(trained)).matches(saved):
                return candidate
        earlier = ", ".join(f"{name} {list(shape)}" for name, shape in saved.get("layers", {}).items())
        raise InputError(
            f"The Callback's saved state is from other layers than it has now{f': {earlier}' if earlier else ''}. "
            "Choose those again, or load only the model's weights and use a new Callback."
        )
