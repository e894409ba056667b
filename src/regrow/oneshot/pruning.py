"""One-shot pruning of single weights."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from regrow.criteria import Criterion
from regrow.engine.ranking import Ranking
from regrow.errors import InputError, SettingWarning, checked, flag, fraction, one_of
from regrow.models.coverage import weight_coverage
from regrow.models.layers import Selection
from regrow.models.running import Forward, calibrating, call_on_inputs, on_device
from regrow.models.weights import chosen_weights
from regrow.oneshot.scoring import NEEDS_LOSS
from regrow.oneshot.stages import Shot


def prune_weights(
    model: nn.Module,
    batches: Iterable[Any],
    criterion: Criterion,
    sparsity: float | None = None,
    *,
    forward: Forward | None = None,
    layers: Selection = None,
    exclude: Selection = None,
    scope: str = "row",
    pattern: str | None = None,
    refit: bool = True,
    guard: bool = True,
    anchor: bool = True,
    blockwise: bool = True,
) -> Mapping[str, Tensor]:
    """Prunes a trained model in place, with no training. Returns each parameter's mask: True where a weight remains.

    The criterion scores the unpruned model in evaluation mode. All batches weigh the same, whatever its decay.
    Gradients, modes, batch-norm statistics and the random state stay as they were, and earlier zeros stay pruned.

    Args:
        model: Any torch model, frozen or not.
        batches: To calibrate on. They are read once, and held in memory.
        criterion: Gives each weight its utility.
        sparsity: The share of the chosen weights that are gone afterwards. A `pattern` needs none.
        forward: `forward(model, batch)` runs a batch, and returns its mean loss if the criterion needs one. By
            default a batch is the inputs, or a sequence that starts with them, and there is no loss.
        layers: Names, patterns or types. By default, all but embeddings and the heads tied to them.
        exclude: Names, patterns or types of layers to leave alone.
        scope: "row" keeps each output unit's incoming weights equally sparse, and "layer" the layers. "global" ranks
            all weights together.
        pattern: Such as "2:4", as in `WeightPruner`.
        refit: Whether the weights that stay move, by least squares, so that each layer's outputs change least.
        guard: Whether a global ranking leaves something of each layer and unit, as in `WeightPruner`.
        anchor: Whether to rank by the criterion's anchored form, as in `WeightPruner`.
        blockwise: Whether a deep model may be worked through block by block, which saves memory.

    Example:
        >>> masks = regrow.prune_weights(model, loader, Activation(), sparsity=0.5)
        >>> masks["2.weight"].sum(dim=1).tolist(), torch.equal(masks["2.weight"], model[2].weight != 0)
        ([8, 8], True)
    """
    checked("model", model, nn.Module, "an nn.Sequential")
    checked("weight criterion", criterion, Criterion, "Activation(), Gradient() or Magnitude()")
    one_of("scope", scope, ("global", "layer", "row"))  # The adaptive scope is for growth.
    ranking, weights = Ranking(scope, pattern, guard), chosen_weights(model, layers, exclude, lambda _: True)
    if ranking.pattern:
        sparsity = ranking.pattern.sparsity(sparsity)
        ranking.pattern.check(
            {weight.layer_name: weight.shape[1] // math.prod(weight.wiring.kernel) for weight in weights}
        )
    sparsity, refit = fraction("sparsity", sparsity, zero=True, one=True), flag("refit", refit)
    if forward is None and criterion.needs & NEEDS_LOSS:
        raise InputError(
            f"{type(criterion).__name__} needs a loss. Say how to compute it, as in "
            "forward=lambda model, batch: cross_entropy(model(batch[0]), batch[1])."
        )
    weight_coverage(model, weights, layers, exclude, lambda _: True).announce("prune_weights")
    with _set_aside(model):
        held, device = list(batches), weights[0].parameter.device
        if not held and (refit or criterion.needs):
            raise InputError("`batches` is empty. Only Magnitude and Random, with refit=False, work without data.")

        def run(place: int) -> object:
            return (forward or call_on_inputs)(model, on_device(held[place], device))

        form = criterion.anchored() if flag("anchor", anchor) else criterion
        shot = Shot(model, weights, run, len(held), form, ranking, sparsity, refit)
        masks = shot.carry_out(flag("blockwise", blockwise))
    if shot.not_refitted:
        warnings.warn(
            "These layers were pruned but not refitted, since they have no single matrix of inputs: "
            f"{', '.join(shot.not_refitted)}. Put them in `exclude`, or pass refit=False.",
            SettingWarning,
            stacklevel=2,
        )
    return masks


@contextmanager
def _set_aside(model: nn.Module) -> Iterator[None]:
    """The model is frozen and evaluating, and its gradients are out of reach."""
    before = [(parameter, parameter.requires_grad, parameter.grad) for parameter in model.parameters()]
    try:
        for parameter, _, _ in before:
            parameter.requires_grad, parameter.grad = False, None
        with calibrating(model):
            yield
    finally:
        for parameter, learns, gradient in before:
            parameter.requires_grad, parameter.grad = learns, gradient
