"""Generators of new units. Shapes: S seeds, d units."""

import numpy as np
import torch
from torch import Tensor

from regrow.errors import InputError, positive, whole
from regrow.ops import regression
from regrow.views.state import State
from regrow.views.units import Signals, Units


class Generator:
    """Draws new units as the layer's first ones were drawn."""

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

    It judges on the last `examples` examples, which are all that it stores. An offered unit competes too, with its
    gain multiplied by `loyalty`, and stays if it wins: a swap is made only where it helps.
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
