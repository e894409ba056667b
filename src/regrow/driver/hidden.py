"""The hidden units of a torch model that one method works on. Its first step shows them."""

from itertools import takewhile
from typing import TYPE_CHECKING, Any

from regrow.driver.parts import ModelPart, other_layers
from regrow.driver.units import ModelUnits
from regrow.models import layers
from regrow.models.layers import Group, Trained
from regrow.models.products import is_layer
from regrow.models.units.choosing import chosen_groups, declared
from regrow.models.units.groups import Slice, UnitGroup
from regrow.models.units.survey import Survey
from regrow.models.weights import Weight
from regrow.views import Choice
from regrow.views.network import Saved

if TYPE_CHECKING:
    from regrow.driver.network import ModelNetwork


class HiddenLayers(ModelPart):
    """Until `discover`, it has no units, and records every layer that may turn out to read some."""

    def __init__(self, network: "ModelNetwork", choice: Choice, saved: Saved, trained: Trained) -> None:
        model, modules = network.model, layers.named_modules(network.model)
        declarations = [declared(model, each) for each in layers.selectors(choice.layers) if isinstance(each, Group)]
        selected = layers.selected(model, choice.layers, choice.exclude, is_layer)
        self._selected = {name for group in selected for name in group} | {group.name for group in declarations}
        self._names = {module: name for name, module in reversed(modules.items())}
        candidates = [m for m in self._names if is_layer(m) and "weight" in m._parameters][::-1]
        candidates = [m for m in candidates if choice.layers is not None or trained(m.get_parameter("weight"))]
        holders = layers.holders(model)
        self._weights = {id(m.weight): Weight.of(self._names[m], m, "weight", holders) for m in candidates}
        super().__init__(network, choice, saved, trained, list(self._weights.values()))
        self.ready = False
        self.touched = [m.get_parameter("weight") for m in candidates if self._names[m] in self._selected]
        # Draws must be the same whether or not a LightningModule wraps the network. Format 1 had the full names.
        paths = (name.split(".")[:-2] for name, parameter in network.parameters.items() if trained(parameter))
        shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))]
        self.wrapper: str = saved.get("wrapper", "" if "mask" in saved else ".".join(shared))

    def discover(self, found: Survey) -> None:
        choice, saved = (self.choice.layers, self.choice.exclude), self._saved
        groups, self.coverage = chosen_groups(self.network.model, found, choice, self.trained, "replaced")
        if "mask" in saved:  # Format 1 found fewer kinds of group.
            groups = [group for group in groups if group.name in saved["units"]]
        readers = {id(part.tensor): self._weights[id(part.tensor)] for group in groups for part in group.readers}
        self.hold(list(readers.values()))
        self.touched = [parameter for group in groups for parameter in group.parameters]
        self.units = [ModelUnits(self, group, self._places(group)) for group in groups]
        if "units" in saved and not (super().matches(saved) and saved["units"] == [group.name for group in groups]):
            raise other_layers(saved)
        self.ready = True

    def record_too(self, producer: Slice) -> Weight:
        self.recorded.append(weight := self._weights[id(producer.tensor)])
        return weight

    def matches(self, saved: Saved) -> bool:
        return {name.partition("[")[0] for name in saved.get("units", ())} <= self._selected

    def state_dict(self) -> dict[str, Any]:
        if not self.ready:
            return dict(self._saved)
        return super().state_dict() | {"wrapper": self.wrapper, "units": [units.name for units in self.units]}

    def _places(self, group: UnitGroup) -> list[int]:
        return [self.weights.index(self._weights[id(reader.tensor)]) for reader in group.readers]
