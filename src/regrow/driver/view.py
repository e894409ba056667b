"""The view of one mini-batch of anyone's model. It is one step, in which all examples weigh the same."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from regrow.driver import sums
from regrow.driver.passes import Call, Pass
from regrow.driver.replay import Recording, without
from regrow.driver.runs import downstream, gradient_lengths
from regrow.errors import InputError
from regrow.models.running import unfrozen
from regrow.models.weights import Weight
from regrow.ops import random
from regrow.ops.batch import Update
from regrow.views import Needs, Term, View
from regrow.views.terms import Quantity
from regrow.views.units import Signals
from regrow.views.view import Block

if TYPE_CHECKING:
    from regrow.driver.parts import ModelPart

_INPUTS_AND_GRADIENTS = Needs.INPUTS | Needs.GRADIENTS
_READERS = "NetWorth, CorrelationGrowth or Decorrelated"
_LEAVE_OUT = "Put it in `exclude`, or use another method."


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
        calls = self._plain_calls(layer, Needs.INPUTS)
        return _inputs_of(slice(0, 1), calls) if calls else torch.empty(1, 0, self.shapes[layer][1], device=self.device)

    def output_gradients(self, layer: int) -> Tensor:
        calls, weight = self._plain_calls(layer, Needs.GRADIENTS), self.part.weights[layer]
        return self._slopes(weight, calls) if calls else torch.empty(1, 0, self.shapes[layer][0], device=self.device)

    def row_groups(self, layer: int) -> int:
        """Attention keeps the matrices of its queries, keys and values in one."""
        weight = self.part.weights[layer]
        if any(isinstance(owner, nn.Embedding) for owner in weight.owners):
            raise _looked_up(weight)
        return 3 if weight.name.endswith("in_proj_weight") else weight.wiring.groups

    def input_groups(self, layer: int, most: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        for groups, calls in self._calls_by_groups(layer, Needs.INPUTS):
            yield groups, _inputs_of(groups, calls, most)[None]

    def blocks(self, layer: int, gradients: bool) -> Iterator[Block]:
        weight = self.part.weights[layer]
        rows = weight.shape[0] // self.row_groups(layer)
        for groups, calls in self._calls_by_groups(layer, _INPUTS_AND_GRADIENTS if gradients else Needs.INPUTS):
            inputs = _inputs_of(groups, calls)
            if gradients:
                outputs = self._slopes(weight, calls).unflatten(2, (-1, rows)).transpose(1, 2).flatten(0, 1)
            else:
                outputs = inputs @ self._matrix(layer).unflatten(0, (-1, rows))[groups].mT
            yield Block(groups, outputs[None], inputs[None])

    def _calls_by_groups(self, layer: int, needs: Needs) -> Iterator[tuple[slice, list[Call]]]:
        weight = self.part.weights[layer]
        rows = weight.shape[0] // self.row_groups(layer)
        for span, calls in sums.by_span(self.calls(weight, needs)).items():
            if any(call.wiring.embedding for call in calls):
                raise _looked_up(weight)
            first, last = span or (0, weight.shape[0])
            if first % rows or last % rows:
                raise InputError(f"{weight.name} is applied in slices, which {_READERS} cannot follow. {_LEAVE_OUT}")
            yield slice(first // rows, last // rows), calls

    def _slopes(self, weight: Weight, calls: list[Call]) -> Tensor:
        scale = self._pass(weight).scale
        return _by_group([call.output_patches() * (scale * call.examples) for call in calls])

    def example_weights(self, decay: float, layer: int = 0) -> Tensor:
        rows = self.inputs(layer).shape[1]
        return torch.full((rows,), (1 - decay) / max(1, rows), device=self.device)

    def gradient(self) -> Tensor:
        def gradient(layer: int) -> Tensor:
            own = self._pass(weight := self.part.weights[layer])
            kept = own.weight_gradient
            return torch.zeros_like(self._matrix(layer)) if kept is None else own.scale * weight.matrix(kept).float()

        return self.join(lambda layer: gradient(layer)[None])

    def gradient_squares(self, layer: int) -> Tensor:
        calls, scale = self.calls(weight := self.part.weights[layer], Needs.GRADIENTS), self._pass(weight).scale
        squares = ((scale * call.gradient.float()).square().sum() * call.examples for call in calls)
        return sum(squares, torch.zeros(1, device=self.device))

    def add_gradient(self, total: Tensor, first: int) -> None:
        total += self.gradient()

    def against_unpruned(self) -> View:
        """A network that learns is its own reference, so its loss is flat. One more pass picks a direction."""
        weights, keys = self.part.weights, random.keys(self.seeds, f"signs at {self.start}", self.device)
        parameters, recordings = [weight.parameter for weight in weights], self._recordings
        recorder = self.part.network.recorder
        with recorder.replaying(weights, _INPUTS_AND_GRADIENTS) as passes, unfrozen(parameters), torch.enable_grad():
            outputs = torch.cat([recording.replay() for recording in recordings])
            signs = random.uniform(keys, 0, len(outputs))[0].sign()
            with suppress(RuntimeError):  # Torch refuses this pass through a reentrant checkpoint.
                torch.autograd.grad(outputs, parameters, signs, allow_unused=True)
        if lost := [w.name for w, own in zip(weights, passes, strict=True) if self._pass(w).calls and not own]:
            raise InputError(
                f"Signed(labels=False) cannot take the outputs' gradient at {lost[0]}. With activation checkpointing, "
                "set use_reentrant=False. Otherwise put the layer in `exclude`, or use labels."
            )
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
        changes, parameters = [], [weight.oriented(weight.parameter.data) for weight in self.part.weights]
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
        if probe and (probe.misused or (probe.differentiated and not probe.seen)):
            raise unobservable(weight)
        if Needs.GRADIENTS in needs and calls and not self._pass(weight).differentiated:
            self.part.asked_gradients.add(weight)  # It may yet be unfrozen before an event.
            return []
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
            update._replace(scale=-own.scale * update.scale).by(weight.matrix(own.weight_gradient).float())
            return True
        calls = self.calls(weight, Needs.INPUTS if quantity == "contribution" else _INPUTS_AND_GRADIENTS)
        for part, same in sums.by_rows(update, weight, calls) if calls else ():
            if quantity == "contribution":
                sums.add_mean_input(part, weight, same)
            elif quantity == "loss_change":
                sums.add_mean_gradient(part, weight, same, lambda examples: -own.scale * examples)
            else:
                sums.add_mean_gradient(part, weight, same, lambda examples: self._per_output(weight, examples))
        return bool(calls)

    def _per_output(self, weight: Weight, examples: int) -> Tensor | float:
        """[examples]: -1 / |dL/df|, which turns a gradient of the loss into a change in the outputs."""
        own = self._pass(weight)
        key = (*own.runs(weight), id(own.arrivals), examples)
        if key not in self._multipliers:
            if (lengths := gradient_lengths(own.runs(weight), own.arrivals, examples)) is None:
                raise InputError(f"No module's outputs lead from {weight.name} to the loss. Leave it out of `layers`.")
            self._multipliers[key] = lengths.reciprocal().neg_().nan_to_num_(neginf=0)
        return self._multipliers[key]

    @cached_property
    def _recordings(self) -> list[Recording]:
        runs = dict.fromkeys(run for weight in self.part.weights for run in self._pass(weight).runs(weight))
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
        return (weight := self.part.weights[layer]).matrix(weight.parameter.detach()).float()

    def _plain_calls(self, layer: int, needs: Needs) -> list[Call]:
        calls = self.calls(self.part.weights[layer], needs)
        if any(call.wiring.groups > 1 or call.wiring.embedding or call.rows for call in calls):
            raise InputError(
                f"{self.part.weights[layer].name} has no single matrix of inputs, since it has groups, is an embedding "
                "or serves cross-attention. Write the criterion as a Formula, or put the layer in `exclude`."
            )
        return calls


class _OwnReference(ModelView):
    """Its gradients are of the outputs along random signs. The square of that is their squared change, on average."""

    def _was_recorded(self, weight: Weight, needs: Needs) -> bool:
        return True

    def _add(self, update: Update, weight: Weight, quantity: Quantity) -> bool:
        return quantity != "loss_change" and super()._add(update, weight, quantity)

    def _per_output(self, weight: Weight, examples: int) -> float:
        return -1.0


def _by_group(patches: list[Tensor]) -> Tensor:
    """[groups, N, width]: each position of each example is a row."""
    return torch.cat([own.transpose(0, 1).flatten(1, 2).float() for own in patches], dim=1)


def _inputs_of(groups: slice, calls: list[Call], most: int | None = None) -> Tensor:
    """[G, N, width], of enough evenly spaced examples for `most` rows."""
    patches = []
    for call in calls:
        positions = math.prod(call.output_size or call.inputs.shape[1:-1])
        stride = max(1, call.examples * positions // most) if most else 1
        patches.append(call.input_patches(call.inputs[::stride]))
    return _by_group(patches).expand(groups.stop - groups.start, -1, -1)


def _looked_up(weight: Weight) -> InputError:
    return InputError(f"{weight.name} is an embedding, which has no inputs for {_READERS} to read. {_LEAVE_OUT}")


def unobservable(weight: Weight) -> InputError:
    return InputError(
        f"This method cannot observe {weight.name}: its layer never ran, or the weight is applied outside the layer "
        "or the other way round. Put it in `exclude`, or to prune it use Magnitude or Dropout."
    )
