"""Looks into a user's batches, whatever their form."""

from collections.abc import Callable, Iterable
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from regrow.errors import InputError
from regrow.models.running import Forward, evaluating, on_device

_LARGE_MODEL, _TOKENS = 10**7, 13


def first_batch(batches: Iterable[Any]) -> Any:
    for batch in batches:
        return batch
    raise InputError("There are no batches. Pass some that reach the layers.")


def _map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    return apply_to_collection(batch, Tensor, function, allow_frozen=True)


def tensors_in(batch: Any) -> list[Tensor]:
    found = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _map_tensors(note, batch)
    return found


def copy_of(batch: Any) -> Any:
    """A model may change its batch in place. And a backward pass cannot use one that was made in inference mode."""
    return _map_tensors(lambda tensor: tensor.detach().clone(), batch)


def run_on_copy(model: nn.Module, batch: Any, forward: Forward) -> object:
    return forward(model, copy_of(on_device(batch, next(model.parameters()).device)))


def count_examples(batch: Any) -> int:
    """0 unless all its tensors are equally long."""
    lengths = {len(tensor) if tensor.dim() else 0 for tensor in tensors_in(batch)}
    return lengths.pop() if len(lengths) == 1 else 0


def some_examples(batch: Any, start: int, stop: int) -> Any:
    return _map_tensors(lambda tensor: tensor[start:stop], batch)


def is_divisible(model: nn.Module, batch: Any, forward: Forward) -> bool:
    """Whether the model runs on a part of it."""
    return count_examples(batch) > 0 and _runs(model, some_examples(_shortened(model, batch, forward), 0, 1), forward)


def small_example(model: nn.Module, batch: Any, forward: Forward) -> Any:
    """Enough of a batch to show the structure of a large model, which is run a dozen times to find and check it."""
    if sum(parameter.numel() for parameter in model.parameters()) < _LARGE_MODEL or not count_examples(batch):
        return batch
    few = _shortened(model, some_examples(batch, 0, 2), forward)
    return few if _runs(model, few, forward) else batch


def _shortened(model: nn.Module, batch: Any, forward: Forward) -> Any:
    """The first few tokens of each example, if that is what the batch holds."""
    if any(tensor.dim() > 2 or tensor.is_floating_point() for tensor in tensors_in(batch)):
        return batch
    short = _map_tensors(lambda tensor: tensor[:, :_TOKENS].clone() if tensor.dim() == 2 else tensor, batch)
    return short if _runs(model, some_examples(short, 0, 2), forward) else batch


def _runs(model: nn.Module, batch: Any, forward: Forward) -> bool:
    try:
        with evaluating(model):
            run_on_copy(model, batch, forward)
    except Exception:  # The axes are not what they seemed. Errors of its own come again on the whole batch.
        return False
    return True
