"""The cycle that the online methods share: observe a window, then act on it."""

from typing import Any, TypeVar

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from regrow.errors import InputError, whole
from regrow.models.layers import Selection, Weight
from regrow.views import View
from regrow.views.hooked import HookedView
from regrow.views.host import HookedModel
from regrow.views.units import State

Kind = TypeVar("Kind")
States = dict[str, State]

_AVERAGED = ("trace", "r", "mean", "variance", "mass")


class Method(Callback):
    """`host` holds the networks. A streaming task is its own host, and each of its batches is a window.

    Any other module gets a `HookedModel`, for which a window is one optimizer step. Each backward pass then moves
    a copy of the traces, and the copies' mean over accumulated batches and processes is kept, unless the step
    overflowed. `seed` seeds such a run's draws; by default torch's initial seed does.

    All that a checkpoint needs is in `state`, as named groups of tensors.
    """

    version = 1
    _observed: int
    _acted: int

    def __init__(self, layers: Selection = None, seed: int | None = None) -> None:
        self.layers, self.seed = layers, None if seed is None else whole("seed", seed, least=0)
        self.state: States = {}
        self.host: Any = None
        self._hook_state: State = {}
        self._forget_step()

    def watched(self, model: LightningModule) -> list[Weight]:
        """The weights that the criterion sees in a user's model."""
        raise NotImplementedError

    def connect(self, trainer: Trainer) -> None:
        """Refuses a host that the method cannot work on, before any training."""

    def initial(self, view: View) -> States:
        raise NotImplementedError

    def begin(self, step: int) -> None:
        """Called before each batch, once all events at `step` are done."""

    def observe(self, state: States, view: View) -> None:
        raise NotImplementedError

    def act(self, view: View, trainer: Trainer) -> None:
        """Changes the networks, if an event is due."""

    @property
    def hooked(self) -> bool:
        return isinstance(self.host, HookedModel)

    @property
    def listens(self) -> bool:
        """Whether `observe` needs more of a user's model than its weights."""
        return bool(self._traces(self.state))

    @property
    def state_key(self) -> str:
        return type(self).__name__ if self.layers is None else self._generate_state_key(layers=self.layers)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            require_whole_model(trainer, type(self).__name__)
            self.host = pl_module if getattr(pl_module, "supplies_views", False) else None
            if self.host:
                self.connect(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._forget_step()
        self.state = {
            group: {k: v.to(pl_module.device) for k, v in state.items()} for group, state in self.state.items()
        }
        if self.host is pl_module:
            return
        if not self._hook_state:
            seed = trainer.strategy.broadcast(torch.initial_seed() % 2**63 if self.seed is None else self.seed)
            self._hook_state = {"seed": torch.tensor(seed), "position": torch.tensor(0)}
        self.host = HookedModel(pl_module, self.watched(pl_module), trainer.optimizers, self._hook_state)
        self.connect(trainer)
        self.state = self.state or self.initial(self.host.view)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.state:
            self.begin(self.host.position)
        if self.hooked and self.listens:
            self.host.recorder.listen(wrapped=trainer.strategy.model is not pl_module)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.hooked:
            return
        self._loss_scale = _loss_scale(trainer)
        self.host.view = HookedView(self.host, self.host.position, trainer.accumulate_grad_batches / self._loss_scale)
        if not self.listens:
            return
        trial = {
            group: {name: tensor.clone() if name in _AVERAGED else tensor for name, tensor in state.items()}
            for group, state in self.state.items()
        }
        with torch.no_grad(), torch.autocast(pl_module.device.type, enabled=False):
            self.observe(trial, self.host.view)
        self.host.recorder.clear()
        for key, trace in self._traces(trial).items():
            self._trials[key] = self._trials[key].add_(trace) if self._passes else trace
        self._passes += 1

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._stepped = True

    def catch_up(self, trainer: Trainer) -> bool:
        """Takes in the latest window, once. False while gradients accumulate, and after an overflow."""
        if self.hooked:
            self._commit(trainer)
        elif self._observed != self.host.view.stop:
            self.state = self.state or self.initial(self.host.view)
            self.observe(self.state, self.host.view)
            self._observed = self.host.view.stop
        return self._observed == self.host.view.stop

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.catch_up(trainer) and self._acted != self._observed:
            self._acted = self._observed
            with torch.no_grad():
                self.act(self.host.view, trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.hooked:
            self.host.detach()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state, "hooks": self._hook_state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state, self._hook_state = state_dict["state"], state_dict.get("hooks", {})

    def __getstate__(self) -> dict[str, Any]:
        return detached(self, "host")

    def require(self, attribute: str, purpose: str) -> None:
        if not hasattr(self.host, attribute):
            raise InputError(f"{type(self.host).__name__} has no {purpose}. Use pruner=none, or another task.")

    @staticmethod
    def _traces(states: States) -> dict[tuple[str, str], torch.Tensor]:
        return {(group, name): state[name] for group, state in states.items() for name in state if name in _AVERAGED}

    def _forget_step(self) -> None:
        self._trials: dict[tuple[str, str], torch.Tensor] = {}
        self._passes, self._stepped, self._loss_scale, self._observed, self._acted = 0, False, 0.0, -1, -1

    def _commit(self, trainer: Trainer) -> None:
        if self.listens:
            self.host.recorder.stop()
        if not self._stepped:
            return
        trials, passes, overflowed = self._trials, self._passes, _loss_scale(trainer) < self._loss_scale
        self._forget_step()
        if overflowed:
            return
        for trace in trials.values():
            if trainer.world_size > 1:
                torch.distributed.all_reduce(trace)
            if passes * trainer.world_size > 1:
                trace /= passes * trainer.world_size
        if all(trace.sum().isfinite() for trace in trials.values()):
            for (group, name), trace in trials.items():
                self.state[group][name] = trace
        self.host.view = HookedView(self.host, self.host.position)
        self.host.finish_step()
        self._observed = self.host.position


def _loss_scale(trainer: Trainer) -> float:
    """A gradient scaler lowers it after a step that overflowed."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return 1.0 if scaler is None else scaler.get_scale()


def detached(callback: Callback, link: str) -> dict[str, Any]:
    """A Callback's state for copying, without its `link` to the model or the loggers that Lightning lends it."""
    return {key: value for key, value in vars(callback).items() if key not in ("log", "log_dict")} | {link: None}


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
