"""What the Callbacks that change each update share."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import LBFGS

from regrow.callbacks.trainer import MethodCallback
from regrow.driver.layers import ModelLayers
from regrow.engine import Method
from regrow.errors import InputError
from regrow.ops import noise
from regrow.ops.updates import Elementwise, Factored, Layer, Rule, Step
from regrow.streams.network import StreamNetwork
from regrow.views import Field, Network, View
from regrow.views.network import Layers, Saved
from regrow.views.state import Fields, States


class UpdateRule(MethodCallback[Layers]):
    """A `Rule` as a Callback. A torch model keeps its own optimizer, and the rule works on either side of its step."""

    slots = 0
    """How many numbers it keeps for each weight."""
    constrains = restarts = False

    def __init_subclass__(cls) -> None:
        """A subclass with a formula of its own is stepped by that, and not by its parent's kernel."""
        if {"adjust", "constrain"} & vars(cls).keys() and "for_kernel" not in vars(cls):
            cls.for_kernel = UpdateRule.for_kernel  # type: ignore[method-assign]
        cls.constrains = cls.constrain is not UpdateRule.constrain

    def adjust(self, layers: Sequence[Layer], step: Step) -> None:
        return

    def constrain(self, layers: Sequence[Layer]) -> None:
        return

    def for_kernel(self) -> Factored | Elementwise | None:
        return None

    def as_rule(self) -> Rule:
        return self

    @property
    def memory(self) -> Tensor:
        return self.state["weights"]["memory"]

    @property
    def seeds(self) -> tuple[int, ...]:
        return self.part.view.seeds

    def noise(self, layer: Layer, step: Step) -> Tensor:
        return noise.normal_like(layer.weights, self.seeds, layer.place, step)

    def choose(self, network: Network, saved: Saved) -> Layers:
        return network.layers(self.choice, saved)

    def check(self, network: Network, methods: Sequence[Method]) -> None:
        if isinstance(network, StreamNetwork) and sum(method.as_rule() is not None for method in methods) > 1:
            raise InputError("A streaming task takes one optimizer. Leave out the others.")
        if isinstance(self.part, ModelLayers) and any(isinstance(own, LBFGS) for own in self.part.optimizers):
            raise InputError(
                f"{type(self).__name__} changes single steps, and LBFGS takes many at once. Use SGD or Adam."
            )

    def initial(self, view: View) -> Mapping[str, Fields]:
        return {"weights": {"memory": Field(self.first_memory(self.part.parameters()[:, None]), "none")}}

    def first_memory(self, parameters: Tensor) -> Tensor:
        return parameters.new_zeros((len(parameters), self.slots, parameters.shape[2]))

    def observe(self, state: States, view: View) -> None:
        return
