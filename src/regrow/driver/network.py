"""Anyone's torch model as a `Network`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

from regrow.driver.hidden import HiddenLayers
from regrow.driver.layers import ModelLayers
from regrow.driver.masks import Masks
from regrow.driver.parts import ModelPart, ModelWeights, other_layers
from regrow.driver.recorder import Recorder
from regrow.models.averages import averages_of
from regrow.models.coverage import weight_coverage
from regrow.models.layers import Trained, named_parameters, trained_by
from regrow.models.weights import chosen_weights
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
        self.subject = model
        self.averages = averages_of(model, averages)
        self.masks, self.recorder = Masks(self.averages), Recorder(model, spill)
        self.parameters = named_parameters(model)
        self.learning: dict[int, bool] = {}
        """By id: whether a parameter has had a gradient, and was not frozen at its optimizer's latest step."""
        self.loss_factor = 1.0
        """The latest step's passes, over its loss scale."""
        self.default_seed = self.first_ranks(torch.initial_seed() % 2**63)

    def weights(self, choice: Choice, saved: Saved, keep_zeros: bool) -> ModelWeights:
        embeddings = "mask" in saved or saved.get("embeddings", False)  # Format 1 took layers that are tied to one.
        return self._of_weights(partial(ModelWeights, keep_zeros=keep_zeros), choice, saved, embeddings)

    def units(self, choice: Choice, saved: Saved) -> HiddenLayers:
        return self._as_saved(lambda trained: HiddenLayers(self, choice, saved, trained), saved)

    def layers(self, choice: Choice, saved: Saved) -> ModelLayers:
        return self._of_weights(ModelLayers, choice, saved)

    def parameter_count(self) -> int:
        averaged = {id(p) for p in chain.from_iterable(average.module.parameters() for average in self.averages)}
        return sum(p.numel() for p in self.model.parameters() if id(p) not in averaged)

    def first_ranks(self, value: Value) -> Value:
        box = [value]
        if self.ranks:
            torch.distributed.broadcast_object_list(box, group=self.ranks, group_src=0)
        return box[0]

    def _of_weights(self, kind: Callable[..., Kind], choice: Choice, saved: Saved, embeddings: bool = False) -> Kind:
        def part(trained: Trained) -> Kind:
            weights = chosen_weights(self.model, choice.layers, choice.exclude, trained, embeddings)
            chosen = kind(self, choice, saved, trained, weights)
            chosen.coverage = weight_coverage(self.model, weights, choice.layers, choice.exclude, trained)
            return chosen

        return self._as_saved(part, saved)

    def _as_saved(self, part: Callable[[Trained], Kind], saved: Saved) -> Kind:
        """A run that carries on keeps its layers, whatever has been frozen or unfrozen since it began."""
        now = trained_by(self.model, self.optimizers)
        if "layers" not in saved and "mask" not in saved:
            return part(now)
        known = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.MultiheadAttention | _NormBase | nn.PReLU
        then = {id(self.parameters[name]) for name in saved.get("trained", ()) if name in self.parameters}
        if "mask" in saved:  # Format 1 took all the layers that it knew to be trained.
            then = {id(p) for module in self.model.modules() if isinstance(module, known) for p in module.parameters()}
        for trained in (lambda parameter: id(parameter) in then), now:
            if (candidate := part(trained)).matches(saved):
                return candidate
        raise other_layers(saved)
