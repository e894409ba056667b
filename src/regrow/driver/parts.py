"""The layers of a torch model that one method works on."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from regrow.driver.masks import earlier_pruning
from regrow.driver.passes import Pass
from regrow.driver.view import ModelView, unobservable
from regrow.errors import InputError
from regrow.models.coverage import Coverage
from regrow.models.layers import Trained
from regrow.models.weights import Weight
from regrow.ops import selection
from regrow.views import Choice, Part
from regrow.views.network import Saved, Weights

if TYPE_CHECKING:
    from regrow.driver.network import ModelNetwork


class ModelPart(Part):
    """`weights` are the view's layers. `recorded` may hold more, and `touched` is all that the method changes."""

    sizes: Sequence[int]

    def __init__(
        self, network: "ModelNetwork", choice: Choice, saved: Saved, trained: Trained, weights: Sequence[Weight]
    ) -> None:
        self.network, self.choice, self.trained, self._saved = network, choice, trained, saved
        self.seeds = (int(saved.get("seed", network.default_seed if choice.seed is None else choice.seed)),)
        self.steps_taken = int(saved.get("position", 0))
        self.asked: set[Weight] = set()
        self.asked_gradients: set[Weight] = set()
        self.coverage = Coverage([], "")
        self.hold(weights)

    def hold(self, weights: Sequence[Weight]) -> None:
        self.weights, self.recorded = weights, list(weights)
        self.touched: Sequence[Tensor] = [weight.parameter for weight in weights]
        self.names, self.sizes = [weight.layer_name for weight in weights], [p.numel() for p in self.touched]
        self.shapes = [weight.shape for weight in weights]
        self.forget_mask()
        self.show({})

    def forget_mask(self) -> None:
        self._mask, self._mask_version = torch.empty(0), -1
        self._remaining: Tensor | None = None

    @property
    def position(self) -> int:
        return self.steps_taken

    @property
    def view(self) -> ModelView:
        return self._view

    def show(self, passes: Mapping[int, Pass]) -> None:
        """Makes the view one of a batch of the present step, from a pass for each parameter's id."""
        self._view = ModelView(self, passes)

    def start(self) -> None:
        """Brings back what was saved, once every method has been accepted."""
        network = self.network
        network.loss_factor = self._saved.get("loss_factor", network.loss_factor)
        for name, learning in self._saved.get("learning", {}).items():
            network.learning[id(network.parameters[name])] = learning

    def may_change(self, parameters: Sequence[Tensor]) -> bool:
        """Frozen ones only if they were chosen as frozen, or if all that was chosen is."""
        learning = self.network.learning
        if all(learning.get(id(parameter), True) or not self.trained(parameter) for parameter in parameters):
            return True
        return self.choice.layers is not None and not any(learning.get(id(p)) for p in self.touched)

    @property
    def changeable(self) -> list[bool]:
        return [self.may_change([weight.parameter]) for weight in self.weights]

    def mask(self) -> Tensor:
        """[1, W]."""
        if self._mask_version != (masks := self.network.masks).version:
            layers = [weight.oriented(masks.remaining(weight)).flatten() for weight in self.weights]
            self._mask, self._mask_version, self._remaining = torch.cat(layers)[None], masks.version, None
        return self._mask

    def remaining(self) -> Tensor:
        mask = self.mask()
        if self._remaining is None:
            self._remaining = selection.positions(mask)
        return self._remaining

    def require_observed(self) -> None:
        for weight in self.weights:
            probe = self.network.recorder.probes.get(id(weight.parameter))
            left_alone = probe and probe.ran and not self.may_change([weight.parameter])
            if weight in self.asked and probe and not (probe.seen or left_alone or self._was_trained(weight)):
                raise unobservable(weight)
            if weight in self.asked_gradients and probe and not probe.differentiated:
                raise InputError(
                    f"No gradient reaches {weight.name}. Unfreeze it before an event, or leave it out of `layers`."
                )

    def matches(self, saved: Saved) -> bool:
        if "layers" in saved:
            return list(saved["layers"].items()) == list(self._layers().items())
        return saved["mask"].numel() == sum(self.sizes)  # Format 1 has only one flat mask.

    def state_dict(self) -> dict[str, Any]:
        network, touched = self.network, set(map(id, self.touched))
        known = touched & network.learning.keys()
        return {
            "seed": self.seeds[0],
            "position": self.position,
            "layers": self._layers(),
            "trained": [name for name, parameter in network.parameters.items() if self.trained(parameter)],
            "learning": {name: network.learning[id(p)] for name, p in network.parameters.items() if id(p) in known},
            "loss_factor": network.loss_factor,
        }

    def _layers(self) -> dict[str, list[int]]:
        return {weight.name: list(weight.parameter.shape) for weight in self.weights}

    def _was_trained(self, weight: Weight) -> bool:
        """Then it was seen before the run was resumed."""
        return bool(self._saved.get("learning", {}).get(weight.name))


