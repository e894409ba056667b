from fractions import Fraction

import torch


class ContinualBackprop:
    """SGD by autograd in float64, one example at a time, and the replacement of Dohare et al. (2024)."""

    def __init__(self, layers, activation, lr, l2):
        self.layers = [tuple(part.double().requires_grad_() for part in layer) for layer in layers]
        self.activation, self.lr, self.l2 = getattr(torch, activation), lr, l2
        self.books = [torch.zeros(3, len(bias), dtype=torch.float64) for _, bias in layers[:-1]]
        self.credit = [Fraction()] * len(self.books)

    def step(self, x, y):
        sums, self.levels = [], [x.double()]
        self.before = [weights.detach().clone() for weights, _ in self.layers]
        for weights, bias in self.layers:
            weights.grad = bias.grad = None
            sums.append(weights @ self.levels[-1] + bias)
            sums[-1].retain_grad()
            self.levels.append(self.activation(sums[-1]))
        output = sums[-1]
        ((output[0] - y) ** 2 if len(output) == 1 else -output.log_softmax(0)[int(y)]).backward()
        for part in (part for layer in self.layers for part in layer):
            part.data -= self.lr * (part.grad + self.l2 * part.data)
        return sums

    @torch.no_grad()
    def replace(self, adaptable, decay, rate, maturity, draw):
        going = []
        for n, (utility, mean, age) in enumerate(self.books):
            h, outgoing = self.levels[n + 1], self.before[n + 1].abs().mean(dim=0)
            age += 1
            mean += (1 - decay) * (h - mean)
            correction = 1 - decay**age
            score = (h - mean / correction).abs() / self.before[n].abs().mean(dim=1) if adaptable else h.abs()
            utility += (1 - decay) * (score * outgoing - utility)
            self.credit[n] += Fraction(rate) * int((age > maturity).sum())
            if self.credit[n] >= 1:
                self.credit[n] -= 1
                unit = (utility / correction).masked_fill(age <= maturity, torch.inf).argmin()
                self.layers[n + 1][1].add_(self.layers[n + 1][0][:, unit] * mean[unit] / correction[unit])
                going.append((n, unit))
        for n, unit in going:
            self.layers[n][0][unit], self.layers[n][1][unit], self.books[n][:, unit] = draw(n), 0, 0
        for n, unit in going:
            self.layers[n + 1][0][:, unit] = 0
        return len(going)
