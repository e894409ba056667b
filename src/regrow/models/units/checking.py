"""Checks a change to a model by running it."""

import io
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from regrow.models.running import evaluating, swapped, tensor_leaves
from regrow.models.surgery import keep_units
from regrow.models.units.groups import UnitGroup

_BYTES_AT_ONCE = 2**29
"""A check copies the weights that it changes."""


def outputs_of(model: nn.Module, call: Callable[[], Any]) -> list[Tensor]:
    with evaluating(model), torch.compiler.set_stance("force_eager"):
        return [leaf.clone() for leaf in tensor_leaves(call())]


def difference(model: nn.Module, call: Callable[[], Any], expected: list[Tensor] | None) -> str | None:
    """How the model's outputs depart from those expected, beyond rounding. With none, only a failure counts."""
    try:
        with redirect_stderr(io.StringIO()):  # A failing torch.fx graph prints its code.
            outputs = outputs_of(model, call)
    except Exception as error:  # A user's forward may fail in any way.
        return f"the model fails with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if expected is None:
        return None
    if [output.shape for output in outputs] != [output.shape for output in expected]:
        return "the model's outputs change their shape"
    for output, wanted in zip(outputs, expected, strict=True):
        rounding = max(1e-4, 8 * torch.finfo(wanted.dtype).eps) if wanted.is_floating_point() else 0
        scale = float(wanted.float().nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
        if not torch.allclose(output.float(), wanted.float(), rtol=0, atol=rounding * scale, equal_nan=True):
            return "the model's outputs change"
    return None


def why_not_cut(model: nn.Module, call: Callable[[], Any], groups: Sequence[UnitGroup]) -> dict[UnitGroup, str]:
    """With half its units silenced, changing them must change no output, and neither must cutting them out.

    A check runs the model three times, so many groups share one, and are split only if it fails.
    """
    faults = {group: group.coupled for group in groups if group.coupled}
    tried = [group for group in groups if not group.coupled and group.count > 1]
    most = max(_BYTES_AT_ONCE, _bytes(tried) // 8)
    waiting = [tried] if tried else []
    while waiting:
        some = waiting.pop()
        if len(some) == 1:
            if fault := _fault(model, call, some):
                faults[some[0]] = f"without some of them {fault}"
        elif _bytes(some) > most or _fault(model, call, some):
            waiting += [some[::2], some[1::2]]
    return faults


def _weights(groups: Sequence[UnitGroup]) -> set[Tensor]:
    return {part.tensor for group in groups for part in (*group.producers, *group.readers)}


def _bytes(groups: Sequence[UnitGroup]) -> int:
    return sum(tensor.nbytes for tensor in _weights(groups))


@torch.no_grad()
def _fault(model: nn.Module, call: Callable[[], Any], groups: Sequence[UnitGroup]) -> str | None:
    with swapped((tensor, tensor.clone()) for tensor in _weights(groups)), ExitStack() as cuts:
        for reader in (reader for group in groups for reader in group.readers):
            reader.of()[1::2] = 0
        expected = outputs_of(model, call)
        for producer in (producer for group in groups for producer in group.producers):
            producer.of()[1::2].neg_()
        if fault := difference(model, call, expected):
            return fault
        for group in groups:
            cuts.callback(keep_units(group, np.arange(0, group.count, 2), groups))
        return difference(model, call, expected)
