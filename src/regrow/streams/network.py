"""A streaming task as a `Network`."""

from collections.abc import Sequence

from torch import Tensor

from regrow.engine import Engine
from regrow.errors import InputError
from regrow.views import Choice, Network, Part, Units, View
from regrow.views.network import Layers, Saved, Weights


class Stream:
    """What a streaming task offers the methods. It calls its `engine`, if it has one, after each window."""

    position: int
    steps: int
    view: View
    """The latest window."""
    units: Sequence[Units] = ()
    engine: Engine | None = None

    def prunable(self) -> Weights | None:
        return None

    def whole_layers(self) -> Layers | None:
        return None

    def parameter_count(self) -> int:
        raise NotImplementedError


class StreamPart(Part):
    def __init__(self, stream: Stream) -> None:
        self.stream, self.units = stream, stream.units
        self.names = [units.name for units in self.units]

    @property
    def view(self) -> View:
        return self.stream.view

    @property
    def position(self) -> int:
        return self.stream.position


class StreamWeights(StreamPart, Weights):
    """The stream's view shows the weights and their mask themselves, and no copies."""

    guarded = False  # The thesis ranks them freely.

    def __init__(self, stream: Stream, shapes: Sequence[tuple[int, int]]) -> None:
        super().__init__(stream)
        self.sizes = [outputs * inputs for outputs, inputs in shapes]
        self.names = [f"layer {place + 1}" for place in range(len(shapes))]

    def remove(self, positions: Tensor) -> None:
        self.view.mask.scatter_(1, positions, False)
        self.view.weights.scatter_(1, positions, 0.0)


class FixedWeights(StreamWeights):
    learns = False

    def __init__(self, stream: Stream, mask: Tensor, shapes: Sequence[tuple[int, int]]) -> None:
        super().__init__(stream, shapes)
        self._mask = mask

    def pruned(self) -> list[int]:
        """In the first seed's network."""
        return [len(part) - int(part.count_nonzero()) for part in self._mask[0].split(self.sizes)]


class StreamNetwork(Network):
    def __init__(self, stream: Stream) -> None:
        self.stream, self.steps, self._name = stream, stream.steps, type(stream).__name__
        self.subject = stream

    def weights(self, choice: Choice, saved: Saved, keep_zeros: bool) -> Weights:
        weights = self.stream.prunable()
        self._check(choice, weights is not None, "weights to prune")
        assert weights is not None
        return weights

    def units(self, choice: Choice, saved: Saved) -> Part:
        self._check(choice, bool(self.stream.units), "units to replace")
        return StreamPart(self.stream)

    def layers(self, choice: Choice, saved: Saved) -> Layers:
        if (layers := self.stream.whole_layers()) is None:
            raise InputError(
                f"{self._name} takes no optimizer and no Reinitializer. They serve the dense plasticity tasks."
            )
        self._check(choice, True, "layers")
        return layers

    def parameter_count(self) -> int:
        return self.stream.parameter_count()

    def _check(self, choice: Choice, offered: bool, wanted: str) -> None:
        if not offered:
            raise InputError(f"{self._name} has no {wanted}. Use pruner=none, or another task.")
        if choice != Choice():
            raise InputError(
                f"{self._name} gives a Callback all its layers, and its own seeds. Drop `layers`, `exclude` and `seed`."
            )
