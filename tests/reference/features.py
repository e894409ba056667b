import itertools
import math

import numpy as np


class Learner:
    """Shah 2023, Alg. 3 to 5, as the experiments ran them."""

    def __init__(self, incoming, lr, l2, floor=0.001, decay=0.999):
        self.incoming, self.lr, self.l2, self.floor, self.decay = (np.array(incoming, float), lr, l2, floor, decay)
        d = len(self.incoming)
        self.w, self.mu, self.var, self.utility, self.age = (
            np.zeros(d),
            np.zeros(d),
            np.ones(d),
            np.zeros(d),
            np.zeros(d),
        )
        self.r, self.floored = np.zeros((d, d)), 0

    def step(self, x, y):
        b, h = self.decay, 1 / (1 + np.exp(-self.incoming @ x))
        self.mu = b * self.mu + (1 - b) * h
        self.var = np.maximum(b * self.var + (1 - b) * (h - self.mu) ** 2, self.floor)
        self.floored += (self.var == self.floor).sum()
        self.z = z = (h - self.mu) / np.sqrt(self.var)
        error = y - self.w @ z
        self.utility = b * self.utility + (1 - b) * abs(self.w * z)
        self.r = b * self.r + (1 - b) * np.outer(z, z)
        self.w = self.w + self.lr * (error * z - self.l2 * self.w)
        self.age += 1
        return error

    def choose(self, share, pairs=None, quota=0, extra=False):
        """`pairs` are the correlated ones, in the order of their visit."""
        ranked = sorted(range(len(self.w)), key=lambda i: (self.utility[i], i))
        count = math.floor(share * len(ranked) + 1e-9)
        removed, spared, self.decorrelated = ranked[: count if extra else count - quota], [], 0
        for pair in pairs or ():
            lower, higher = sorted(pair, key=ranked.index)
            if self.decorrelated < quota and lower not in removed + spared and higher not in removed:
                removed.append(lower)
                spared.append(higher)
                self.decorrelated += 1
        rest = [i for i in ranked if i not in removed + spared]
        return sorted(removed + rest[: max(0, count - len(removed))])

    def replace(self, chosen, incoming):
        self.utility[chosen] = np.median(self.utility)
        self.incoming[chosen], self.w[chosen], self.mu[chosen], self.var[chosen] = incoming, 0, 0, 1
        self.age[chosen], self.r[chosen], self.r[:, chosen] = 0, 0, 0

    def correlated_pairs(self):
        return [(i, j) for i, j in itertools.combinations(range(len(self.w)), 2) if abs(self.r[i, j]) > 0.85]

    def correlated_pct(self, maturity):
        mature = set(np.flatnonzero(self.age > maturity))
        linked = {i for pair in self.correlated_pairs() if set(pair) <= mature for i in pair}
        return 100 * len(linked) / len(mature) if mature else math.nan
