"""Gathers one weight's passes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from regrow.driver.gradients import NO_BACKWARD, backward_id
from regrow.driver.passes import Call, Pass
from regrow.models.running import unfrozen
from regrow.models.weights import Weight
from regrow.views import Needs

if TYPE_CHECKING:
    from regrow.driver.recorder import Recorder


class Probe:
    """`count` is of the weight's passes since its gradient was cleared; `passes` may hold fewer.

    A `frozen` one was chosen although nothing trains it. `ran` says that its layer has been called at all, `seen` that
    a call has counted, and `differentiated` that it has had a gradient.
    """

    def __init__(self, weight: Weight, recorder: "Recorder", frozen: bool) -> None:
        self.weight, self._recorder, self.frozen = weight, recorder, frozen
        self.count, self.ran, self.seen, self.differentiated, self.misused = 0, False, False, False, False
        self.passes: list[Pass] = []
        self._arrived: list[Callable[[], Call]] = []
        self._backward, self._stamp = NO_BACKWARD, (0, 0)
        self._accumulates, self._was_zero = False, False
        self.ask(Needs.NOTHING)
        with unfrozen([weight.parameter]):
            self.handles = [
                weight.parameter.register_hook(self._complete),
                weight.parameter.register_post_accumulate_grad_hook(self._note_gradient),
            ]

    @property
    def edited(self) -> bool:
        """Whether the weight's gradient is other than the last backward pass left it."""
        gradient = self.weight.parameter.grad
        return gradient is None or (gradient.data_ptr(), gradient._version) != self._stamp

    def ask(self, needs: Needs) -> None:
        self.needs, self._keeps_total = needs, Needs.WEIGHT_GRADIENTS in needs
        self.keeps_inputs, self.keeps_gradients = Needs.INPUTS in needs, Needs.GRADIENTS in needs

    def clear(self) -> None:
        self.passes, self.count = [], 0

    def add_frozen(self, call: Call) -> None:
        """No backward pass will come, so all calls of a step make one pass."""
        self.passes, self.seen, runs = self.passes or [Pass(differentiated=False)], True, self._recorder.runs
        self.passes[-1].calls.append(call)
        if runs and runs.current:
            self.passes[-1].arrivals.setdefault(runs.current, [])
        self._recorder.held += call.inputs.nbytes

    def arrive(self, call: Callable[[], Call]) -> None:
        """A backward pass has reached a use of the weight. It counts if that pass goes on to the weight itself."""
        if (backward := backward_id()) != self._backward:
            self._arrived, self._backward = [], backward
        self._arrived.append(call)

    def _complete(self, gradient: Tensor | None) -> None:
        arrived, self._arrived = self._arrived[::-1] if self._backward == backward_id() else [], []
        if gradient is None or not self.needs:
            return
        if self.count and self._was_cleared():
            self.clear()
        calls, runs = [call() for call in arrived], self._recorder.runs
        self.seen, self.differentiated = self.seen or bool(calls), True
        # Autograd may make this very memory the weight's `grad`, which is then masked, summed and clipped in place.
        total = gradient.detach().clone() if self._keeps_total else None
        self.passes.append(Pass(calls, total, runs.arrivals if runs else {}))
        self.count += 1
        self._recorder.held += self._keeps_total * gradient.nbytes + sum(
            c.inputs.nbytes + c.gradient.nbytes for c in calls
        )

    def _note_gradient(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        self._stamp = parameter.grad.data_ptr(), parameter.grad._version
        self._was_zero = self._accumulates and not parameter.grad.any()

    def _was_cleared(self) -> bool:
        """A gradient may also be zero by itself. Only loops with several passes to an update pay for telling apart."""
        gradient, self._accumulates = self.weight.parameter.grad, True
        return gradient is None or (not self._was_zero and not gradient.any())
