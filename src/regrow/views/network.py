"""What a method may do to a network, whether that is a streaming task's or anyone's torch model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from torch import Tensor

from regrow.models.layers import Selection
from regrow.views.units import Units
from regrow.views.view import View

Saved = Mapping[str, Any]


class Needs(Flag):
    """What must be recorded of training for a criterion. All else costs no time and no memory.

    A criterion says so in its attribute `needs`. One that observes, and does not say, gets `EVERYTHING`.

    Example:
        >>> Needs.INPUTS in Activation().needs, Needs.GRADIENTS in Activation().needs
        (True, False)
    """

    NOTHING = 0
    INPUTS = auto()
    """Each layer's."""
    GRADIENTS = auto()
    """At each layer's outputs."""
    WEIGHT_GRADIENTS = auto()
    """The batch's, pruned weights included."""
    OUTPUTS = auto()
    """The gradients at the network's outputs."""
    REPLAY = auto()
    """All that it takes to run the forward pass again."""
    OUTGOING_SIZES = auto()
    """Of each unit's outgoing weights, at every step of a streaming task."""
    INCOMING_SIZES = auto()
    """The same of its incoming weights."""
    EVERYTHING = INPUTS | GRADIENTS | WEIGHT_GRADIENTS | OUTPUTS | REPLAY | OUTGOING_SIZES | INCOMING_SIZES


@dataclass(frozen=True)
class Choice:
    """The arguments with which a user points a method at a network."""

    layers: Selection = None
    seed: int | None = None
    exclude: Selection = None


class Part(ABC):
    """The layers that one method works on. They are the layers of its `view`, and `names` names them."""

    names: Sequence[str]
    units: Sequence[Units] = ()
    ready = True
    """False while its units are still to be found."""

    def carries_on(self) -> bool:
        """Whether this is the saved part's network, although it is another object."""
        return False

    @property
    def changeable(self) -> Sequence[bool]:
        """For each layer, whether a method may change it now."""
        return [True] * len(self.names)

    @property
    @abstractmethod
    def position(self) -> int:
        """The steps that it has been through."""

    @property
    @abstractmethod
    def view(self) -> View:
        """The latest window."""

    def require_observed(self) -> None:
        """Before an event: raises InputError if a criterion has asked about a layer whose use was never seen."""
        return

    def state_dict(self) -> dict[str, Any]:
        """What the network needs to give the same part again."""
        return {}


class Weights(Part):
    """Layers whose weights can be pruned. `positions` is always [S, count].

    Those that are removed are among the W weights of the view, and those restored among the D entries of its matrices.
    """

    sizes: Sequence[int]
    """Of the layers' matrices."""
    is_sparse = False
    """Whether it stores only the weights that it has, so that W is not D."""
    learns = True
    """Whether a weight that comes back can learn."""
    guarded = True
    """Whether a global ranking must leave something of each layer."""

    @property
    def slots(self) -> Sequence[int]:
        """How many of the view's W weights each layer has."""
        return self.sizes

    @property
    def kernel_sizes(self) -> Sequence[int]:
        """For each layer, how many consecutive weights of a row read one input channel."""
        return [1] * len(self.names)

    @abstractmethod
    def pruned(self) -> list[int]:
        """How many weights each layer has lost."""

    @abstractmethod
    def remove(self, positions: Tensor) -> None: ...

    def restore(self, positions: Tensor, values: Tensor) -> Tensor:
        """The weights come back with these `values`. Returns their places among the view's."""
        raise NotImplementedError


class Layers(Part):
    """Whole layers, with their biases, for a method that changes how they learn. P counts all their parameters."""

    @property
    @abstractmethod
    def widths(self) -> Sequence[int]:
        """Each layer's inputs, and one more if it has a bias."""

    @abstractmethod
    def parameters(self) -> Tensor:
        """A copy [S, P], in the layout that a rule's memory has."""

    @abstractmethod
    def redraw(self, chosen: Tensor, draws: Tensor) -> None:
        """The `chosen` weights start anew. Their `draws` from U(-1, 1) are scaled as at first. Both are [S, W]."""


class Network(ABC):
    """One is shared by all the methods of a run, and it owns the masks.

    To choose a part changes nothing. A choice raises InputError if it cannot work, or if `saved`, from an earlier
    part's `state_dict`, is of other layers.
    """

    subject: object
    """The model or the task."""
    steps: int | None = None
    """The length of the run, where the network knows it."""

    @abstractmethod
    def weights(self, choice: Choice, saved: Saved, keep_zeros: bool) -> Weights:
        """With `keep_zeros`, weights that were pruned before the run count as pruned."""

    @abstractmethod
    def units(self, choice: Choice, saved: Saved) -> Part:
        """Layers of hidden units. The part's view is of the layers that read them."""

    @abstractmethod
    def layers(self, choice: Choice, saved: Saved) -> Layers: ...

    @abstractmethod
    def parameter_count(self) -> int:
        """Of one seed's network, pruned weights included."""
