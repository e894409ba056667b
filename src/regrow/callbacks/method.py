"""The cycle that the online methods share: observe a window, then act on it."""

from typing import Any, TypeVar

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from regrow.errors import InputError
from regrow.views import View
from regrow.views.units import State

Kind = TypeVar("Kind")


class Method(Callback):
    """`host` is the network: a streaming task, which supplies views itself.

    All state is in `state`, as named groups of tensors.
    """

    version = 1

    def __init__(self) -> None:
        self.state: dict[str, State] = {}
        self.host: Any = None
        self._observed = -1

    def connect(self, trainer: Trainer) -> None:
        """Refuses a host that the method cannot work on, before any training."""

    def initial(self, view: View) -> dict[str, State]:
        raise NotImplementedError

    def observe(self, state: dict[str, State], view: View) -> None:
        raise NotImplementedError

    def act(self, view: View) -> None:
        """Changes the network, if an event is due."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.host, self._observed = pl_module, -1
            self.connect(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.state = {
            group: {name: tensor.to(pl_module.device) for name, tensor in state.items()}
            for group, state in self.state.items()
        }

    def catch_up(self) -> None:
        """Observes the latest window, once. A method that consults another calls this first."""
        view = self.host.view
        if view.stop != self._observed:
            self.state = self.state or self.initial(view)
            self.observe(self.state, view)
            self._observed = view.stop

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.catch_up()
        self.act(self.host.view)

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict["state"]

    def require(self, attribute: str, purpose: str) -> None:
        if not hasattr(self.host, attribute):
            raise InputError(f"{type(self.host).__name__} has no {purpose}. Use pruner=none, or another task.")


def checked(name: str, value: object, kind: type[Kind], examples: str) -> Kind:
    if not isinstance(value, kind):
        raise InputError(f"{type(value).__name__} cannot be the {name} here. Use one such as {examples}.")
    return value


def require_whole_model(trainer: Trainer, name: str) -> None:
    strategy = type(trainer.strategy)
    if not issubclass(strategy, SingleDeviceStrategy | DDPStrategy) or issubclass(strategy, DeepSpeedStrategy):
        raise InputError(f"{name} needs whole weights, which {strategy.__name__} shards. Use strategy='ddp'.")


def others(trainer: Trainer, kind: type[Kind]) -> list[Kind]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]
