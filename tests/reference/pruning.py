import math
from itertools import pairwise

import numpy as np


class Network:
    def __init__(self, flat, sizes):
        self.flat, self.sizes = np.array(flat, dtype=float), sizes
        self.alive = np.ones(len(self.flat), bool)
        self.wires = [(n, i, j) for n, (a, b) in enumerate(pairwise(sizes)) for i in range(b) for j in range(a)]

    def layers(self, flat):
        ends = np.cumsum([a * b for a, b in pairwise(self.sizes)])
        return [part.reshape(-1, a) for part, a in zip(np.split(flat, ends[:-1]), self.sizes, strict=False)]

    def levels(self, x, dropped=()):
        flat = self.flat.copy()
        flat[list(dropped)] = 0
        *hidden, last = self.layers(flat)
        levels = [x]
        for layer in hidden:
            levels.append(np.maximum(layer @ levels[-1], 0))
        return [*levels, 1 / (1 + np.exp(-last @ levels[-1]))]

    def output(self, x, dropped=()):
        return self.levels(x, dropped)[-1][0]

    def inputs_of_weights(self, x):
        levels = self.levels(x)
        return np.array([levels[layer][j] for layer, _, j in self.wires])

    def output_gradient(self, x):
        """df/dw."""
        levels, parts = self.levels(x), []
        slope = levels[-1] * (1 - levels[-1])
        for layer, inputs in zip(self.layers(self.flat)[::-1], levels[-2::-1], strict=True):
            parts.insert(0, np.outer(slope, inputs).ravel())
            slope = (slope @ layer) * (inputs > 0)
        return np.concatenate(parts)

    def disconnected(self):
        live = [wire for wire, alive in zip(self.wires, self.alive, strict=True) if alive]
        fed, heard = {(0, j) for j in range(self.sizes[0])}, {(len(self.sizes) - 1, 0)}
        for _ in self.sizes:
            fed |= {(layer + 1, i) for layer, i, j in live if (layer, j) in fed}
            heard |= {(layer, j) for layer, i, j in live if (layer + 1, i) in heard}
        return self.alive & ~np.array([(layer, j) in fed and (layer + 1, i) in heard for layer, i, j in self.wires])


def observe(name, settings, network, trace, x, y, draw):
    """One step of a criterion. `draw(attempt, size)` gives the weights that the dropout pruner drops."""
    decay, f = settings.get("decay"), network.output(x)
    if name == "dropout":
        size = max(1, math.floor(settings["p"] * network.alive.sum() + 1e-9))
        for attempt in range(settings["k"]):
            dropped = draw(attempt, size)
            trace[dropped] = decay * trace[dropped] + (1 - decay) * abs(f - network.output(x, dropped))
        return trace
    if name == "magnitude":
        return abs(network.flat)
    if name == "activation":
        z = abs(network.flat * network.inputs_of_weights(x))
    elif name == "gradient":
        z = abs(network.flat * 2 * (f - y) * network.output_gradient(x))
    elif name == "ideal":
        z = np.array([abs(f - network.output(x, [w])) for w in range(len(trace))])
    elif name == "signed":
        s = -network.flat * network.output_gradient(x)
        z = 2 * (f - y) * s + settings["curvature"] * s**2
    return decay * trace + (1 - decay) * z


def prune_one(network, utility):
    orphans = np.flatnonzero(network.disconnected())
    victim = orphans[0] if len(orphans) else min(np.flatnonzero(network.alive), key=lambda w: (utility[w], w))
    network.alive[victim], network.flat[victim] = False, 0
