"""Follows the leading eigenvectors of second moments C, in time and memory that are linear in their width.

Only C Q is kept, for a few orthonormal columns Q. The Nystrom approximation (C Q) inv(Q' C Q) (C Q)' then gives new
eigenvectors, which become the next Q. Each round is also a step of subspace iteration.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regrow.ops import kernels, random
from regrow.ops.backend import has_kernel
from regrow.ops.kernels.padding import padded

_SHIFT = 1e-5
"""Of the largest product. It keeps Q' C Q definite, whatever float32 has rounded, and is taken off again."""


def random_basis(keys: Tensor, groups: int, width: int, count: int) -> Tensor:
    """[S, groups, width, count] orthonormal columns, on the CPU."""
    draws = random.uniform(keys, 0, groups * width * count).view(-1, groups, width, count)
    return torch.from_numpy(np.linalg.qr(draws.double().numpy())[0]).float()


def moments(rows: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of x x' Q and of x' x over `rows` [S, G, N, width]. If Q has one more entry, each x ends in a 1."""
    if has_kernel(rows):
        count = basis.shape[3]
        basis = functional.pad(basis, (0, padded(count, kernels.factored.LANES) - count)).contiguous()
        products, squares = torch.zeros_like(basis), basis.new_empty(basis.shape[:2])
        kernels.factored.moments(*(own.flatten(0, 1) for own in (products, squares, rows.contiguous(), basis)))
        return products[..., :count], squares
    rows = functional.pad(rows, (0, basis.shape[2] - rows.shape[3]), value=1)
    return rows.mT @ (rows @ basis), rows.square().sum(dim=(2, 3))


def eigenpairs(basis: Tensor, moved: Tensor) -> tuple[Tensor, Tensor]:
    """From Q and C Q [..., width, count]: the eigenvalues, largest first, and their vectors. Both are on the CPU."""
    q, y = basis.cpu().double().numpy(), moved.cpu().double().numpy()
    largest = np.abs(y).max(axis=(-2, -1), keepdims=True)
    if not (usable := np.isfinite(largest) & (largest > 0)).all():  # A layer that met nothing, or a diverged one.
        y, largest = np.where(usable, y, 0), np.where(usable, largest, 1e-30)
    y += (shift := _SHIFT * largest) * q
    inner, axes = np.linalg.eigh(q.mT @ y)
    half = y @ (axes / np.sqrt(np.maximum(inner[..., None, :], shift)))
    values, turn = (own[..., ::-1] for own in np.linalg.eigh(half.mT @ half))
    vectors = half @ (turn / np.sqrt(values)[..., None, :])
    return torch.from_numpy((values - shift[..., 0]).clip(0)).float(), torch.from_numpy(vectors).float()
