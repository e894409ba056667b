"""Greedy pruning of single weights."""

import torch
from lightning import Trainer

from regrow.callbacks.method import Method, checked
from regrow.criteria import Criterion
from regrow.errors import InputError, fraction, whole
from regrow.ops import selection
from regrow.schedules import Periodic
from regrow.views import View
from regrow.views.units import State


class WeightPruner(Method):
    """Every `every` steps, removes the `amount` weights of least utility, up to `sparsity` (Shah 2023, ch. 3).

    Weights on no path from input to output go first. Ties go to the lower index.
    """

    def __init__(
        self,
        criterion: Criterion,
        every: int,
        amount: int = 1,
        sparsity: float | None = None,
        start: int | None = None,
    ) -> None:
        super().__init__()
        self.criterion = checked("weight criterion", criterion, Criterion, "magnitude, gradient or dropout")
        self.schedule, self.amount = Periodic(every, start), whole("amount", amount)
        self.sparsity = None if sparsity is None else fraction("sparsity", sparsity, zero=True, one=True)

    def connect(self, trainer: Trainer) -> None:
        self.require("remove_weights", "weights to prune")
        prunes, weights = self.amount * self.schedule.count(self.host.steps), self.host.mask.shape[1]
        if self.sparsity is None and prunes > weights:
            raise InputError(
                f"The schedule asks for {prunes:,} prunes, but the network has {weights:,} weights. "
                "Lower steps, or raise schedule.every."
            )

    def next_event(self, step: int) -> int:
        return self.schedule.next_event(step)

    def initial(self, view: View) -> dict[str, State]:
        trace = self.criterion.initial(view)
        return {"criterion": {} if trace is None else {"trace": trace}}

    def observe(self, state: dict[str, State], view: View) -> None:
        if state["criterion"]:
            self.criterion.observe(state["criterion"]["trace"], view)

    def act(self, view: View) -> None:
        if not self.schedule.due(view.stop):
            return
        total = view.mask.shape[1]
        limit = total if self.sparsity is None else round(self.sparsity * total)
        count = min(self.amount, limit - int((~view.mask[0]).sum()))
        scores = selection.among(self.criterion.utility(self.state["criterion"].get("trace"), view), view.mask)
        if (disconnected := view.disconnected()) is not None:
            scores.masked_fill_(disconnected, -torch.inf)
        self.host.remove_weights(selection.lowest(scores, count))
