"""The view of one mini-batch of anyone's model. It is one step, in which all examples weigh the same."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from regrow.driver import sums
from regrow.driver.patches import input_patches, output_patches
from regrow.driver.recorder import Call, Pass, runs_of
from regrow.driver.replay import Recording, without
from regrow.driver.runs import downstream, gradient_lengths
from regrow.errors import InputError
from regrow.models.layers import Layer, Weight
from regrow.models.running import unfrozen
from regrow.ops import random
from regrow.ops.batch import Update
from regrow.views import Needs, Term, View
from regrow.views.terms import Quantity
from regrow.views.units import Signals

if TYPE_CHECKING:
    from regrow.driver.parts import ModelPart

_INPUTS_AND_GRADIENTS = Needs.INPUTS | Needs.GRADIENTS


class ModelView(View):
    """S is 1. Where a weight meets several positions of an example, as in a convolution or a sequence,
    its contribution is their mean and the example's gradient is their sum. The loss is taken to be the batch's mean.
    """

    def __init__(self, part: "ModelPart", passes: Mapping[int, Pass]) -> None:
        self.part, self._passes = part, passes
        self.seeds, self.shapes, self.start, self.stop = part.seeds, part.shapes, part.position, part.position + 1
        self.signals: dict[str, Signals] = {}
        """By the name of the units, for all who ask."""
        self._multipliers: dict[tuple[object, ...], Tensor] = {}

    @property
    def weights(self) -> Tensor:
        return self.join(lambda layer: self._matrix(layer)[None])

    @property
    def mask(self) -> Tensor:
        return self.part.mask()

    @property
    def device(self) -> torch.device:
        return self.part.weights[0].parameter.device

    @property
    def remaining(self) -> Tensor:
        return self.part.remaining()

    def trace_dtype(self, decay: float) -> torch.dtype:
        """Float32 halves the cost of a step, and errs by about 6e-8 / (1 - decay) at the worst."""
        return torch.float32 if decay <= 0.9999 else super().trace_dtype(decay)

    def inputs(self, layer: int) -> Tensor:
        """Each position of each example is a row."""
        calls = self.calls(self.part.weights[layer], Needs.INPUTS)
        return self._rows([input_patches(call.layer, call.inputs) for call in calls], layer, 1)

    def output_gradients(self, layer: int) -> Tensor:
        calls, scale = self.calls(weight := self.part.weights[layer], Needs.GRADIENTS), self._pass(weight).scale
        parts = [output_patches(call.layer, call.gradient.float() * (scale * call.examples)) for call in calls]
        return self._rows(parts, layer, 0)

    def example_weights(self, decay: float, layer: int = 0) -> Tensor:
        rows = self.inputs(layer).shape[1]
        return torch.full((rows,), (1 - decay) / max(1, rows), device=self.device)

    def gradient(self) -> Tensor:
        def gradient(layer: int) -> Tensor:
            own = self._pass(self.part.weights[layer])
            kept = own.weight_gradient
            return torch.zeros_like(self._matrix(layer)) if kept is None else own.scale * kept.float()

        return self.join(lambda layer: gradient(layer)[None])

    def against_unpruned(self) -> View:
        """A network that learns is its own reference, so its loss is flat. One more pass picks a direction."""
        weights, keys = self.part.weights, random.keys(self.seeds, f"signs at {self.start}", self.device)
        parameters, recordings = [weight.parameter for weight in weights], self._recordings
        recorder = self.part.network.recorder
        with recorder.replaying(weights, _INPUTS_AND_GRADIENTS) as passes, unfrozen(parameters), torch.enable_grad():
            outputs = torch.cat([recording.replay() for recording in recordings])
            signs = random.uniform(keys, 0, len(outputs))[0].sign()
            torch.autograd.grad(outputs, parameters, signs, allow_unused=True)
        return _OwnReference(self.part, {id(p): own[0] for p, own in zip(parameters, passes, strict=True) if own})

    def trace_sum(self, decay: float, *terms: Term) -> Tensor:
        self.advance(total := torch.zeros_like(self.mask, dtype=torch.float32), decay, *terms)
        return total

    def advance(self, trace: Tensor, decay: float, *terms: Term) -> None:
        for layer, own in enumerate(trace[0].split(self.part.sizes)):
            matrix, own, kept = self._matrix(layer), own.view(self.shapes[layer]), decay
            for term in terms:
                update = Update(own, kept, term.form, matrix, (1 - decay) * term.coefficient)
                kept = 1.0 if self._add(update, self.part.weights[layer], term.quantity) else kept
            if kept != 1:
                own.mul_(kept)

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        changes, parameters = [], [weight.parameter for weight in self.part.weights]
        examples = next((own.calls[0].examples for own in map(self._pass, self.part.weights) if own.calls), 1)
        with self.part.network.recorder.replaying([], Needs.NOTHING):
            intact = self._intact
            for positions in dropped[0, 0].long():
                with without(parameters, positions):
                    changes.append((self._replay() - intact).abs().sum() / examples)
        return torch.stack(changes)[None, None]

    def calls(self, weight: Weight, needs: Needs) -> list[Call]:
        """None at all if the batch did not train the layer. Raises if its use cannot be seen."""
        probe, calls = self.part.network.recorder.probes.get(id(weight.parameter)), self._pass(weight).calls
        if self._passes and not self._was_recorded(weight, needs):
            raise InputError(f"A criterion reads what its `needs` leave out. Add {needs} to them.")
        self.part.asked.add(weight)
        hidden_use = probe and probe.differentiated and not probe.seen
        if hidden_use or not all(isinstance(owner, Layer) for owner in weight.owners):
            raise unobservable(weight)
        if Needs.GRADIENTS in needs and calls and not self._pass(weight).differentiated:
            raise InputError(f"No gradient reaches {weight.name}. Unfreeze it, or leave it out of `layers`.")
        return calls

    def quiet_calls(self, weight: Weight) -> list[Call]:
        """For a metric, which must not stop a run."""
        return self._pass(weight).calls

    def _was_recorded(self, weight: Weight, needs: Needs) -> bool:
        probe = self.part.network.recorder.probes.get(id(weight.parameter))
        return probe is not None and needs in probe.needs

    def _add(self, update: Update, weight: Weight, quantity: Quantity) -> bool:
        """Makes the update with the quantity's mean over the examples, unless that is 0 for lack of any."""
        own = self._pass(weight)
        if (quantity, update.form) == ("loss_change", "plain") and own.weight_gradient is not None:
            update._replace(scale=-own.scale * update.scale).by(own.weight_gradient.flatten(1).float())
            return True
        calls = self.calls(weight, Needs.INPUTS if quantity == "contribution" else _INPUTS_AND_GRADIENTS)
        if calls and quantity == "contribution":
            sums.add_mean_input(update, calls)
        elif calls and quantity == "loss_change":
            sums.add_mean_gradient(update, calls, lambda examples: -own.scale * examples)
        elif calls:
            sums.add_mean_gradient(update, calls, lambda examples: self._per_output(weight, examples))
        return bool(calls)

    def _per_output(self, weight: Weight, examples: int) -> Tensor | float:
        """[examples]: -1 / |dL/df|, which turns a gradient of the loss into a change in the outputs."""
        own = self._pass(weight)
        key = (*runs_of(own, weight), id(own.arrivals), examples)
        if key not in self._multipliers:
            if (lengths := gradient_lengths(runs_of(own, weight), own.arrivals, examples)) is None:
                raise InputError(f"No module's outputs lead from {weight.name} to the loss. Leave it out of `layers`.")
            self._multipliers[key] = lengths.reciprocal().neg_().nan_to_num_(neginf=0)
        return self._multipliers[key]

    @cached_property
    def _recordings(self) -> list[Recording]:
        runs = dict.fromkeys(run for weight in self.part.weights for run in runs_of(self._pass(weight), weight))
        recordings = [run.recording for run in runs if run.recording and run.recording.output is not None]
        if not runs or len(recordings) < len(runs) or downstream(runs) & runs.keys():
            raise InputError(
                "This criterion runs the network again, but no one module ran all the chosen layers and returned "
                "tensors. Call them through one module, or give each part a Callback with its own `layers`."
            )
        return recordings

    @cached_property
    def _intact(self) -> Tensor:
        """The outputs as `_replay` gives them. Compiled code may draw its dropout differently without gradients."""
        recorder = self.part.network.recorder
        recorded = torch.cat([recording.output for recording in self._recordings])  # type: ignore[misc]
        if recorder.replays_exactly is None:
            recorder.replays_exactly = torch.equal(self._replay(), recorded)
        return recorded if recorder.replays_exactly else self._replay()

    @torch.no_grad()
    def _replay(self) -> Tensor:
        return torch.cat([recording.replay() for recording in self._recordings])

    def _pass(self, weight: Weight) -> Pass:
        return self._passes.get(id(weight.parameter)) or Pass()

    def _matrix(self, layer: int) -> Tensor:
        return self.part.weights[layer].parameter.detach().flatten(1).float()

    def _rows(self, patches: list[Tensor], layer: int, side: int) -> Tensor:
        if any(part.shape[1] > 1 for part in patches):
            raise InputError(f"{self.part.weights[layer].name} has groups, and so no single matrix of inputs.")
        empty = torch.empty(0, self.shapes[layer][side], device=self.device)
        return torch.cat([empty, *(part.flatten(0, 2).float() for part in patches)])[None]


class _OwnReference(ModelView):
    """Its gradients are of the outputs along random signs. The square of that is their squared change, on average."""

    def _was_recorded(self, weight: Weight, needs: Needs) -> bool:
        return True

    def _add(self, update: Update, weight: Weight, quantity: Quantity) -> bool:
        return quantity != "loss_change" and super()._add(update, weight, quantity)

    def _per_output(self, weight: Weight, examples: int) -> float:
        return -1.0


def unobservable(weight: Weight) -> InputError:
    return InputError(
        f"This criterion cannot observe {weight.name}: it is not used by calling a Linear or Conv "
        "layer alone, as with attention's projections, a weight tied to an embedding, or a layer that never ran. "
        "Leave it out of `layers`, or use Magnitude or Dropout."
    )
