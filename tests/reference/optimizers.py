"""The update rules in float64, one step at a time. A layer is one matrix, with its bias as the last column."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional


class Rows(NamedTuple):
    """A layer's inputs, which end in a 1, and the loss's gradient at its outputs."""

    x: torch.Tensor
    slopes: torch.Tensor


class Sgd:
    def __init__(self, lr, l2=0.0):
        self.lr, self.l2, self.t = lr, l2, 0

    def step(self, weights, gradients, inputs, noise):
        """`inputs` has each layer's `Rows`. Returns the new weights."""
        self.t += 1
        return self.moved(weights, gradients, inputs, noise)

    def moved(self, weights, gradients, inputs, noise):
        return [w - self.lr * (g + self.l2 * w) for w, g in zip(weights, gradients, strict=True)]


class L2Init(Sgd):
    def __init__(self, lr, strength):
        super().__init__(lr)
        self.strength, self.first = strength, None

    def moved(self, weights, gradients, inputs, noise):
        self.first = self.first or weights
        layers = zip(weights, gradients, self.first, strict=True)
        return [w - self.lr * (g + self.strength * (w - first)) for w, g, first in layers]


class ShrinkAndPerturb(Sgd):
    def __init__(self, lr, shrink, sigma):
        super().__init__(lr, shrink)
        self.sigma = sigma

    def moved(self, weights, gradients, inputs, noise):
        return super().moved(weights, [g + self.sigma * n for g, n in zip(gradients, noise, strict=True)], None, None)


class WeightClipping(Sgd):
    def __init__(self, lr, bound):
        super().__init__(lr)
        self.bound = bound

    def moved(self, *arguments):
        limited = ((w, self.bound / math.sqrt(w.shape[1] - 1)) for w in super().moved(*arguments))
        return [w.clamp(-limit, limit) for w, limit in limited]


class UPGD(Sgd):
    def __init__(self, lr, decay, shrink, sigma):
        super().__init__(lr, shrink)
        self.decay, self.sigma, self.traces = decay, sigma, {}

    def moved(self, weights, gradients, inputs, noise):
        for n, (w, g) in enumerate(zip(weights, gradients, strict=True)):
            self.traces[n] = self.decay * self.traces.get(n, 0) + (1 - self.decay) * -w * g
        top = max(u.max() for u in self.traces.values())
        spared = [torch.sigmoid(u / (1 - self.decay**self.t) / top) for u in self.traces.values()]
        gated = [(g + self.sigma * n) * (1 - s) for g, n, s in zip(gradients, noise, spared, strict=True)]
        return super().moved(weights, gated, None, None)


class Adam(Sgd):
    """By torch's own."""

    def __init__(self, lr, betas, eps):
        super().__init__(lr)
        self.settings, self.inner = (lr, betas, eps), None

    def moved(self, weights, gradients, inputs, noise):
        self.inner = self.inner or torch.optim.Adam([w.clone() for w in weights], *self.settings)
        own = self.inner.param_groups[0]["params"]
        for parameter, w, g in zip(own, weights, gradients, strict=True):
            parameter.data, parameter.grad = w.clone(), g
        self.inner.step()
        return [parameter.data for parameter in own]


class Decorrelated(Sgd):
    """With whole matrices C and P. `bases` are the first directions, in which each layer's C is sketched."""

    def __init__(self, lr, l2, bases, rank, every, decay, max_gain, anneal, first_gain=1.0, first_l2=0.0):
        super().__init__(lr, l2)
        self.rank, self.every, self.decay = rank, every, decay
        self.max_gain, self.first_gain, self.first_l2 = max_gain, first_gain, first_l2
        self.anneal, self.squares = anneal, []
        self.bases = [basis.double().numpy() for basis in bases]
        self.moments = [np.zeros((len(basis),) * 2) for basis in bases]
        self.traces, self.p = [0.0] * len(bases), [np.eye(len(basis)) for basis in bases]

    def moved(self, weights, gradients, inputs, noise):
        changed = [g @ torch.from_numpy(p) for g, p in zip(gradients, self.p, strict=True)]
        changed[0] += self.first_l2 * weights[0]
        self.squares.append(sum(float(slopes.square().sum()) * len(slopes) for _, slopes in inputs))
        for n, (x, _) in enumerate(inputs):
            self.moments[n] += (x.T @ x).numpy() / len(x)
            self.traces[n] += float(x.square().sum()) / len(x)
            if self.t % self.every == 0:
                self.estimate(n)
        return super().moved(weights, changed, None, None)

    def estimate(self, n):
        c, q = self.moments[n], self.bases[n]
        values, vectors = np.linalg.eigh(c @ q @ np.linalg.pinv(q.T @ c @ q) @ q.T @ c)
        values, vectors = values[::-1][: q.shape[1]], vectors[:, ::-1][:, : q.shape[1]]
        rank = min(self.rank, len(c) - 1)
        kept = np.minimum(values[:rank], max(values[rank], self.traces[n] / (20 * self.max_gain)))
        p = np.eye(len(c)) - vectors[:, :rank] * (1 - kept / values[:rank]) @ vectors[:, :rank].T
        gain = min(self.max_gain, self.traces[n] / (self.traces[n] - (values[:rank] - kept).sum()))
        periods = np.reshape(self.squares, (-1, self.every)).sum(axis=1)[::-1]
        recent, usual = (np.average(periods, weights=decay ** np.arange(len(periods))) for decay in (0.7, 0.998))
        self.p[n] = p * gain * min(4, recent / usual) ** self.anneal * (self.first_gain if n == 0 else 1)
        self.bases[n], self.moments[n] = vectors, self.decay * vectors * values @ vectors.T
        self.traces[n] *= self.decay


def gradients_of(weights, activation, x, y):
    """Of a perceptron's mean loss on the rows `x`. Returns its outputs, the gradients and each layer's `Rows`."""
    weights, level, inputs, sums = [w.clone().requires_grad_() for w in weights], x.double(), [], []
    for w in weights:
        inputs.append(torch.cat([level, torch.ones(len(x), 1)], dim=1))
        sums.append(inputs[-1] @ w.T)
        level = getattr(torch, activation)(sums[-1])
    outputs = sums[-1]
    loss = (outputs[:, 0] - y).square().mean() if outputs.shape[1] == 1 else functional.cross_entropy(outputs, y.long())
    gradients = torch.autograd.grad(loss, weights + sums)
    rows = [Rows(own.detach(), slopes) for own, slopes in zip(inputs, gradients[len(weights) :], strict=True)]
    return outputs.detach(), gradients[: len(weights)], rows
