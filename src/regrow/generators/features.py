"""Generators of new units. Shapes: S seeds, d units."""

import numpy as np
import torch
from torch import Tensor

from regrow.errors import InputError, positive, whole
from regrow.ops import regression
from regrow.views.state import State
from regrow.views.units import Signals, Units


class Generator:
    """Draws new units as the layer's first ones were drawn (Shah 2023, ch. 5; Dohare et al., 2024).

    In a torch model that is taken to be PyTorch's default, U(-b, b) with b = 1 / sqrt(fan-in).
    For other units, write `generate`. If it needs examples, also write `observe` and set `looks_back`.

    Example:
        >>> class Signs(Generator):
        ...     def generate(self, state, units, offered, most, keys):
        ...         chosen, incoming = super().generate(state, units, offered, most, keys)
        ...         return chosen, incoming.sign()
        >>> _ = train(model, GenerateAndTest(Magnitude(), Signs(), every=20, share=0.25))
        >>> int((model[0].weight.abs() == 1).all(dim=1).sum())
        4
    """

    version = 1
    looks_back = False
    """Whether `observe` reads the window."""

    def prepare(self, units: Units, most: int) -> None:
        """Called before training, with the most units that one event replaces."""

    def observe(self, state: State, units: Units) -> None:
        """Notes in `state` what `generate` will need from the latest window."""

    def generate(self, state: State, units: Units, offered: Tensor, most: int, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Which of the `offered` units [S, d] to replace, and a row of incoming weights for each, in that order.

        No seed offers more than `most`.
        """
        slots = torch.arange(most, device=keys.device) < offered.sum(dim=1, keepdim=True)
        return offered, units.draw(keys, most)[slots]


class Screened(Generator):
    """Draws `candidates` units, and takes those that explain most of what the units that stay cannot.

    One by one, it takes the unit of highest gain |cov(h, y)|^2 / var(h). Here h is the unit's activation once a
    constant and the units kept so far are projected out, and y is the target, or for a deep network the loss's
    negative gradient at the next layer. This is the orthogonal least-squares form of matching pursuit; Shah 2023
    takes new units unscreened. A unit that was to go competes too, and stays if it wins: a swap is made only where
    it helps. In a torch model it serves Linear layers only.

    Args:
        candidates: Units drawn at each event, at least as many as the event replaces.
        examples: It judges on this many of the latest examples, which are all that it stores.
        loyalty: The replacement threshold, a factor on the gain of a unit that was to go. At 1.1, a candidate must
            be a tenth better to replace it.

    Example:
        >>> screened = Screened(candidates=50, examples=80, loyalty=0)  # No threshold, so all 2 * 4 units go.
        >>> train(model, GenerateAndTest(Magnitude(), screened, every=10, share=0.25))["regrow/replaced"]
        8
    """

    looks_back = True

    def __init__(self, candidates: int = 100, examples: int = 2000, loyalty: float = 1.1) -> None:
        self.candidates, self.examples = whole("candidates", candidates), whole("examples", examples, least=2)
        self.loyalty = positive("loyalty", loyalty, zero=True)

    def prepare(self, units: Units, most: int) -> None:
        if self.candidates < most:
            raise InputError(f"candidates={self.candidates} is fewer than the {most} units of an event. Raise it.")
        units.keep_examples()

    def observe(self, state: State, units: Units) -> None:
        for name, new in units.examples().items():
            earlier = [state[name]] if name in state and new.shape[1] < self.examples else []
            state[name] = torch.cat([*earlier, new[:, -self.examples :]], dim=1)[:, -self.examples :].contiguous()

    def generate(self, state: State, units: Units, offered: Tensor, most: int, keys: Tensor) -> tuple[Tensor, Tensor]:
        if not state or state["targets"].shape[1] < 2:
            return super().generate(state, units, offered, most, keys)
        candidates = units.draw(keys, max(most, self.candidates))
        ones = torch.ones_like(state["targets"][..., :1])
        signals = torch.cat([ones, units.respond(state, candidates), state["targets"]], dim=2)
        # A decay this near 1 weighs all the examples alike. The constant signal stands for centring.
        moments = Signals(signals[:, :, None]).gram_sum(1 - 1e-9).cpu().double().nan_to_num(0, 0, 0).numpy()
        first_new = 1 + units.count
        bonus = np.where(np.arange(first_new + candidates.shape[1]) < first_new, self.loyalty, 1.0)
        chosen, taken = offered.cpu().numpy().copy(), np.zeros(candidates.shape[:2], bool)
        for own, going, new in zip(moments, chosen, taken, strict=True):
            staying = np.flatnonzero(np.append(True, ~going))
            for winner in regression.selections(own / own[0, 0], staying, bonus, int(going.sum())):
                if winner < first_new:
                    going[winner - 1] = False
                else:
                    new[winner - first_new] = True
        return torch.from_numpy(chosen).to(keys.device), candidates[torch.from_numpy(taken).to(keys.device)]
