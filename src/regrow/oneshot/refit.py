"""Moves the weights that stay, so that a layer's outputs change least."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from regrow.errors import InputError
from regrow.models.listening import Heard, hearing
from regrow.models.patches import input_patches
from regrow.models.weights import Weight
from regrow.ops.backend import at_once

_LEAST_RIDGE = 0.005
_MOST_ITERATIONS, _TOLERANCE, _ROWS_AT_ONCE = 20, 3e-3, 128


@dataclass
class Products:
    """The sum of x x^T [groups, fan-in, fan-in] over `count` inputs x."""

    total: Tensor
    count: int = 0


@contextmanager
def input_products(model: nn.Module, weights: Sequence[Weight]) -> Iterator[dict[Weight, Products]]:
    """Meanwhile sums the products of the inputs of each weight that its layers apply whole and as it is."""
    sums, by_id = dict[Weight, Products](), {id(weight.parameter): weight for weight in weights}

    def hear(heard: Heard) -> None:
        weight, wiring = by_id.get(id(heard.product.weight)), heard.product.wiring
        if weight and not wiring.embedding and wiring.transposed == weight.wiring.transposed and heard.output.numel():
            _add(sums, weight, heard)

    with hearing(model, [owner for weight in weights for owner in weight.owners], hear):
        yield sums


@torch.inference_mode(False)
@torch.no_grad()
def _add(sums: dict[Weight, Products], weight: Weight, heard: Heard) -> None:
    wiring, inputs, size = heard.product.wiring, heard.batched_inputs, heard.output_size
    for examples in inputs.split(at_once(inputs[0].numel(), inputs.device)):
        rows = input_patches(wiring, examples, size).transpose(0, 1).flatten(1, 2).float()
        if weight not in sums:
            sums[weight] = Products(rows.new_zeros(len(rows), rows.shape[2], rows.shape[2]))
        with torch.autocast(rows.device.type, enabled=False):
            sums[weight].total.baddbmm_(rows.mT, rows)
        sums[weight].count += rows.shape[1]


def refitted(name: str, rows: Tensor, mask: Tensor, inputs: Products) -> Tensor:
    """For each of the `rows` w [outputs, fan-in], the v that is 0 outside `mask` and minimises (v - w) G (v - w).

    G has the inputs' products, which are overwritten. Its diagonal grows by the share fan-in / inputs, so that few
    inputs move the weights little. Each row has its own mask and so its own system of equations.
    Conjugate gradients solve them all together, with one matrix product an iteration.
    """
    products, ridge = inputs.total, _LEAST_RIDGE + rows.shape[1] / inputs.count
    scale = products.diagonal(dim1=1, dim2=2).sqrt()[:, None]
    if not scale.isfinite().all():
        raise InputError(f"The inputs of {name} are not finite, so it cannot be refitted. Check the batches.")
    scale = scale.where(scale > 0, 1)
    products.div_(scale).div_(scale.mT).diagonal(dim1=1, dim2=2).fill_(1 + ridge)
    result, kept = (
        part.unflatten(0, (len(products), -1))
        for part in (rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format), mask)
    )
    for own, own_kept in zip(result.split(_ROWS_AT_ONCE, 1), kept.split(_ROWS_AT_ONCE, 1), strict=True):
        own += _solve(products, (own * scale).masked_fill_(own_kept, 0) @ products, own_kept.float()) / scale
    return result.masked_fill_(~kept, 0).flatten(0, 1)


def _solve(matrix: Tensor, targets: Tensor, kept: Tensor) -> Tensor:
    """x `matrix` = `targets` in the `kept` entries of each row, and x = 0 in the others."""
    solution, residual = torch.zeros_like(targets), targets * kept
    direction, error = residual.clone(), _dot(residual, residual)
    enough = _TOLERANCE * error.sum()
    for _ in range(_MOST_ITERATIONS):
        if error.sum() <= enough:
            break
        image = (direction @ matrix).mul_(kept)
        length = (error / _dot(direction, image)).nan_to_num_(0, 0, 0)
        solution.addcmul_(length, direction)
        residual.addcmul_(length, image, value=-1)
        error, earlier = _dot(residual, residual), error
        direction.mul_((error / earlier).nan_to_num_(0, 0, 0)).add_(residual)
    return solution


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right)[..., None]
