"""The weight matrices of a model's layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from regrow.errors import InputError
from regrow.models import layers
from regrow.models.layers import Group, Selection, Trained
from regrow.models.products import LINEAR, Wiring, is_layer, wiring_of

Recurrent = nn.RNNBase | nn.RNNCellBase


@dataclass(eq=False)
class Weight:
    """A weight, once, however many modules share it. Methods see it as a matrix [outputs, inputs]."""

    name: str
    parameter: Tensor
    owners: list[nn.Module]
    wiring: Wiring

    @classmethod
    def of(
        cls, name: str, module: nn.Module, attribute: str, holders: Mapping[int, list[tuple[nn.Module, str]]]
    ) -> "Weight":
        """A weight that a Linear layer shares with an embedding is seen as the Linear layer's."""
        parameter = getattr(module, attribute)
        owners = [owner for owner, _ in holders[id(parameter)]]
        wiring = wiring_of(next(filter(is_layer, owners), module)) if attribute == "weight" else LINEAR
        return cls(f"{name}.{attribute}".lstrip("."), parameter, owners, wiring)

    @cached_property
    def shape(self) -> tuple[int, int]:
        outputs = self.parameter.shape[1] * self.wiring.groups if self.wiring.transposed else len(self.parameter)
        return outputs, self.parameter.numel() // outputs

    @property
    def layer_name(self) -> str:
        return self.name.removesuffix(".weight").removesuffix("_weight")

    @property
    def bias(self) -> Tensor | None:
        """The parameter with an entry for each output that its first layer adds, if there is one."""
        bias = self.owners[0]._parameters.get(self.name.rpartition(".")[2].replace("weight", "bias"))
        return bias if bias is not None and bias.shape == self.shape[:1] else None

    def oriented(self, tensor: Tensor) -> Tensor:
        """A view of a tensor in the parameter's shape, whose entries come in the matrix's order."""
        return tensor.unflatten(0, (self.wiring.groups, -1)).transpose(1, 2) if self.wiring.transposed else tensor

    def matrix(self, tensor: Tensor) -> Tensor:
        return self.oriented(tensor).reshape(self.shape)

    def shaped(self, entries: Tensor) -> Tensor:
        """A new tensor in the parameter's shape, from the matrix's entries."""
        oriented = self.oriented(tensor := entries.new_empty(self.parameter.shape))
        oriented.copy_(entries.view(oriented.shape))
        return tensor


def has_weights(module: nn.Module) -> bool:
    return is_layer(module) or isinstance(module, nn.MultiheadAttention | Recurrent | nn.Embedding)


def chosen_weights(
    model: nn.Module, selection: Selection, exclude: Selection, trained: Trained, embeddings: bool = False
) -> list[Weight]:
    """In the model's order. An embedding must be named. So must a layer tied to one, without `embeddings`."""
    if any(isinstance(selector, Group) for selector in layers.selectors(selection)):
        raise InputError("A Group declares units. Choose the layers of single weights by name or by type.")
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    groups, names = layers.selected(model, selection, exclude, has_weights), set[str]()
    for group in groups:
        learning = layers.usually(group, lambda module: layers.layer_learns(module, trained), selection)
        usual = layers.usually(learning, lambda m: tables.isdisjoint(map(id, m.parameters(False))), selection)
        names.update(usual, (name for name, module in learning.items() if embeddings and is_layer(module)))
    if not names:
        frozen = any(not layers.layer_learns(module, trained) for group in groups for module in group.values())
        raise InputError(layers.NOTHING_TRAINED if frozen else f"{type(model).__name__} has no layer to work on.")
    found = weights(model, {name: module for name, module in layers.named_modules(model).items() if name in names})
    left_out = layers.excluded(model, exclude)
    return [weight for weight in found if left_out.isdisjoint(weight.owners)]


def weights(model: nn.Module, modules: Mapping[str, nn.Module]) -> list[Weight]:
    found, holders = dict[int, Weight](), layers.holders(model)
    for name, module in modules.items():
        for attribute in _attributes(module):
            if (parameter := getattr(module, attribute)) is None:
                continue
            if not isinstance(parameter, nn.Parameter) or nn.parameter.is_lazy(parameter):
                raise InputError(
                    f"The weight of {name} is computed or not yet initialised. "
                    "Remove its parametrisation, run one forward pass first, or put it in `exclude`."
                )
            found.setdefault(id(parameter), Weight.of(name, module, attribute, holders))
    return list(found.values())


def _attributes(module: nn.Module) -> list[str]:
    if isinstance(module, nn.MultiheadAttention):
        return [f"{part}_proj_weight" for part in ("in", "q", "k", "v")]
    if isinstance(module, nn.RNNBase):
        return [name for name in module._flat_weights_names if name.startswith("weight")]
    return ["weight_ih", "weight_hh"] if isinstance(module, nn.RNNCellBase) else ["weight"]