def other_layers(saved: Saved) -> InputError:
    earlier = ", ".join(f"{name} {list(shape)}" for name, shape in saved.get("layers", {}).items())
    return InputError(
        f"The Callback's saved state is from other layers than it has now{f': {earlier}' if earlier else ''}. "
        "Choose those again, or load only the model's weights and use a new Callback."
    )


class ModelWeights(ModelPart, Weights):
    def __init__(
        self,
        network: "ModelNetwork",
        choice: Choice,
        saved: Saved,
        trained: Trained,
        weights: Sequence[Weight],
        keep_zeros: bool,
    ) -> None:
        super().__init__(network, choice, saved, trained, weights)
        self._keep_zeros = keep_zeros

    def carries_on(self) -> bool:
        """Whether the model has the zeros of the saved masks, and some at all."""
        masks = self._saved.get("masks", {})
        pruned = [w.parameter[~masks[w.name].to(w.parameter.device)] for w in self.weights if w.name in masks]
        return any(map(len, pruned)) and not any(values.any() for values in pruned)

    @property
    def kernel_sizes(self) -> list[int]:
        return [math.prod(weight.wiring.kernel) for weight in self.weights]

    def start(self) -> None:
        super().start()
        if "masks" in self._saved:
            earlier = {weight: self._saved["masks"][weight.name] for weight in self.weights}
        elif "mask" in self._saved:
            earlier = dict(zip(self.weights, self._shaped(self._saved["mask"]), strict=True))
        else:
            earlier = earlier_pruning(self.weights) if self._keep_zeros else {}
        masks = self.network.masks
        for weight, remaining in earlier.items():
            masks.set(weight, masks.remaining(weight) & remaining.to(weight.parameter.device), self.network.optimizers)

    def pruned(self) -> list[int]:
        return [self.network.masks.pruned(weight) for weight in self.weights]

    def remove(self, positions: Tensor) -> None:
        self._set(positions, False)

    def restore(self, positions: Tensor, values: Tensor) -> Tensor:
        self._set(positions, True)
        if values.any():
            flat = values.new_zeros(self.mask().shape).scatter_(1, positions, values)
            for weight, own in zip(self.weights, self._shaped(flat), strict=True):
                weight.parameter.detach().add_(own)
        return positions

    def state_dict(self) -> dict[str, Any]:
        masks = {weight.name: self.network.masks.remaining(weight) for weight in self.weights}
        return super().state_dict() | {
            "masks": masks,
            "embeddings": "mask" in self._saved or self._saved.get("embeddings", False),
        }

    def _set(self, positions: Tensor, present: bool) -> None:
        if positions.numel():
            for weight, mask in zip(
                self.weights, self._shaped(self.mask().scatter(1, positions, present)), strict=True
            ):
                self.network.masks.set(weight, mask, self.network.optimizers)

    def _shaped(self, flat: Tensor) -> list[Tensor]:
        return [weight.shaped(part) for part, weight in zip(flat[0].split(self.sizes), self.weights, strict=True)]
