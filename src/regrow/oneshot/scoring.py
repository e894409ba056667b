"""Runs a criterion over calibration batches, on the same driver as in training."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from regrow.criteria import Criterion
from regrow.driver import Driver
from regrow.driver.network import ModelNetwork
from regrow.driver.parts import ModelWeights
from regrow.engine import Method
from regrow.engine.ranking import Ranking, Tally, scores_at_event
from regrow.errors import InputError, SettingWarning
from regrow.models.running import Passes, unfrozen
from regrow.models.weights import Weight
from regrow.ops import selection, use_kernels
from regrow.views import Field, Needs, Network, View
from regrow.views.network import Saved
from regrow.views.state import Fields, States

NEEDS_LOSS = Needs.GRADIENTS | Needs.WEIGHT_GRADIENTS | Needs.OUTPUTS


class _NoUpdate(torch.optim.Optimizer):
    """Its steps tell the driver where a batch ends."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        return


class Scoring(Method[ModelWeights]):
    """Each batch moves a new trace of its own, and those are averaged. So a decay favours no batch.

    `parts` is how many such share the model between them.
    """

    announces = False

    def __init__(self, criterion: Criterion, weights: Sequence[Weight], seed: int, parts: int) -> None:
        super().__init__("*", seed)
        self.criterion, self.weights, self.batches = criterion, weights, 0
        self._parts = parts
        self._mean: Tensor | None = None

    def choose(self, network: Network, saved: Saved) -> ModelWeights:
        assert isinstance(network, ModelNetwork)
        return ModelWeights(network, self.choice, saved, lambda p: p.requires_grad, self.weights, keep_zeros=True)

    def needs(self, step: int) -> Needs:
        return self.criterion.needs

    def initial(self, view: View) -> Mapping[str, Fields]:
        return {}

    def observe(self, state: States, view: View) -> None:
        self.batches += 1
        if (trace := self._new_trace()) is not None:
            self.criterion.observe(trace, view)
            self._mean = trace if self._mean is None else self._mean.lerp_(trace, 1 / self.batches)

    @torch.no_grad()
    def remaining(self, ranking: Ranking, sparsity: float) -> Tensor:
        """[1, W]: the mask that the batches call for. The model is not changed."""
        part, tally, excess = self.part, Tally.of(self.part), ranking.excess(self.part)
        part.require_observed()
        removed = round(sparsity * tally.total) if excess is None else tally.gone + sum(excess)
        trace, self._mean = self._new_trace() if self._mean is None else self._mean, None
        scores = scores_at_event(self.criterion, trace, part.view, max(0, removed - tally.gone) * self._parts)
        scores = selection.among(scores, part.view.mask)
        del trace
        if self.batches and (unscored := int((scores == 0).count_nonzero())) > removed - tally.gone > 0:
            warnings.warn(
                f"{type(self.criterion).__name__} gave {unscored:,} weights of {', '.join(part.names[:3])} a score of "
                "0, which is more than must go, so it chose among them by position. Pass more batches.",
                SettingWarning,
                stacklevel=1,
            )
        chosen = ranking.choose(part, scores, tally, removed)
        assert chosen, "Layers that were chosen by name may change."
        remaining = part.view.mask.scatter(1, chosen[0], False)
        part.forget_mask()
        return remaining

    def _part_state(self) -> Saved:
        return {}  # Nothing resumes, and masks kept here would pile up until the next garbage collection.

    def _new_trace(self) -> Tensor | None:
        trace = self.criterion.initial(self.part.view)
        return None if trace is None else Field.of(trace).initial


@contextmanager
def driven(model: nn.Module, scorings: Sequence[Scoring]) -> Iterator[Callable[[Passes], None]]:
    """Yields what shows them batches. The model must be frozen, so that a graph is built only if needed."""
    criterion = scorings[0].criterion
    learners = [weight.parameter for own in scorings for weight in own.weights if criterion.needs & NEEDS_LOSS]
    optimizer = _NoUpdate(learners or [torch.empty(0)], {})

    def show(passes: Passes) -> None:
        for place, run in enumerate(passes):
            with torch.enable_grad():
                loss = run()
                if learners:
                    _require_loss(loss).backward()
            # Means of the inputs are cheap without the kernels, whose compiler takes about 100 MB to load.
            with use_kernels(False) if criterion.needs in Needs.INPUTS else nullcontext():
                optimizer.step()
            optimizer.zero_grad()
            if criterion.needs and scorings[0].batches <= place:
                raise InputError(
                    f"Batch {place} gave the chosen layers no values, or some that are not finite. "
                    "Check it and `forward`, and that the chosen layers run, outside `torch.no_grad`."
                )

    with unfrozen(learners):
        driver = Driver(model, [optimizer], scorings, monitored=False)
        driver.network.recorder.ROOM = sys.maxsize  # Each batch is observed as soon as it ends.
        driver.network.recorder.needs_grad_mode = bool(learners)
        try:
            yield show
        finally:
            driver.detach()


def _require_loss(loss: object) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise InputError(
            "The criterion needs a loss. `forward` must return the batch's mean loss, as a tensor of "
            "one number that depends on the chosen layers."
        )
    if not loss.isfinite():
        raise InputError("A batch's loss is not finite. Check its inputs and labels.")
    return loss
