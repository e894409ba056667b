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
from regrow.ops.regression import Floats

_SHIFT = 1e-6
"""Of the trace of Q' C Q. It keeps that definite, whatever float32 has rounded, and is taken off again."""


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


def eigenpairs(basis: Tensor, moved: Tensor) -> tuple[Floats, Floats]:
    """From Q and C Q [..., width, count]: the eigenvalues, largest first, and their vectors."""
    q, y = basis.cpu().numpy().astype(float), moved.cpu().numpy().astype(float)
    with np.errstate(invalid="ignore"):
        inner = q.mT @ y
    size = np.trace(inner, axis1=-2, axis2=-1)[..., None, None]
    if not (usable := np.isfinite(size) & (size > 0)).all():  # A layer that met nothing, or a diverged one.
        y, inner, size = np.where(usable, y, 0), np.where(usable, inner, 0), np.where(usable, size, 1e-30)
    y += (shift := _SHIFT * size) * q
    scales, axes = np.linalg.eigh(inner)
    root = axes / np.sqrt(scales[..., None, :].clip(0) + shift)
    values, turn = (own[..., ::-1] for own in np.linalg.eigh(root.mT @ (y.mT @ y) @ root))
    values = np.maximum(values, shift[..., 0] / 2)
    return (values - shift[..., 0]).clip(0), y @ (root @ turn / np.sqrt(values)[..., None, :])
