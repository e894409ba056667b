"""A factor on the step size that rises when the errors do, as after a change of task, and falls as they settle."""

import torch
from torch import Tensor

from regrow.views import Field, View
from regrow.views.state import Fields, State

_DECAYS = (0.7, 0.998)
"""Of the recent and of the usual size, at each event."""
_LARGEST_RATIO = 4.0


def initial(view: View) -> Fields:
    """Sums of the squared gradients at the layers' outputs: since the last event, and two traces of that."""
    zeros = torch.zeros((len(_DECAYS), len(view.seeds)), device=view.device)
    return {"squares": zeros[0].clone(), "traces": Field(zeros, "none")}


def observe(state: State, view: View) -> None:
    for layer in range(len(view.shapes)):
        state["squares"] += view.gradient_squares(layer)


def ratio_at_event(state: State, events: int) -> Tensor:
    """[S]: the recent size over the usual one."""
    sizes = []
    for trace, decay in zip(state["traces"], _DECAYS, strict=True):
        sizes.append(trace.mul_(decay).add_((1 - decay) * state["squares"]) / (1 - decay**events))
    state["squares"].zero_()
    return (sizes[0] / sizes[1]).nan_to_num_(1).clamp_(max=_LARGEST_RATIO)
