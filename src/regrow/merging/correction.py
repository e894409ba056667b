"""Refits a reader of the shrunk model to what it gave in the original, which makes up for the merges before it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm
from torch.overrides import TorchFunctionMode

from regrow.merging import readings
from regrow.merging.calibration import Calibration
from regrow.merging.moments import Moments, Sample
from regrow.models.blocks import end_pass
from regrow.models.listening import Heard
from regrow.models.running import Passes
from regrow.models.units import operations
from regrow.models.units.groups import Slice, UnitGroup, reader_bias
from regrow.ops import regression
from regrow.ops.regression import Floats

_RIDGE = 10
"""As a share of each input's mean square, for each input that there is to a record."""


@dataclass
class _Call:
    """A reader's call. `steps` has its output, and what that has led to, each with the factor by which it follows."""

    heard: Heard
    present: Tensor | None
    steps: list[tuple[Tensor, Tensor | None]]
    latest: Tensor
    returned: bool = False
    """Whether the model ended before any function took it."""


_Target = tuple[int, Tensor]
"""The last of a call's steps, and its value. A stage may end before the sum, which a later pass still reaches."""
_Then = Callable[[Slice, _Call], None]


class Correction:
    """For the readers of some groups. `recording` hears the original model, and `apply` then changes the shrunk one.

    Where a reader's output is added to a residual stream, the target is that sum, and so has the stream's error too.
    """

    def __init__(self, calibration: Calibration, groups: Sequence[UnitGroup]) -> None:
        self._calibration = calibration
        self._readers = {reader.module: reader for group in groups for reader in group.readers}
        self._targets: dict[Slice, dict[int, list[_Target]]] = {}
        """In the order in which the readers run: for each pass, what each call led to."""

    def recording(self, passes: Passes) -> Passes:
        def note(place: int, reader: Slice, call: _Call) -> None:
            target = len(call.steps) - 1, call.steps[-1][0].to("cpu", copy=True)
            self._targets.setdefault(reader, {}).setdefault(place, []).append(target)

        for place, run in enumerate(passes):
            yield partial(self._follow, list(self._readers.values()), run, partial(note, place))

    def apply(self, trials: Callable[[], Passes], outputs_left: Mapping[nn.Module, Tensor]) -> None:
        """`trials()` are passes through the shrunk model. `outputs_left` is as `Merging` has it."""
        for reader in list(self._targets):
            targets, moments, whole = self._targets.pop(reader), Moments(), _whole(reader)
            for place, run in enumerate(trials()):
                if place in targets:
                    left = outputs_left.get(reader.module)
                    own = [(step, _by_output(reader, value, left)) for step, value in targets.pop(place)]
                    self._follow([whole], run, partial(_compare, own, moments))
            if moments.records and np.isfinite((sample := moments.statistics()).covariance).all():
                readings.add_to_reader(whole, *_fitted(sample, whole))

    def _follow(self, readers: Sequence[Slice], run: Callable[[], object], then: _Then) -> None:
        def hear(reader: Slice, heard: Heard) -> None:
            present = self._calibration.present(reader, heard)
            own = heard._replace(product=heard.product._replace(inputs=heard.product.inputs.clone()))
            sums.calls.append((reader, _Call(own, present, [(heard.output.clone(), None)], heard.output)))

        with self._calibration.hearing(readers, hear), _Sums(then) as sums:
            run()
        for reader, call in sums.calls:
            then(reader, replace(call, returned=True))


class _Sums(TorchFunctionMode):
    """Follows each of its `calls` through dropout and batch norm to the next function. If that is a sum, takes it."""

    def __init__(self, then: _Then) -> None:
        super().__init__()
        self.calls, self._then = list[tuple[Slice, _Call]](), then

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        for place, (reader, call) in reversed(list(enumerate(self.calls))):
            if isinstance(result, Tensor) and any(argument is call.latest for argument in arguments):
                name, alike = operations.name_of(function), result.numel() == call.heard.output.numel()
                if alike and (name in ("view", "reshape") or operations.kind_of(name) == "cast"):
                    call.latest = result
                elif function is batch_norm and (scale := _norm_scale(reader, call, arguments, keywords)) is not None:
                    call.steps, call.latest = [*call.steps, (result.clone(), scale)], result
                else:
                    if alike and name in ("add", "radd", "iadd") and not keywords:
                        call.steps.append((result.reshape(call.heard.output.shape), call.steps[-1][1]))
                    del self.calls[place]
                    self._then(reader, call)
        return result


def _norm_scale(reader: Slice, call: _Call, arguments: Any, keywords: Any) -> Tensor | None:
    given = dict(zip(("input", "mean", "variance", "weight"), arguments, strict=False)) | (keywords or {})
    assert reader.wiring
    by_output = call.latest.shape == call.heard.output.shape and call.latest.dim() + reader.wiring.unit_axis == 1
    if len(call.steps) > 1 or not by_output or given.get("training") or given.get("variance") is None:
        return None
    return (given["variance"] + given.get("eps", 1e-5)).rsqrt() * (1 if given["weight"] is None else given["weight"])


def _whole(reader: Slice) -> Slice:
    """With all its inputs, whichever groups they are of."""
    return Slice(reader.holders, reader.axis, np.arange(reader.tensor.shape[reader.axis])[:, None], reader.wiring)


def _by_output(reader: Slice, values: Tensor, left: Tensor | None = None) -> Tensor:
    """With the reader's outputs on the last axis, and only those that are `left`."""
    assert reader.wiring
    return values.movedim(reader.wiring.unit_axis, -1)[..., slice(None) if left is None else left]


def _compare(targets: list[_Target], moments: Moments, reader: Slice, call: _Call) -> None:
    step, target = targets.pop(0) if targets else (0, torch.empty(0))
    value, scale = call.steps[min(step, len(call.steps) - 1)]
    if step < len(call.steps) and target.shape == (value := _by_output(reader, value)).shape:  # Routing may differ.
        errors = target.to(value.device, torch.promote_types(value.dtype, torch.float32)) - value
        if scale is not None:  # An output that the norm all but silences is left alone.
            errors = (errors / scale).where(scale.abs() > 1e-2 * scale.abs().median(), 0)
        errors = errors.reshape(-1, errors.shape[-1])
        for rows in readings.rows_of(reader, call.heard):
            own, errors = errors.tensor_split([rows.shape[0] * rows.shape[1]])
            moments.add(torch.cat([rows, own.view(*rows.shape[:2], -1)], dim=2), call.present)
    if not (targets or call.returned):
        end_pass()


def _fitted(sample: Sample, reader: Slice) -> tuple[Floats, Floats]:
    """What the weights and the bias gain. Most of the error is noise to the reader, so the ridge is strong."""
    size, centred = reader.by_output()[0].numel(), reader_bias(reader) is not None
    moments = sample.covariance if centred else sample.covariance + np.outer(sample.mean, sample.mean)
    inputs, errors = np.split(np.arange(len(moments)), [size])
    gain = regression.regress(moments, inputs, errors, _RIDGE * size / sample.records)
    return gain, centred * (sample.mean[errors] - gain @ sample.mean[inputs])
