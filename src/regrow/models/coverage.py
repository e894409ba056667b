"""Says which layers a method works on, and which it leaves alone, and why."""

import logging
import warnings
from collections.abc import Mapping, Sequence

from torch import nn

from regrow.errors import SettingWarning
from regrow.models import layers
from regrow.models.layers import Selection, Trained
from regrow.models.weights import Weight

_MOST_NAMES = 6
log = logging.getLogger("regrow")
log.setLevel(logging.INFO)
if not logging.getLogger().hasHandlers():  # As Lightning does, so that a script with no logging set up shows it.
    log.addHandler(logging.StreamHandler())
    log.propagate = False


class Coverage:
    """`left` has each layer's reason. Those in `unable` are layers that the method would take if it could."""

    def __init__(self, covered: Sequence[str], summary: str) -> None:
        self.covered, self.summary = list(covered), summary
        self.left: dict[str, str] = {}
        self.unable: set[str] = set()

    def leave(self, name: str, reason: str, unable: bool = False) -> None:
        self.left[name] = reason
        if unable:
            self.unable.add(name)

    def announce(self, method: str) -> None:
        usual = {name: reason for name, reason in self.left.items() if name not in self.unable}
        log.info(f"{method} works on {self.summary}." + (f" It leaves alone {listing(usual)}." if usual else ""))
        if unable := {name: reason for name, reason in self.left.items() if name in self.unable}:
            message = f"{method} cannot work on {listing(unable)}. Put them in `exclude` to say that you know."
            warnings.warn(message, SettingWarning, stacklevel=1)

    def as_dict(self) -> dict[str, str]:
        return dict.fromkeys(self.covered, "covered") | self.left


def listing(reasons: Mapping[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    return "; ".join(f"{_some(names)} ({reason})" for reason, names in by_reason.items())


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def weight_coverage(
    model: nn.Module, chosen: Sequence[Weight], selection: Selection, exclude: Selection, trained: Trained
) -> Coverage:
    """Of the parameters with two or more long axes. Biases and norms are never pruned."""
    ids, left_out, holders = {id(w.parameter) for w in chosen}, layers.excluded(model, exclude), layers.holders(model)
    inside = {module for group in layers.selected(model, selection, None, lambda _: True) for module in group.values()}
    others = {
        parameter: name
        for name, parameter in reversed(layers.named_parameters(model).items())
        if id(parameter) not in ids and not nn.parameter.is_lazy(parameter) and parameter.squeeze().dim() > 1
    }
    count = sum(weight.parameter.numel() for weight in chosen)
    share = count / (count + sum(parameter.numel() for parameter in others))
    coverage = Coverage(
        [w.name for w in chosen],
        f"{count:,} weights in {len(chosen)} layer{'s' * (len(chosen) != 1)}, {share:.0%} of the model's",
    )
    for parameter, name in reversed(others.items()):
        owners = [owner for owner, _ in holders[id(parameter)]]
        if not left_out.isdisjoint(owners) or inside.isdisjoint(owners):
            coverage.leave(name, "not chosen")
        elif not trained(parameter):
            coverage.leave(name, "not trained")
        elif any(isinstance(owner, nn.Embedding) for owner in owners):
            coverage.leave(name, "an embedding, taken only if named")
        else:  # A table of positions is no layer's weight, and has a leading axis of 1.
            coverage.leave(
                name, f"no weight of a layer that is known, in a {type(owners[0]).__name__}", len(parameter) > 1
            )
    return coverage
