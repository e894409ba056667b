"""The kernel of `ops.mlp.train`."""

from regrow.ops.kernels import tiles
from regrow.ops.kernels.compiler import Array, helper, kernel, prange
from regrow.ops.kernels.simd import LANES, splat, zeros


@helper
def _train(weights: Array, plan: Array, data: Array, picks: Array, labels: Array, batch: int, lr: float) -> None:
    net = tiles.network(plan, weights)
    # A batch of several tiles must see the same weights throughout.
    update = net.weights if batch <= LANES else zeros(len(net.weights))
    for start in range(0, len(picks), batch):
        size = min(batch, len(picks) - start)
        for first in range(start, start + size, LANES):
            tiles.forward(net, data, picks, first)
            error = tiles.output(net) - tiles.targets(net, labels, picks, first)
            tiles.backward(net, splat(-2 * lr / size) * error)
            tiles.add_outer_products(update, net, net.slopes, data, min(LANES, start + size - first), tiles.PLAIN)
        if batch > LANES:
            for slot in range(len(update)):
                net.weights[slot] += update[slot]
                update[slot] = 0.0
    slots = tiles.weight_slots(plan)
    for w in range(len(weights)):
        weights[w] = net.weights[slots[w]]


@kernel
def train(weights: Array, plan: Array, data: Array, picks: Array, labels: Array, batch: int, lr: float) -> None:
    for seed in prange(len(weights)):
        _train(weights[seed], plan, data, picks[seed], labels, batch, lr)
