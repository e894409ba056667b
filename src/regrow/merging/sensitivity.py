"""How much the model's output feels a change in each reader's outputs."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from regrow.merging.calibration import Calibration
from regrow.models.batches import count_examples, is_divisible, some_examples
from regrow.models.listening import Heard
from regrow.models.running import floating
from regrow.models.units.groups import Slice

_ENOUGH_RECORDS, _ENOUGH_EXAMPLES, _RECORDS_AT_ONCE = 4096, 512, 256
_WIDEST, _SHRINKAGE = 4096, 0.02
log = logging.getLogger("regrow")


class Sensitivity:
    """Sums G, the products g g' of the gradients at each reader's outputs. A change e there costs about e' G e.

    The gradient is of the loss, if `forward` returns one, and else of a random projection of the model's output.
    G is the output factor of K-FAC (Martens and Grosse, 2015). For a very wide reader it is diagonal.
    """

    def __init__(self, calibration: Calibration, readers: Sequence[Slice]) -> None:
        self._calibration, self._generator = calibration, torch.Generator().manual_seed(0)
        self._sums, self._records, self._examples = dict[Slice, Tensor](), dict.fromkeys(readers, 0), 0

    def sums(self, batches: Sequence[Any]) -> dict[Slice, Tensor]:
        """G for each reader, or for none."""
        try:
            for part in self._parts(batches):
                self._add(part)
                if min(self._records.values()) >= _ENOUGH_RECORDS or self._examples >= _ENOUGH_EXAMPLES:
                    break
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # As when the model works in place on what its backward pass would need.
            return _none(str(error).partition("\n")[0].rstrip("."))
        if unknown := [
            r for r in self._records if r not in self._sums or not 0 < self._sums[r].abs().sum() < torch.inf
        ]:
            return _none(f"what `forward` returns has no usable gradient for {len(unknown)} of the layers")
        return self._sums

    def _parts(self, batches: Sequence[Any]) -> Iterator[Any]:
        """From all over the data, which may be sorted. Small parts bound the memory of a backward pass."""
        divisible = is_divisible(self._calibration.model, batches[0], self._calibration.forward)
        for place in sorted(range(len(batches)), key=lambda place: place * (5**0.5 - 1) / 2 % 1):
            start, batch = 0, batches[place]
            if not (divisible and count_examples(batch)):
                yield batch
            while divisible and start < count_examples(batch):
                size = max(1, _RECORDS_AT_ONCE * self._examples // max(1, min(self._records.values())))
                yield some_examples(batch, start, start := start + size)

    def _add(self, batch: Any) -> None:
        outputs: list[tuple[Slice, Tensor, Tensor | None]] = []

        def hear(reader: Slice, heard: Heard) -> Tensor:
            output = heard.output if heard.output.requires_grad else heard.output.detach().requires_grad_()
            outputs.append((reader, output, self._calibration.present(reader, heard)))
            return output.clone()  # The model may go on in place.

        self._examples += (examples := count_examples(batch) or 1)
        with self._calibration.hearing(self._records, hear), torch.enable_grad():
            result = self._calibration.run(batch)
            if not outputs or (objective := self._objective(result, examples, outputs[-1][2])) is None:
                return
            gradients = torch.autograd.grad(objective, [output for _, output, _ in outputs], materialize_grads=True)
        for (reader, _, present), gradient in zip(outputs, gradients, strict=True):
            assert reader.wiring
            rows = gradient.movedim(reader.wiring.unit_axis, -1)[None].flatten(0, -2).float()
            rows = rows if present is None else rows[present.flatten()]
            products = rows.T @ rows if rows.shape[1] <= _WIDEST else rows.square().sum(dim=0)
            self._sums[reader] = products.cpu().add_(self._sums.get(reader, 0))
            self._records[reader] += len(rows)

    def _objective(self, result: Any, examples: int, present: Tensor | None) -> Tensor | None:
        leaves = floating(dict(result) if isinstance(result, Mapping) else result)
        if (output := next((leaf for leaf in leaves if leaf.requires_grad), None)) is None:
            return None
        if not output.dim():
            return output * examples  # A mean loss. Each example should weigh the same in parts of any size.
        by_token = present is not None and present.numel() == output[..., 0].numel()
        rows = output[present.reshape(output.shape[:-1])] if present is not None and by_token else output
        probe = torch.randn(rows.shape, generator=self._generator).to(rows.device)
        if isinstance(result, Mapping) and output is result.get("logits") and rows.shape[-1] > 1:
            # The Fisher information of the softmax: a logit matters as far as it changes the probabilities.
            chances = rows.detach().float().softmax(dim=-1)
            probe = probe.mul_(chances.sqrt()).sub_(chances * probe.sum(dim=-1, keepdim=True))
        return (rows * probe).sum()


def felt(sums: Tensor, weights: Tensor) -> Tensor:
    """R `weights`, where R'R is G. That is shrunk a little towards the identity, since it is from few records."""
    if sums.dim() == 1:
        return (sums + _SHRINKAGE * sums.mean()).sqrt()[:, None] * weights.to(sums)
    shrunk = sums.double() + (_SHRINKAGE * sums.diagonal().double().mean() + 1e-300) * torch.eye(len(sums)).double()
    return torch.linalg.cholesky(shrunk, upper=True) @ weights.to(shrunk)


def _none(cause: str) -> dict[Slice, Tensor]:
    log.info(f"Units are weighed by their effect on the next layer, and not on the model's output: {cause}.")
    return {}
