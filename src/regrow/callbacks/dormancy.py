"""The metric `regrow/dormant_pct`: units that are nearly silent beside the rest of their layer."""

from collections.abc import Sequence

from regrow.views import Units
from regrow.views.state import State

_DECAY = 0.99
_THRESHOLD = 0.1
"""Of the layer's mean size. The measure is that of Sokar et al., 2023."""


def initial(units: Units) -> State:
    return {name: trace.float() for name, trace in units.zeros(units.view.device, "size", "mass").items()}


def observe(state: State, units: Units) -> None:
    if (sizes := units.activity()) is not None:
        fresh = 1 - _DECAY ** sizes.shape[1]
        state["size"].lerp_(sizes.mean(dim=1), fresh)
        state["mass"].mul_(1 - fresh).add_(fresh)


def tallies(states: Sequence[State]) -> dict[str, float]:
    """Units that have met no example yet are left out."""
    dormant = watched = 0
    for state in states:
        sizes = state["size"] / state["mass"]
        dormant += int((sizes <= _THRESHOLD * sizes.nanmean(dim=1, keepdim=True)).sum())
        watched += int(state["mass"].count_nonzero())
    return {"dormant units": dormant, "watched units": watched}
