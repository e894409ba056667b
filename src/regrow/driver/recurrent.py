"""The gates of an RNN, LSTM or GRU, which torch's fused functions hide. They are computed again, step by step.

That has no dropout between the layers.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from regrow.driver.passes import Call
from regrow.models.products import LINEAR
from regrow.models.running import floating

_Products = dict[str, list[tuple[Tensor, Tensor]]]
"""For each weight's name, its inputs and outputs at each step."""


@torch.enable_grad()
def gate_calls(module: Any, inputs: Any, first: Any, gradients: Mapping[int, Tensor]) -> dict[str, Call]:
    """For each weight's name. `gradients` are those of the module's sequence and last states, by their places."""
    dtype, cell = next(module.parameters()).dtype, isinstance(module, nn.RNNCellBase)
    packed = inputs if isinstance(inputs, PackedSequence) else None
    batched = packed is not None or inputs.dim() == (2 if cell else 3)

    def as_sequence(values: Tensor) -> Tensor:
        """[examples, steps, width]."""
        if packed is not None:
            return pad_packed_sequence(packed._replace(data=values), batch_first=True)[0]
        values = values if batched else values[None]
        return values[:, None] if cell else values if module.batch_first or not batched else values.transpose(0, 1)

    def as_states(values: Tensor) -> Tensor:
        """[layers * directions, examples, width]."""
        values = values if batched else values.unsqueeze(-2)
        return (values[None] if cell else values).to(dtype)

    sequence = as_sequence(inputs if packed is None else packed.data).detach().to(dtype).requires_grad_()
    live = as_sequence(packed.data.new_ones(len(packed.data), 1, dtype=torch.bool)) if packed is not None else None
    products: _Products = {}
    starts, lasts = [as_states(state.detach()) for state in floating(first)], list[list[Tensor]]()
    ways = ["", "_reverse"][: 1 + getattr(module, "bidirectional", False)]
    for suffixes in [[""]] if cell else ([f"_l{layer}{way}" for way in ways] for layer in range(module.num_layers)):
        outputs = []
        for suffix in suffixes:
            output, last = _unroll(module, suffix, sequence, [start[len(lasts)] for start in starts], live, products)
            outputs.append(output)
            lasts.append(last)
        sequence = torch.cat(outputs, dim=2)
    results = [*([] if cell else [sequence]), *map(torch.stack, zip(*lasts, strict=True))]
    pulls = {n: as_states(each) if cell or n else as_sequence(each).to(dtype) for n, each in gradients.items()}
    gates = [output for own in products.values() for _, output in own]
    ends = [results[n] for n in pulls]
    slopes = iter(
        torch.autograd.grad(ends, gates, [*pulls.values()], materialize_grads=True)
        if ends
        else map(torch.zeros_like, gates)
    )
    return {
        name: Call(
            LINEAR, len(sequence), torch.stack([x for x, _ in own], 1), torch.stack([next(slopes) for _ in own], 1)
        )
        for name, own in products.items()
    }


def _unroll(
    module: Any, suffix: str, sequence: Tensor, state: list[Tensor], live: Tensor | None, products: _Products
) -> tuple[Tensor, list[Tensor]]:
    """One layer in one direction. Its state is h, and for an LSTM c."""

    def linear(kind: str, values: Tensor) -> Tensor:
        bias = getattr(module, f"bias_{kind}{suffix}", None)
        weight = getattr(module, f"weight_{kind}{suffix}").detach()
        output = nn.functional.linear(values, weight, None if bias is None else bias.detach()).requires_grad_()
        products.setdefault(f"weight_{kind}{suffix}", []).append((values.detach() * present, output))
        return output

    projected, steps = getattr(module, "proj_size", 0), range(sequence.shape[1])
    widths = [projected or module.hidden_size, *[module.hidden_size] * isinstance(module, nn.LSTM | nn.LSTMCell)]
    state, outputs = state or [sequence.new_zeros(len(sequence), width) for width in widths], {}
    for step in reversed(steps) if suffix.endswith("reverse") else steps:
        present = sequence.new_ones((1, 1), dtype=torch.bool) if live is None else live[:, step]
        from_input, from_state = linear("ih", sequence[:, step]), linear("hh", state[0])
        if len(state) == 2:
            admit, keep, candidate, emit = (from_input + from_state).chunk(4, dim=1)
            memory = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
            hidden = emit.sigmoid() * memory.tanh()
            new = [linear("hr", hidden) if projected else hidden, memory]
        elif isinstance(module, nn.GRU | nn.GRUCell):
            (reset, update, candidate), own = from_input.chunk(3, dim=1), from_state.chunk(3, dim=1)
            candidate = (candidate + (reset + own[0]).sigmoid() * own[2]).tanh()
            new = [candidate.lerp(state[0], (update + own[1]).sigmoid())]
        else:
            new = [getattr(torch, module.nonlinearity)(from_input + from_state)]
        state = [after.where(present, before) for after, before in zip(new, state, strict=True)]
        outputs[step] = state[0] * present
    return torch.stack([outputs[step] for step in steps], dim=1), state
