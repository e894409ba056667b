"""Turns a training loop's passes and updates into the engine's steps."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from regrow.driver.hidden import HiddenLayers
from regrow.driver.layers import ModelLayers
from regrow.driver.network import ModelNetwork
from regrow.driver.parts import ModelPart
from regrow.driver.passes import Pass
from regrow.driver.probe import Probe
from regrow.driver.rounds import Round, Taken, is_finite, max_count, rounds, take
from regrow.driver.steps import PATIENCE, Steps
from regrow.engine import Engine, Method
from regrow.engine.trials import Trials
from regrow.errors import InputError, SettingWarning
from regrow.models.layers import parameters_of
from regrow.models.running import swapped
from regrow.models.units.survey import IDLE, survey
from regrow.models.units.tracing import Trace
from regrow.views import Needs


class Driver:
    """The methods observe a step just before its last update, on the weights that its examples met, and act just after.

    So no event falls between a forward pass and its backward. With several optimizers, each one's latest update counts.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        methods: Sequence[Method],
        saved: Mapping[str, Any] | None = None,
        averages: nn.Module | Sequence[nn.Module] = (),
        ranks: ProcessGroup | None = None,
        monitored: bool = True,
    ) -> None:
        self.network = network = ModelNetwork(model, optimizers, averages, ranks, self._spill)
        self.engine = Engine(network, methods, saved, monitored)
        self._parts = [cast(ModelPart, method.part) for method in methods]
        for part in self._parts:
            part.start()
        self._rules = [(rule, cast(ModelLayers, method.part)) for method in methods if (rule := method.as_rule())]
        self._trace = None if self.engine.ready else Trace(model)
        self._survey_parts()
        self._needs: list[Needs] = []
        self._steps_ended = 0
        self._forget_step()
        self._listen()
        self.steps = self._hook(optimizers)

    def _forget_step(self) -> None:
        self._taken: dict[Optimizer, Taken] = {}
        self._met: dict[Optimizer, list[tuple[Tensor, Tensor]]] = {}
        self._trials: list[Trials] | None = None
        self._spilled = 0

    def begin(self) -> None:
        """Training is about to run. Units are found from all that it computes up to the end of its first step."""
        if self._trace:
            self._trace.start()

    def _survey_parts(self) -> None:
        """Takes in the parts' layers, and says which they are once all are known."""
        self._touched = {id(parameter): parameter for part in self._parts for parameter in part.touched}
        self._unwatched: dict[int, str] = {}
        for method, part in zip(self.engine.methods, self._parts, strict=True) if self.engine.ready else ():
            method.prepare(begin=False)
            if method.coverage != (coverage := part.coverage.as_dict()) and method.announces:
                part.coverage.announce(type(method).__name__)
            method.coverage = coverage
            for name, reason in coverage.items():
                parameter = self.network.parameters.get(name, self.network.parameters.get(f"{name}.weight"))
                if parameter is not None and (
                    reason == IDLE.reason or ("not trained" in reason and not part.trained(parameter))
                ):
                    self._unwatched[id(parameter)] = (
                        f"{name} {'did not run' if reason == IDLE.reason else 'was frozen'}"
                    )

    def _discover(self) -> bool:
        """Whether the parts are ready. A step that ran no layer shows nothing."""
        if self._trace and any(axis.produces for axis in self._trace.flows.links.axes.values()):
            self._trace.stop()
            for part in self._parts:
                if isinstance(part, HiddenLayers):
                    part.discover(survey(self._trace))
            self._trace, self._needs = None, []
            self.engine.check()
            self._survey_parts()
            self._listen()
            self.steps.watch(self._trained())
        return not self._trace

    def _trained(self) -> set[int]:
        return {id(p) for part in self._parts for p in part.touched if part.trained(p)}

    def stop_waiting(self, optimizer: Optimizer) -> None:
        self.network.learning.update((id(parameter), False) for parameter in parameters_of(optimizer))
        _warn(
            f"{self._name(optimizer)} has not stepped in {PATIENCE} updates. Steps now count without it, until it does."
        )

    def _name(self, optimizer: Optimizer) -> str:
        return f"{type(optimizer).__name__} (optimizer {self.network.optimizers.index(optimizer) + 1})"

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """For a loop that has made new optimizers."""
        if list(optimizers) != list(self.network.optimizers):
            self.steps.detach()
            self.network.optimizers, self.steps = list(optimizers), self._hook(optimizers)

    def before_update(self, optimizer: Optimizer, loss_scale: float, ends_step: bool) -> None:
        self._record(optimizer, loss_scale, ends_step)
        for rule, part in self._rules:
            with self._outside_training(), part.updating(optimizer, rule) as layers:
                rule.adjust(layers, part.count_update(optimizer))

    def _record(self, optimizer: Optimizer, loss_scale: float, ends_step: bool) -> None:
        parameters, network = parameters_of(optimizer), self.network
        network.masks.mask_assigned_gradients(parameters)
        if ends_step and not self._discover():
            return
        self._note_learning(parameters)
        if optimizer not in self.steps.awaited or not self._observing:
            return
        self._taken[optimizer] = take(self._probes_of(optimizer, parameters), optimizer, loss_scale)
        if ends_step:
            self._observe()
        else:
            self._met[optimizer] = [(parameter, parameter.detach().clone()) for parameter in parameters]

    def after_update(self, optimizer: Optimizer, ends_step: bool) -> None:
        parameters, recorder = parameters_of(optimizer), self.network.recorder
        for rule, steered in self._rules:
            if rule.constrains:
                with self._outside_training(), steered.updating(optimizer, rule) as layers:
                    rule.constrain(layers)
        self.network.masks.apply(parameters)
        for key in recorder.probes.keys() & map(id, parameters):  # What a line search or an overflow has left.
            recorder.probes[key].clear()
        if not ends_step or self._trace:
            return
        self._require_same_parameters()
        with self._outside_training():
            self.engine.act()
        for part in self._parts:
            part.steps_taken += 1
        self._steps_ended += 1
        self._show({})
        self._listen()

    def finish(self) -> None:
        """Says what the run has left undone."""
        self.network.masks.apply()
        waited = self.steps.updates
        if waited > (PATIENCE if self._steps_ended else 0):
            missing = ", ".join(map(self._name, self.steps.missing()))
            _warn(f"The last {waited:,} updates made no step, since each optimizer must step, and {missing} did not.")
        elif not self._steps_ended and not any(part.position for part in self._parts):
            _warn("The Callbacks saw no step. Give them the optimizers that train the model.")
            return
        idle = [
            weight.layer_name
            for part in self._parts
            for weight in part.weights
            if part.ready and weight.parameter.requires_grad and not part.may_change([weight.parameter])
        ]
        if idle:
            _warn(f"No gradient reached {', '.join(dict.fromkeys(idle))}, which the Callbacks therefore left alone.")
        self.engine.warn_of_shortfalls()

    def detach(self) -> None:
        if self._trace:
            self._trace.stop()
        self.engine.disconnect()
        for hooks in self.steps, self.network.recorder, self.network.masks:
            hooks.detach()
        self._forget_step()

    def _hook(self, optimizers: Sequence[Optimizer]) -> Steps:
        if len(optimizers) > 1:  # Another optimizer may move the network between a pass and its replay.
            self.network.recorder.replays_exactly = False
        return Steps(optimizers, self._trained(), self)

    def _listen(self) -> None:
        needs = [method.needs(method.part.position + 1) for method in self.engine.methods]
        if needs != self._needs:
            wanted: dict[int, Any] = {}
            for part, own in zip(self._parts, needs, strict=True):
                for weight in part.recorded:
                    _, others, frozen = wanted.get(id(weight.parameter), (weight, Needs.NOTHING, False))
                    wanted[id(weight.parameter)] = weight, own | others, frozen or not part.trained(weight.parameter)
            self.network.recorder.ask(wanted)
            self._needs = needs

    @property
    def _observing(self) -> bool:
        return any(self._needs) or any(method.reductions for method in self.engine.methods)

    def _probes_of(self, optimizer: Optimizer, parameters: Iterable[Tensor]) -> list[Probe]:
        """Those whose gradient it is about to use, and those of the weights that no optimizer trains."""
        probes, trained = self.network.recorder.probes, set().union(*self.steps.awaited.values())
        used = {id(parameter) for parameter in parameters if parameter.grad is not None}
        return [probe for key, probe in probes.items() if key in used or key not in trained]

    def _note_learning(self, parameters: Iterable[Tensor]) -> None:
        learning = self.network.learning
        for parameter in parameters:
            key, has_gradient = id(parameter), parameter.grad is not None
            if key in self._touched or self._trace:
                learning[key] = parameter.requires_grad and (has_gradient or learning.get(key, False))
            elif has_gradient and parameter.requires_grad and (name := self._unwatched.pop(key, None)):
                _warn(f"{name} at the start, and is left alone. Name it in `layers`, or start the Callbacks later.")

    def _observe(self) -> None:
        taken, network = list(self._taken.values()), self.network
        batches, factor = rounds(taken), taken[-1].factor
        graded = any(needs & (Needs.GRADIENTS | Needs.WEIGHT_GRADIENTS) for needs in self._needs)
        if self._spilled and (
            taken[-1].count != self._spilled + len(batches) or (graded and factor != network.loss_factor)
        ):
            self._trials = None
        if not any(self._needs):  # A criterion may still follow the weights themselves.
            batches = [{}]
        met = {id(parameter): (parameter, then) for own in reversed(self._met.values()) for parameter, then in own}
        with swapped(met.values()), self._outside_training():
            if self._trials or network.ranks or len(batches) > 1:
                self._try(batches)
                for trials in self._trials or ():
                    trials.commit(network.ranks)
            elif batches and (not any(each.mended for each in taken) or is_finite(batches[0])):
                self._show(batches[0])
                self.engine.observe()
        network.loss_factor = factor
        self._show({})
        self._forget_step()
        network.recorder.release()

    def _try(self, batches: Sequence[Round]) -> None:
        self._trials = self._trials or [Trials(method) for method in self.engine.methods]
        for batch in filter(is_finite, batches):
            self._show(batch)
            for trials in self._trials:
                trials.add()

    def _spill(self) -> None:
        """Observes accumulated batches early, to free their memory. The step's own factor is not known yet.

        So the last step's is assumed, and if that proves wrong, only the batches still held at the end count.
        Several optimizers' passes cannot be observed apart, and there only each weight's latest is kept.
        """
        recorder = self.network.recorder
        if len(self.steps.awaited) > 1 or not (max_count(recorder.probes.values()) and self._discover()):
            recorder.thin_out()
            return
        probes = list(recorder.probes.values())
        taken = Taken({id(probe.weight.parameter): probe.passes for probe in probes}, 0, self.network.loss_factor)
        batches = rounds([taken])
        if max_count(probes) != self._spilled + len(batches):  # The gradients were cleared.
            self._trials, self._spilled = None, 0
        with self._outside_training():
            self._try(batches)
        self._spilled += len(batches)
        for probe in probes:
            probe.passes = []
        self._show({})
        recorder.release()

    def _show(self, batch: Mapping[int, Pass]) -> None:
        for part in self._parts:
            part.show(batch)

    def _require_same_parameters(self) -> None:
        for part in self._parts:
            for weight in part.weights:
                if not any(own is weight.parameter for own in weight.owners[0]._parameters.values()):
                    raise InputError(
                        f"{weight.name} was replaced by another Parameter while the Callbacks ran, as merging does. "
                        "End the run first, and then attach new Callbacks."
                    )

    @contextmanager
    def _outside_training(self) -> Iterator[None]:
        device = self._parts[0].view.device.type
        with (
            torch.no_grad(),
            torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext(),
        ):
            yield


def _warn(message: str) -> None:
    warnings.warn(message, SettingWarning, stacklevel=1)
