"""A sparse perceptron as masked matrices, in float64, a step at a time."""

import numpy as np

FUNCTIONS = {
    "relu": (lambda z: np.maximum(z, 0), lambda z: 1.0 * (z > 0)),
    "leaky_relu": (lambda z: np.maximum(z, 0.01 * z), lambda z: np.where(z > 0, 1, 0.01)),
    "tanh": (np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    "sigmoid": (lambda z: 1 / (1 + np.exp(-z)), lambda z: np.exp(-z) / (1 + np.exp(-z)) ** 2),
}


class Network:
    def __init__(self, learner, seed):
        self.settings, layers = learner.network, learner.matrices()
        self.weights, self.biases = ([layer[part][seed].double().numpy().copy() for layer in layers] for part in (0, 1))
        self.masks = self.split(np.isin(np.arange(sum(learner.areas)), learner.positions()[seed]))

    def split(self, flat):
        parts = np.split(flat, np.cumsum([weights.size for weights in self.weights])[:-1])
        return [part.reshape(weights.shape) for part, weights in zip(parts, self.weights, strict=True)]

    def forward(self, x, weights=None):
        inputs, sums = [x], []
        for own, bias in zip(weights or self.weights, self.biases, strict=True):
            sums.append(own @ inputs[-1] + bias)
            inputs.append(FUNCTIONS[self.settings.activation][0](sums[-1]))
        return inputs[:-1], sums

    def gradients(self, x, y):
        """Each layer's inputs and slopes, and the outputs."""
        inputs, sums = self.forward(x)
        groups = sums[-1].reshape(len(y), -1)
        if groups.shape[1] == 1:
            slopes = [2 * (sums[-1] - y)]
        else:
            chances = np.exp(groups) / np.exp(groups).sum(1, keepdims=True)
            slopes = [(chances - np.eye(groups.shape[1])[y.astype(int)]).ravel()]
        for weights, own in zip(self.weights[:0:-1], sums[-2::-1], strict=True):
            slopes.insert(0, weights.T @ slopes[0] * FUNCTIONS[self.settings.activation][1](own))
        return inputs, slopes, sums[-1]

    def update(self, inputs, slopes):
        lr, l2 = self.settings.lr, self.settings.l2
        for weights, bias, mask, x, slope in zip(self.weights, self.biases, self.masks, inputs, slopes, strict=True):
            weights -= lr * mask * (np.outer(slope, x) + l2 * weights)
            bias -= lr * self.settings.biased * (slope + l2 * bias)


def joined(matrices):
    return np.concatenate([matrix.ravel() for matrix in matrices])
