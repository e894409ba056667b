"""Traces r(i, j) of z_i * z_j, for d normalised features z in each of S networks."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from regrow.errors import InputError, fraction, whole
from regrow.ops import random, traces
from regrow.views.state import State
from regrow.views.units import Signals, Units, rows


class Estimator(ABC):
    """Tracks `r <- decay * r + (1 - decay) * z_i * z_j` for pairs of normalised features z (Shah 2023, ch. 5).

    It holds settings only. The caller, a `Decorrelator`, owns the state, whose traces are under "r".
    Write `check`, `initial`, `observe`, `correlated` and `forget`, or change one of the estimators here.

    Args:
        decay: Of the traces r, which start at 0.
        threshold: A pair is correlated if |r| is above it.

    Example:
        >>> class SameSign(AllPairs):
        ...     def correlated(self, state):
        ...         return (state["r"] > self.threshold).triu(1).nonzero()
        >>> SameSign().correlated({"r": torch.tensor([[[1, -0.9, 0.9], [-0.9, 1, -0.8], [0.9, -0.8, 1]]])}).tolist()
        [[0, 0, 2]]
    """

    version = 1

    def __init__(self, decay: float = 0.999, threshold: float = 0.85) -> None:
        self.decay, self.threshold = fraction("decay", decay), fraction("threshold", threshold)

    @abstractmethod
    def check(self, units: Units) -> None:
        """Refuses a layer that this estimator cannot track."""

    @abstractmethod
    def initial(self, units: Units, device: torch.device) -> State: ...

    @abstractmethod
    def observe(self, state: State, signals: Signals, steps: int) -> None: ...

    @abstractmethod
    def correlated(self, state: State) -> Tensor:
        """[count, 3] rows of (seed's index, i, j) with i < j and |r| above the threshold."""

    @abstractmethod
    def forget(self, state: State, chosen: Tensor) -> None:
        """Clears the correlations of the features in the mask `chosen` [S, d]."""

    def next_event(self, step: int) -> int | None:
        """The next step after `step` at which `refresh` has work."""
        return None

    def refresh(self, state: State, units: Units, step: int) -> None:
        """Called after every window, once any replacement is done."""
        return


class AllPairs(Estimator):
    """The ideal estimator: a trace r of z_i * z_j for every pair (Shah 2023, Alg. 5), quadratic in time and memory.

    Args:
        decay: Of the trace `r <- decay * r + (1 - decay) * z_i * z_j`.
        threshold: A pair is correlated if |r| is above it.

    Example:
        >>> model[0].weight.data[1], model[0].bias.data[1] = model[0].weight[0], model[0].bias[0]  # Twin units.
        >>> estimator = AllPairs(decay=0.8)
        >>> decorrelator = Decorrelator(estimator)
        >>> _ = train(model, GenerateAndTest(Magnitude(), every=20, share=0.25), decorrelator, steps=19)
        >>> [0, 0, 1] in estimator.correlated(decorrelator.state["0"]).tolist()  # The seed's index, i and j.
        True
    """

    LIMIT = 2**27
    """Of seeds * d^2. The trace then takes 1 GB."""

    def check(self, units: Units) -> None:
        if len(units.seeds) * units.count**2 > self.LIMIT:
            raise InputError(
                f"Tracking all pairs of {units.count:,} features for {len(units.seeds)} seeds is past the limit "
                f"of runs * features^2 <= {self.LIMIT:,}. Use fewer, or estimator=random task.correlations=false."
            )

    def initial(self, units: Units, device: torch.device) -> State:
        return {"r": traces.zeros(len(units.seeds), units.count, units.count, device=device)}

    def observe(self, state: State, signals: Signals, steps: int) -> None:
        traces.advance(state["r"], signals.gram_sum(self.decay), self.decay, steps)

    def correlated(self, state: State) -> Tensor:
        return (state["r"].abs() > self.threshold).triu_(1).nonzero()

    def forget(self, state: State, chosen: Tensor) -> None:
        seeds, units = chosen.nonzero(as_tuple=True)
        state["r"][seeds, units] = state["r"][seeds, :, units] = 0


class RandomPairs(Estimator):
    """The random estimator: a trace r of z_i * z_j for a few pairs (Shah 2023, Alg. 6), linear in `pairs` and d.

    Every `every` steps it keeps the pairs with |r| >= threshold, and fills up with other pairs at r = 0.

    Args:
        pairs: How many it tracks in each layer, at most the d * (d - 1) / 2 of a layer of d features.
        every: Steps between draws. A new pair's r needs a few times 1 / (1 - decay) steps to rise.
        decay: Of the trace `r <- decay * r + (1 - decay) * z_i * z_j`.
        threshold: A pair is correlated if |r| is above it.

    Example:
        >>> decorrelator = Decorrelator(RandomPairs(pairs=6, every=10, decay=0.7))
        >>> train(model, GenerateAndTest(Magnitude(), every=10, share=0.25), decorrelator)["regrow/replaced"]
        8
        >>> decorrelator.state["0"]["r"].numel()  # Of the 120 pairs among 16 units.
        6
    """

    def __init__(self, pairs: int = 25, every: int = 5000, decay: float = 0.999, threshold: float = 0.85) -> None:
        super().__init__(decay, threshold)
        self.pairs, self.every = whole("pairs", pairs), whole("every", every)

    def check(self, units: Units) -> None:
        if self.pairs > (total := _pair_count(units.count)):
            raise InputError(
                f"pairs={self.pairs} is more than the {total} pairs among the {units.count} features of "
                f"{units.name}. Lower estimator.pairs, or use estimator=ideal."
            )
        if total > random.LARGEST_BOUND:
            raise InputError(f"Pairs can be drawn among at most 65,536 features, not {units.count:,}. Use fewer.")

    def initial(self, units: Units, device: torch.device) -> State:
        pairs = self._draw(units, 0, device)
        return {"r": traces.zeros(*pairs.shape[:2], device=device), "pairs": pairs}

    def observe(self, state: State, signals: Signals, steps: int) -> None:
        traces.advance(state["r"], signals.pair_sum(state["pairs"], self.decay), self.decay, steps)

    def correlated(self, state: State) -> Tensor:
        seeds, slots = (state["r"].abs() > self.threshold).nonzero().unbind(1)
        return torch.cat([seeds[:, None], state["pairs"][seeds, slots]], dim=1)

    def forget(self, state: State, chosen: Tensor) -> None:
        state["r"].masked_fill_(chosen.gather(1, state["pairs"].flatten(1)).view_as(state["pairs"]).any(dim=2), 0)

    def next_event(self, step: int) -> int:
        return (step // self.every + 1) * self.every

    def refresh(self, state: State, units: Units, step: int) -> None:
        if step % self.every:
            return
        pairs, r = state["pairs"], state["r"]
        kept, fresh = r.abs() >= self.threshold, self._draw(units, step, r.device)
        codes, fresh_codes = (both[..., 0] * units.count + both[..., 1] for both in (pairs, fresh))
        # `pairs` distinct candidates hold enough that are not kept. Those go to the free slots in order.
        usable_first = _isin(fresh_codes, codes.masked_fill(~kept, -1)).int().argsort(dim=1, stable=True)
        source = usable_first.gather(1, ((~kept).cumsum(1) - 1).clamp(min=0))
        pairs.copy_(torch.where(kept[..., None], pairs, fresh[rows(source), source]))
        r.masked_fill_(~kept, 0)

    def _draw(self, units: Units, step: int, device: torch.device) -> Tensor:
        """[S, pairs, 2] distinct pairs i < j, in random order."""
        keys = random.keys(units.seeds, f"pairs of {units.draw_name} at {step}", device)
        numbers = random.distinct(keys, -1, 1, self.pairs, _pair_count(units.count))[:, 0]
        numbers = numbers.gather(1, random.permutation(keys, self.pairs))
        # Around a circle, pair q joins feature q % d to the one q // d + 1 places on.
        first = numbers % units.count
        return torch.stack([first, (first + numbers // units.count + 1) % units.count], dim=2).sort(dim=2).values


def _pair_count(features: int) -> int:
    return features * (features - 1) // 2


def _isin(values: Tensor, members: Tensor) -> Tensor:
    """Row by row."""
    ordered = members.sort(dim=1).values
    return ordered.gather(1, torch.searchsorted(ordered, values).clamp(max=ordered.shape[1] - 1)) == values
