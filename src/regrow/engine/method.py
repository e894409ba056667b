"""The interface of an online method."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor

from regrow.engine.events import Events
from regrow.errors import InputError, whole
from regrow.models.layers import Selection
from regrow.ops.updates import Rule
from regrow.views import Choice, Field, Needs, Network, Part, View
from regrow.views.network import Saved
from regrow.views.state import Fields, Reduction, States

if TYPE_CHECKING:
    import pandas as pd

Own = TypeVar("Own", bound=Part)


class Method(ABC, Generic[Own]):
    """Observes its `part` of a network window by window, and changes it at events. It knows no training loop.

    All that a checkpoint needs is in `state_dict`: `state` has named groups of tensors, and `counts` whole numbers.
    """

    version = 1
    prunes = replaces = False
    announces = True
    """Whether it says which layers it works on. One that serves another method does not."""

    def __init__(self, layers: Selection = None, seed: int | None = None, exclude: Selection = None) -> None:
        self.choice = Choice(layers, None if seed is None else whole("seed", seed, least=0), exclude)
        self.state: States = {}
        self.reductions: dict[tuple[str, str], Reduction] = {}
        self.counts: dict[str, int] = {}
        self.events, self.monitored = Events(), False
        self._part: Own | None = None
        self._saved: Saved = {}
        self._prepared = False
        self._earlier: weakref.ref[object] | None = None
        self.coverage: dict[str, str] = {}
        """For each layer of a torch model: "covered", or why the method leaves it alone."""

    def as_rule(self) -> Rule | None:
        """A method that changes each update gives its rule, by which the network then steps."""
        return None

    def meet(self, methods: Sequence["Method"]) -> None:
        """Learns of all the run's methods, before any of them chooses its part."""
        return

    @abstractmethod
    def choose(self, network: Network, saved: Saved) -> Own:
        """Its part of the network, or an InputError if it cannot work there."""

    def check(self, network: Network, methods: Sequence["Method"]) -> None:
        """Refuses what cannot work, once all the methods have their parts."""
        return

    def needs(self, step: int) -> Needs:
        """What `observe` reads of the window that ends at `step`."""
        return Needs.NOTHING

    @abstractmethod
    def initial(self, view: View) -> Mapping[str, Fields]: ...

    def begin(self, view: View) -> None:
        """Called before a window is observed, once or more."""
        return

    @abstractmethod
    def observe(self, state: States, view: View) -> None:
        """Moves `state`, which may be a copy of its own, over the window."""

    def act(self, view: View) -> None:
        """Changes the network, if an event is due."""
        return

    def next_event(self, step: int) -> int | None:
        """The first step after `step` at which a window must end."""
        return None

    def shortfall(self, steps: int) -> str | None:
        """What was asked for and is not done by step `steps`, if anything."""
        return None

    def tallies(self) -> dict[str, float]:
        """Sums for the metrics, which the engine adds up over the methods."""
        return {}

    @property
    def connected(self) -> bool:
        return self._part is not None

    @property
    def part(self) -> Own:
        assert self._part is not None, "Only a running method has a part."
        return self._part

    @property
    def history(self) -> "pd.DataFrame":
        """The latest events, as a table. `Events` describes its columns."""
        return self.events.table()

    def connect(self, network: Network) -> None:
        """On another model than that of its last run, such as a next fold's, it starts anew."""
        if self._earlier is not None and self._earlier() is not network.subject and not self._carries_on(network):
            self.reset()
        self._part, self._prepared = self.choose(network, self._saved), False
        self._earlier = weakref.ref(network.subject)

    def _carries_on(self, network: Network) -> bool:
        try:
            return self.choose(network, self._saved).carries_on()
        except InputError:
            return False

    def disconnect(self, keep: bool = True) -> None:
        """Lets go of the network. A later run carries on from here, or without `keep` from before `connect`."""
        self._saved, self._part = self._part_state() if keep else self._saved, None

    def reset(self) -> None:
        """As if it had never run."""
        self.load_state_dict({"state": {}, "counts": dict.fromkeys(self.counts, 0)})

    def forget_layers(self) -> None:
        """After the layers have changed shape, between two connections. Its schedule and history go on."""
        self.state, self.reductions = {}, {}
        self._saved = {key: self._saved[key] for key in ("seed", "position") if key in self._saved}

    def prepare(self, begin: bool = True) -> None:
        """Makes the state that is still missing, and takes the rest to the network's device."""
        view = self.part.view
        if not self._prepared:
            self.state = _mapped(self.state, view.device)
            for group, fields in self.initial(view).items():
                own = self.state.setdefault(group, {})
                for name, value in fields.items():
                    field = Field.of(value)
                    own.setdefault(name, field.initial)
                    self.reductions[group, name] = field.reduce
            self._prepared = True
        if begin:
            self.begin(view)

    def state_dict(self) -> dict[str, Any]:
        events = self.events.state_dict()
        return {"state": self.state, "network": self._part_state(), "counts": dict(self.counts), "events": events}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.state, self.reductions = _mapped(state_dict["state"], None), {}
        self._earlier = None
        self._saved, self.counts = saved_part(state_dict), dict(state_dict.get("counts", {}))
        self.events.load_state_dict(state_dict.get("events", []))

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not connected, so it holds no model."""
        return vars(self) | {"_part": None, "_earlier": None, "_saved": self._part_state()}

    def _part_state(self) -> Saved:
        return self._saved if self._part is None else self._part.state_dict()


def saved_part(state_dict: Mapping[str, Any]) -> Saved:
    """Format 1 has it under "hooks", and names layers of units only in its state."""
    if hooks := state_dict.get("hooks"):
        return {**hooks, "units": list(state_dict["state"].get("born", state_dict["state"]))}
    return state_dict.get("network", {})


def _mapped(states: Mapping[str, Mapping[str, Tensor]], device: torch.device | None) -> States:
    """On `device`, or else copied."""
    return {
        group: {name: tensor.to(device, copy=device is None) for name, tensor in state.items()}
        for group, state in states.items()
    }
