"""Records what a model's layers meet in training, and can run the same forward pass again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from regrow.errors import InputError
from regrow.models.layers import Layer, Weight
from regrow.models.running import forked_rng
from regrow.models.taps import Tap


@dataclass
class Call:
    """One use of a layer. Its tensors have the examples first."""

    layer: Layer
    inputs: Tensor
    differentiable: bool
    gradient: Tensor | None = None


@dataclass
class _Pass:
    network: nn.Module
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    buffers: list[tuple[Tensor, Tensor]]
    random_state: list[Tensor]
    autocast: torch.dtype | None
    output: Tensor | None = None


class Recorder:
    """`calls` holds each weight's uses since `clear`. The network is the outermost module that ran them all."""

    def __init__(self, model: nn.Module, weights: Sequence[Weight]) -> None:
        self.weights, self._listening, self._wrapper_call_due = weights, False, False
        self.calls: list[list[Call]] = [[] for _ in weights]
        self._passes: list[_Pass] = []
        self._running: nn.Module | None = None
        self._replays_exactly: bool | None = None
        self._handles = []
        sequence_first = {
            layer
            for module in model.modules()
            if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
            for layer in (module.linear1, module.linear2)
            if not module.self_attn.batch_first
        }
        for place, weight in enumerate(weights):
            for layer in (owner for owner in weight.owners if isinstance(owner, Layer)):
                self._handles.append(
                    layer.register_forward_hook(Tap(partial(self._record, place, layer in sequence_first)))
                )
        wanted = {id(weight.parameter) for weight in weights}
        for module in model.modules():
            if wanted <= set(map(id, module.parameters())):
                self._handles.append(module.register_forward_pre_hook(Tap(self._enter), with_kwargs=True))
                self._handles.append(module.register_forward_hook(Tap(self._leave)))
        if getattr(model, "_compiler_ctx", None) or any(_is_compiled(module) for module in model.modules()):
            torch.compiler.reset()  # A graph that was compiled earlier would ignore the new hooks.

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    def listen(self, wrapped: bool) -> None:
        """Under a wrapper such as DDP, the model's first call is the training step, not a forward pass."""
        self._listening, self._wrapper_call_due = True, wrapped

    def stop(self) -> None:
        self._listening = False
        self.clear()

    def clear(self) -> None:
        self.calls, self._passes, self._running = [[] for _ in self.weights], [], None

    def intact_output(self) -> Tensor:
        """The outputs of the recorded passes, as `replay` would give them."""
        if self._replays_exactly is None:  # Compiled code may draw its dropout differently without gradients.
            self._replays_exactly = torch.equal(self.replay(), self._recorded_output())
        return self._recorded_output() if self._replays_exactly else self.replay()

    @torch.no_grad()
    def replay(self) -> Tensor:
        """Runs the recorded passes again with the same dropout draws, and leaves no trace in the model."""
        self._recorded_output()
        outputs = []
        for recorded in self._passes:
            with self._as_then(recorded):
                outputs.append(_flat(recorded.network(*recorded.arguments, **recorded.keywords)))
        return torch.cat(outputs)

    @torch.enable_grad()
    def output_slopes(self, signs: Callable[[int], Tensor]) -> list[list[Call]]:
        """The calls of a replay whose loss is the sum of the outputs, each multiplied by one of `signs(count)`."""
        self._recorded_output()
        kept = self.calls, self._passes
        parameters = [weight.parameter for weight in self.weights if weight.parameter.requires_grad]
        self.clear()
        for recorded in kept[1]:
            with self._as_then(recorded):
                output = _flat(recorded.network(*recorded.arguments, **recorded.keywords))
                torch.autograd.grad(output, parameters, signs(len(output)), allow_unused=True)
        slopes, (self.calls, self._passes) = self.calls, kept
        return slopes

    def _recorded_output(self) -> Tensor:
        if not self._passes or any(recorded.output is None for recorded in self._passes):
            raise InputError(
                "This criterion runs the network again, but no one module ran all the chosen layers and returned "
                "tensors. Call them through one module, or give each part a Callback with its own `layers`."
            )
        return torch.cat([recorded.output for recorded in self._passes])  # type: ignore[misc]

    def _record(
        self, place: int, sequence_first: bool, layer: Layer, arguments: tuple[Any, ...], output: Tensor
    ) -> Any:
        if not (self._listening and torch.is_grad_enabled() and arguments):
            return None
        batched = layer.weight.dim() <= output.dim()

        def examples_first(tensor: Tensor) -> Tensor:
            return (
                tensor.transpose(0, 1) if sequence_first and tensor.dim() == 3 else tensor if batched else tensor[None]
            )

        def keep(gradient: Tensor) -> None:
            call.gradient = examples_first(gradient.detach())

        self.calls[place].append(call := Call(layer, examples_first(arguments[0].detach()), output.requires_grad))
        if output.requires_grad:
            # The hook of a view is lost if an activation then works on it in place.
            output = output if output._base is None else output.clone()
            output.register_hook(keep)
        return output

    def _enter(self, network: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if self._wrapper_call_due:
            self._wrapper_call_due = False
        elif self._listening and self._running is None and torch.is_grad_enabled():
            self._running, device = network, self.weights[0].parameter.device
            buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
            autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
            self._passes.append(_Pass(network, arguments, keywords, buffers, _random_state(device), autocast))

    def _leave(self, network: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if network is self._running:
            self._running, flat = None, _flat(output)
            self._passes[-1].output = flat.detach() if flat.numel() else None

    @contextmanager
    def _as_then(self, recorded: _Pass) -> Iterator[None]:
        device, now = self.weights[0].parameter.device, [buffer.clone() for buffer, _ in recorded.buffers]
        autocast = torch.autocast(device.type, recorded.autocast, recorded.autocast is not None, cache_enabled=False)
        try:
            with forked_rng(device), autocast:
                for buffer, then in recorded.buffers:
                    buffer.data.copy_(then)
                torch.set_rng_state(recorded.random_state[0])
                for state in recorded.random_state[1:]:
                    torch.get_device_module(device).set_rng_state(state, device)
                yield
        finally:
            for (buffer, _), value in zip(recorded.buffers, now, strict=True):
                buffer.data.copy_(value)


def _is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def _random_state(device: torch.device) -> list[Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def _flat(output: Any) -> Tensor:
    """All the floating-point outputs, in one vector."""
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return torch.cat([tensor.flatten().float() for tensor in tensors] or [torch.empty(0)])
