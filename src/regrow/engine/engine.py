"""The cycle that every training loop runs, and what the methods share in it."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from regrow.engine.method import Method, saved_part
from regrow.errors import InputError, SettingWarning
from regrow.views import Network
from regrow.views.network import Weights


class Engine:
    """Connects the methods to one network. Its caller says when a window is complete, by `observe` and then `act`.

    `saved` holds states under their `state_keys`. With `monitored`, methods also track what only metrics need.
    """

    def __init__(
        self, network: Network, methods: Sequence[Method], saved: Mapping[str, Any] | None, monitored: bool
    ) -> None:
        if len(set(map(id, methods))) < len(methods):
            raise InputError("The same Callback is given twice. Make a new one for each purpose.")
        if running := [type(method).__name__ for method in methods if method.connected]:
            raise InputError(f"This {running[0]} is already running. End that run first, or make a new Callback.")
        self.network, self.methods = network, methods
        self._warned: set[Method] = set()
        for method in methods:
            method.monitored = monitored
            method.meet(methods)
        if saved is not None:
            self._resume(saved)
        try:
            for method in methods:
                method.connect(network)
            self.check()
        except InputError:
            for method in methods:
                method.disconnect(keep=False)
            raise

    @property
    def ready(self) -> bool:
        return all(method.part.ready for method in self.methods)

    def check(self) -> None:
        for method in self.methods if self.ready else ():
            method.check(self.network, self.methods)

    def next_events(self, step: int) -> Iterator[int]:
        return filter(None, (method.next_event(step) for method in self.methods))

    def observe(self) -> None:
        for method in self.methods:
            method.prepare()
            method.observe(method.state, method.part.view)

    @torch.no_grad()
    def act(self) -> None:
        for method in self.methods:
            method.prepare(begin=False)
            method.act(method.part.view)

    def warn_of_shortfalls(self, steps_left: int = 0) -> None:
        """Says, once for each method, what the run is too short for."""
        for method in self.methods if self.ready else ():
            if method not in self._warned and (text := method.shortfall(method.part.position + steps_left)):
                self._warned.add(method)
                warnings.warn(f"{type(method).__name__} {text}", SettingWarning, stacklevel=1)

    def metrics(self) -> dict[str, float]:
        layers = {
            name: (pruned, size, changeable)
            for part in (method.part for method in self.methods)
            if isinstance(part, Weights)
            for name, pruned, size, changeable in zip(
                part.names, part.pruned(), part.sizes, part.changeable, strict=True
            )
            if pruned or changeable
        }
        pruned = sum(count for count, *_ in layers.values())
        metrics: dict[str, float] = {"parameters": self.network.parameter_count() - pruned}
        if layers:
            metrics["sparsity"] = pruned / sum(size for _, size, _ in layers.values())
            metrics |= {f"sparsity/{name}": count / size for name, (count, size, _) in layers.items()}
        tallies: Counter[str] = Counter()
        for method in self.methods:
            tallies.update(method.tallies())
        if "replaced" in tallies:
            metrics["replaced"] = tallies["replaced"]
        if tallies["watched units"]:
            metrics["dormant_pct"] = 100 * tallies["dormant units"] / tallies["watched units"]
        return {f"regrow/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        return dict(zip(state_keys(self.methods), (method.state_dict() for method in self.methods), strict=True))

    def disconnect(self) -> None:
        for method in self.methods:
            method.disconnect()

    def _resume(self, saved: Mapping[str, Any]) -> None:
        """A state goes to the first method of its class that has its layers, however they are spelled."""
        unclaimed = dict(saved)
        refusals: dict[Method, list[tuple[str, InputError]]] = {}
        for method in self.methods:
            refusals[method] = []
            for key in [key for key in unclaimed if kind_of(key) == type(method).__name__]:
                try:
                    method.choose(self.network, saved_part(unclaimed[key]))
                except InputError as error:
                    refusals[method].append((key, error))
                else:
                    method.load_state_dict(unclaimed.pop(key))
                    del refusals[method]
                    break
        for method, errors in refusals.items():
            if unused := [error for key, error in errors if key in unclaimed]:
                raise unused[0]
            if errors:  # It may have been given another's state by its place in the list.
                method.reset()


def state_keys(methods: Sequence[Method]) -> list[str]:
    """The class's name, with a number from the second of a class on."""
    names = [type(method).__name__ for method in methods]
    earlier = [names[:place].count(name) for place, name in enumerate(names)]
    return [f"{name} {count + 1}" if count else name for name, count in zip(names, earlier, strict=True)]


def kind_of(key: object) -> str:
    """The class's name in a state's key. Format 1 has the spelling of `layers` after it, in braces."""
    return re.split(r"[ {]", str(key))[0]
