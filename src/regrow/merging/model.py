"""Merges the hidden units of a torch model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from regrow.errors import InputError, checked
from regrow.merging.applying import Merged, Merging
from regrow.merging.calibration import Calibration
from regrow.merging.merger import Merger
from regrow.merging.refit import LeastSquares
from regrow.merging.stages import Shrinking
from regrow.models.averages import averages_of
from regrow.models.batches import first_batch, run_on_copy, small_example
from regrow.models.coverage import Coverage
from regrow.models.layers import Selection, trained_by
from regrow.models.pretrained import is_pretrained, outside_blocks
from regrow.models.running import Forward, call_on_inputs, evaluating
from regrow.models.units.checking import why_not_cut
from regrow.models.units.choosing import chosen_groups
from regrow.models.units.groups import UnitGroup
from regrow.models.units.survey import survey
from regrow.models.units.tracing import Trace


def merge_units(
    model: nn.Module,
    batches: Iterable[Any],
    merger: Merger | None = None,
    layers: Selection = None,
    optimizers: Sequence[Optimizer] = (),
    forward: Forward = call_on_inputs,
    averages: nn.Module | Sequence[nn.Module] = (),
    exclude: Selection = None,
) -> list[Merged]:
    """Shrinks the model in place, with no training: hidden units, channels or attention heads go, and others take over.

    The model stays a plain one. A Hugging Face model's config gets the new widths.

    Args:
        model: Any torch model.
        batches: Each is the inputs, or a sequence that starts with them. A Hugging Face model also takes dicts.
        merger: By default `LeastSquares()`, which removes only what costs next to nothing. `LeastSquares(share=0.5)`
            halves each layer, and `Grouped()` is BCAP's search (Brantley 2016).
        layers: Names, patterns or types. By default all hidden layers, but for those that no given optimizer trains.
            Attention heads and residual paths are taken only if named.
        optimizers: They keep the state of the units that stay.
        forward: `forward(model, batch)` runs a batch of any other form, and returns the output or the mean loss.
            The positions at which an "attention_mask" is 0 count for nothing.
        averages: Running averages of the model, such as an EMA, which shrink alike. Each takes one more pass.
        exclude: Names, patterns or types of layers whose units stay.

    Example:
        >>> [merged] = merge_units(model, loader, LeastSquares(share=0.5))
        >>> merged.layer, merged.before, merged.after, model[0]
        ('0', 16, 8, Linear(in_features=8, out_features=8, bias=True))
    """
    checked("model", model, nn.Module, "an nn.Sequential")
    merger = checked("merger", merger or LeastSquares(), Merger, "LeastSquares(share=0.5)")
    if isinstance(batches, Mapping) or (isinstance(batches, Tensor) and is_pretrained(model)):
        raise InputError("`batches` is a single batch. Pass a list of them, as in [batch].")
    followers = averages_of(model, averages)
    batches = list(batches) if followers and isinstance(batches, Iterator) else batches
    with evaluating(model):  # A loader draws its order from torch's random state.
        first = first_batch(batches)
    batches, run = chain([first], batches) if isinstance(batches, Iterator) else batches, runner(model, first, forward)
    groups, coverage = mergeable(Trace(model).run(run), run, (layers, exclude), merger, optimizers)
    coverage.announce("merge_units")
    merging = Merging(groups, merger, optimizers)
    return Shrinking(Calibration(model, forward, groups), merging, lambda: batches, followers).carry_out()


def runner(model: nn.Module, batch: Any, forward: Forward = call_on_inputs) -> Callable[[], object]:
    return partial(run_on_copy, model, small_example(model, batch, forward), forward)


def mergeable(
    trace: Trace,
    run: Callable[[], object],
    choice: tuple[Selection, Selection],
    merger: Merger,
    optimizers: Sequence[Optimizer] = (),
) -> tuple[list[UnitGroup], Coverage]:
    """`run` calls the model on one batch, to check each group. `choice` is `layers` and `exclude`."""
    model = trace.model

    def objections(groups: Sequence[UnitGroup]) -> dict[UnitGroup, str]:
        split = [group for group in groups if len({reader.module for reader in group.readers}) < len(group.readers)]
        others = why_not_cut(model, run, [group for group in groups if group not in split])
        return others | dict.fromkeys(split, "a layer reads each of them in several channels")

    trained = trained_by(model, optimizers) if optimizers else lambda _: True
    groups, coverage = chosen_groups(model, survey(trace), choice, trained, "merged", objections, outside_blocks(model))
    merger.check([group.name for group in groups])
    return groups, coverage


def groups_of(
    model: nn.Module, batch: Any, merger: Merger, layers: Selection = None, exclude: Selection = None
) -> list[UnitGroup]:
    run = runner(model, batch)
    return mergeable(Trace(model).run(run), run, (layers, exclude), merger)[0]
