"""Turns the forward passes of layers into calls for their weights' probes."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from regrow.driver import recurrent
from regrow.driver.gradients import backward_id, on_gradient
from regrow.driver.passes import UNRECORDED, Call
from regrow.driver.probe import Probe
from regrow.errors import SettingWarning
from regrow.models.listening import Heard, callers, listen
from regrow.models.running import floating
from regrow.models.taps import Tap
from regrow.models.weights import Recurrent

if TYPE_CHECKING:
    from regrow.driver.recorder import Recorder


class Calls:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, modules = recorder, list(recorder.model.modules())
        self.handles: dict[nn.Module, list[RemovableHandle]] = {}
        self._callers = callers(recorder.model)
        self._sequence_first = {
            layer
            for module in modules
            if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
            for layer in (module.linear1, module.linear2)
            if not module.self_attn.batch_first
        }
        self._warned = False

    def listen_to(self, owners: list[nn.Module]) -> None:
        """To these modules and no others."""
        wanted = dict.fromkeys(self._callers.get(owner, owner) for owner in owners)
        for module in self.handles.keys() - wanted.keys():
            for handle in self.handles.pop(module):
                handle.remove()
        for module in (module for module in wanted if module not in self.handles):
            if isinstance(module, Recurrent):
                self.handles[module] = [module.register_forward_hook(Tap(self._hear_recurrence), with_kwargs=True)]
            else:
                self.handles[module] = listen(module, partial(self._hear, module))

    @property
    def _counts(self) -> bool:
        return torch.is_grad_enabled() or not self._recorder.needs_grad_mode

    def _hear(self, module: nn.Module, heard: Heard) -> Tensor | None:
        (wiring, inputs, applied, _), output, _ = heard
        probe, rows, computed = self._probe_of(module, applied)
        if probe is None:
            return None
        probe.ran, learns = True, probe.weight.parameter.requires_grad
        probe.misused |= wiring.transposed != probe.weight.wiring.transposed and not wiring.embedding
        if not (self._counts and probe.needs and (learns or probe.frozen)):
            return None
        self._recorder.make_room()
        batched = output.dim() > 1 + len(wiring.kernel)
        order = partial(_examples_first, heard.examples, module in self._sequence_first, batched)
        kept, size = order(inputs.detach()), heard.output_size
        call = Call(wiring, len(kept), output_size=size, rows=rows, applied=applied.detach() if computed else None)
        if probe.keeps_inputs:  # A loop may fill the same tensor with its next batch before the step ends.
            call.inputs = kept if inputs.requires_grad else kept.clone()
        if not learns:
            probe.add_frozen(call)
            return None
        padding = getattr(module, "padding_idx", None)
        return on_gradient(output, partial(self._arrive, probe, call, order, padding)) if output.requires_grad else None

    def _probe_of(self, module: nn.Module, applied: Tensor) -> tuple[Probe | None, tuple[int, int] | None, bool]:
        """The probe of the weight that was applied, some of its rows, or something computed from it."""
        probes, base, own = self._recorder.probes, applied._base, module._parameters.get("weight")
        if isinstance(applied, nn.Parameter):
            return probes.get(id(applied)), None, False
        if isinstance(base, nn.Parameter) and applied.shape[1:] == base.shape[1:] and applied.stride() == base.stride():
            first = int(applied.storage_offset() - base.storage_offset()) // base.stride(0)
            return probes.get(id(base)), (first, first + len(applied)), False
        return probes.get(id(own)) if own is not None and own.shape == applied.shape else None, None, True

    def _arrive(
        self, probe: Probe, call: Call, order: Callable[[Tensor], Tensor], padding: int | None, gradient: Tensor
    ) -> None:
        if not call.examples:  # It has been released.
            return
        if torch.is_grad_enabled() and probe.keeps_gradients and not self._warned:
            self._warned = True
            warnings.warn(
                f"A gradient through {probe.weight.layer_name} is itself differentiated, as for a gradient penalty. "
                "Scores from each example's gradient leave out what such a term adds to the weights' gradients.",
                SettingWarning,
                stacklevel=1,
            )
        kept = order(gradient) if probe.keeps_gradients else UNRECORDED
        if padding is not None and kept.numel():  # That row of an embedding never learns.
            kept = kept * (call.inputs != padding)[..., None]
        self._recorder.finished.add(call)
        arrived = replace(call, gradient=kept)
        probe.arrive(lambda: arrived)

    def _hear_recurrence(
        self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any
    ) -> Any:
        probes = {
            n: self._recorder.probes[id(p)] for n, p in module.named_parameters() if id(p) in self._recorder.probes
        }
        for probe in probes.values():
            probe.ran = True
        if not (self._counts and any(probe.needs for probe in probes.values())):
            return None
        if isinstance(module, nn.LSTMCell):  # Its h is computed from its c, whose hook would hear h's gradient too.
            output = output[0], output[1].clone()
        self._recorder.make_room()
        given = dict(zip(("input", "hx"), arguments, strict=False)) | keywords
        frozen = {n: p for n, p in probes.items() if p.needs and p.frozen and not p.weight.parameter.requires_grad}
        for name, call in recurrent.gate_calls(module, given["input"], given.get("hx"), {}).items() if frozen else ():
            if name in frozen:
                frozen[name].add_frozen(replace(call, gradient=UNRECORDED))
        by_backward: dict[int, dict[int, Tensor]] = {}

        def arrive(place: int, gradient: Tensor) -> None:
            if backward_id() not in by_backward:
                gradients = by_backward[backward_id()] = {}
                calls = cache(lambda: recurrent.gate_calls(module, given["input"], given.get("hx"), gradients))
                for name, probe in probes.items():
                    probe.arrive(partial(_call_for, probe, calls, name, by_backward))
            by_backward[backward_id()][place] = gradient

        for place, result in enumerate(floating(output)):
            if result.requires_grad:
                on_gradient(result, partial(arrive, place), may_copy=False)
        return output


def _call_for(probe: Probe, calls: Callable[[], dict[str, Call]], name: str, pending: dict[int, Any]) -> Call:
    pending.clear()  # All the gradients have arrived, and a loss that the user keeps must not hold them.
    return replace(calls()[name], **({} if probe.keeps_gradients else {"gradient": UNRECORDED}))  # type: ignore[arg-type]


def _examples_first(in_attention: int | None, sequence_first: bool, batched: bool, tensor: Tensor) -> Tensor:
    if in_attention:
        return tensor.reshape(-1, in_attention, tensor.shape[-1]).transpose(0, 1)
    return tensor.transpose(0, 1) if sequence_first and tensor.dim() == 3 else tensor if batched else tensor[None]
