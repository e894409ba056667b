"""The kernel of `ops.mlp.disconnected`."""

import numpy as np

from regrow.ops.kernels.compiler import Array, helper, kernel, prange


@helper
def _disconnected(out: Array, mask: Array, sizes: Array) -> None:
    fed = np.zeros((len(sizes), sizes.max()), np.uint8)
    heard = np.zeros_like(fed)
    fed[0], heard[-1] = 1, 1
    at = 0
    for layer in range(len(sizes) - 1):
        sources = fed[layer]
        for i in range(sizes[layer + 1]):
            row, any_fed = mask[at:], np.uint8(0)
            for j in range(sizes[layer]):
                any_fed = np.uint8(any_fed | (row[j] & sources[j]))
            fed[layer + 1, i] = any_fed
            at += sizes[layer]
    for layer in range(len(sizes) - 2, -1, -1):
        sources, sources_heard = fed[layer], heard[layer]
        for i in range(sizes[layer + 1] - 1, -1, -1):
            at -= sizes[layer]
            row, out_row, is_heard = mask[at:], out[at:], heard[layer + 1, i]
            for j in range(sizes[layer]):
                sources_heard[j] |= row[j] & is_heard
                out_row[j] = row[j] & ((sources[j] & is_heard) ^ 1)


@kernel
def disconnected(out: Array, mask: Array, sizes: Array) -> None:
    for seed in prange(len(mask)):
        _disconnected(out[seed], mask[seed], sizes)
