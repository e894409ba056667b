"""The kernel of `ops.mlp.train`."""

from regrow.ops.kernels import tiles
from regrow.ops.kernels.compiler import Array, helper, kernel, prange
from regrow.ops.kernels.layout import PLAIN, SLOT, Images, Layout
from regrow.ops.kernels.simd import LANES, splat, zeros


@helper
def _train(layout: Layout, weights: Array, data: Images, picks: Array, labels: Array, batch: int, lr: float) -> None:
    net = tiles.network(layout, weights, data)
    # A batch of several tiles must see the same weights throughout.
    update = net.weights if batch <= LANES else zeros(len(net.weights))
    for start in range(0, len(picks), batch):
        stop = min(start + batch, len(picks))
        for first in range(start, stop, LANES):
            tile = picks[first : min(first + LANES, stop)]
            tiles.forward(net, tile, 0)
            error = tiles.output(net) - tiles.targets(net, labels, tile)
            tiles.backward(net, splat(-2 * lr / (stop - start)) * error)
            tiles.add_outer_products(update, net, net.slopes, len(tile), PLAIN)
        if batch > LANES:
            for slot in range(len(update)):
                net.weights[slot] += update[slot]
                update[slot] = 0.0
        tiles.arrange_first_layer(net)
    for w in range(len(weights)):
        weights[w] = net.weights[layout[1][w, SLOT]]


@kernel
def train(layout: Layout, weights: Array, data: Images, picks: Array, labels: Array, batch: int, lr: float) -> None:
    for seed in prange(len(weights)):
        _train(layout, weights[seed], data, picks[seed], labels, batch, lr)
