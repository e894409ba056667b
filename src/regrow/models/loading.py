"""Loads a model whose layers have shrunk."""

from pathlib import Path

import torch
from torch import nn

from regrow.errors import InputError
from regrow.models.perceptron import perceptron
from regrow.models.surgery import resize_like


def load(path: str | Path, model: nn.Module | None = None) -> nn.Module:
    """Loads a Lightning checkpoint or a saved state dict into `model`, at whatever widths it has, for evaluation.

    A checkpoint of one of the `bcap_*` tasks needs no `model`, and gives the task's network.
    """
    stored = torch.load(Path(path).expanduser(), map_location="cpu", weights_only=True)
    state = stored.get("state_dict", stored)
    if model is None:
        if "perceptron" not in stored:
            raise InputError(f"{path} does not describe its network. Pass one of any width: load(path, MyModel()).")
        model = perceptron(**stored["perceptron"])
        state = {key.removeprefix("network."): value for key, value in state.items() if key.startswith("network.")}
    resize_like(model, state)
    model.load_state_dict(state)
    return model.eval()
