"""The state of a fit that Lightning leaves out of its checkpoints: random generators and plain attributes."""

import pickle
import random
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from regrow.callbacks import lightning

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_STATELESS = (Dataset, DataLoader, Sampler, PurePath, torch.dtype, torch.device, Tensor)
_LIGHTNINGS = {*vars(LightningModule()), *vars(LightningDataModule()), "_hparams", "_hparams_initial"} - {"training"}
_LIBRARIES = ("torch", "torchmetrics", "torchvision", "lightning", "regrow")


class _Opaque(Exception):
    """An object whose changes cannot be seen."""


class LooseState:
    """Notes the attributes of the model, the DataModule and the user's Callbacks, so as to save those that change.

    That covers a step counter, a list of losses, a buffer that is not persistent and a metric's best value so far.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._at_start = {place: (_mark_or_none(value), value) for place, value in self._attributes()}

    def is_complete(self) -> bool:
        """False if there may be state that it cannot see, as in a simulator or in a loader's lasting workers."""
        owners, loaders = dict(self._owners()), list(self._loaders())
        unseen = any(
            _is_users(owners[owner]) and _mark_or_none(value) is None and not _is_stateless(value)
            for (owner, _), value in self._attributes()
        )
        lasting = not all(map(_starts_afresh, loaders))
        return not (unseen or lasting or self.trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]

    def dumps(self) -> bytes:
        changed = {
            place: value
            for place, value in self._attributes()
            if (mark := _mark_or_none(value)) is not None and mark != self._at_start.get(place, (None,))[0]
        }
        trained = {name: each.requires_grad for name, each in self.trainer.lightning_module.named_parameters()}
        on_cuda = self.trainer.strategy.root_device.type == "cuda"
        metrics = self.trainer._logger_connector._callback_metrics
        return pickle.dumps((changed, trained, list(self._generators()), metrics, _collect_rng_states(on_cuda)))

    def loads(self, saved: bytes) -> None:
        changed, trained, generators, metrics, global_generators = pickle.loads(saved)
        owners = dict(self._owners())
        for (owner, name), value in changed.items():
            setattr(owners[owner], name, value)
        for name, parameter in self.trainer.lightning_module.named_parameters():
            parameter.requires_grad_(trained[name])
        for generator, earlier in zip(self._generators(), generators, strict=False):
            _copy_state(earlier, generator)
        self.trainer._logger_connector._callback_metrics.update(metrics)
        _set_rng_states(global_generators)

    def _owners(self) -> Iterator[tuple[str, Any]]:
        yield from self.trainer.lightning_module.named_modules(prefix="module")
        if data := self.trainer.datamodule:  # type: ignore[attr-defined]
            yield "data", data
        callbacks = [each for each in lightning.callbacks(self.trainer, Callback) if _is_users(each)]
        yield from ((f"callback {place}", callback) for place, callback in enumerate(callbacks))

    def _attributes(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for owner, holder in self._owners():
            buffers = holder._non_persistent_buffers_set if isinstance(holder, nn.Module) else ()
            for name, value in (vars(holder) | {name: getattr(holder, name) for name in buffers}).items():
                if name not in _LIGHTNINGS and not isinstance(value, _GENERATORS):
                    yield (owner, name), value

    def _loaders(self) -> Iterator[Any]:
        for loaders in self.trainer.train_dataloader, self.trainer.val_dataloaders:
            if loaders is not None:
                yield from (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened

    def _generators(self) -> Iterator[Any]:
        """They are restored in place, since a loader and its sampler share one."""
        holders = [holder for _, holder in self._owners()]
        for loader in self._loaders():
            holders += [loader, *((loader.sampler, loader.dataset) if isinstance(loader, DataLoader) else ())]
        for holder in holders:
            yield from (value for value in getattr(holder, "__dict__", {}).values() if isinstance(value, _GENERATORS))


def _mark_or_none(value: Any) -> object:
    try:
        return type(value), _mark(value)
    except _Opaque:
        return None


def _mark(value: Any) -> object:
    """It changes when `value` does, and is quick to take of a data set."""
    if value is None or isinstance(value, int | float | str | bytes | np.generic):
        return value
    if isinstance(value, Tensor) and not (isinstance(value, nn.Parameter) or value.requires_grad):
        return object() if value.is_inference() else (id(value), value._version)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and not isinstance(value, np.memmap):
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if isinstance(value, list | tuple | set | deque | dict):
        return tuple(map(_mark, value.items() if isinstance(value, dict) else value))
    raise _Opaque


def _is_stateless(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_stateless, value.values() if isinstance(value, dict) else value))
    return callable(value) or isinstance(value, _STATELESS) or _mark_or_none(value) is not None


def _is_users(holder: object) -> bool:
    return type(holder).__module__.partition(".")[0] not in _LIBRARIES


def _starts_afresh(loader: Any) -> bool:
    """Whether an epoch's batches depend on the random generators alone."""
    if not isinstance(loader, DataLoader):
        return isinstance(loader, list)
    own_sampler = any(_is_users(each) for each in (loader.sampler, loader.batch_sampler) if each is not None)
    return not (loader.persistent_workers or own_sampler or isinstance(loader.dataset, IterableDataset))


def _copy_state(source: Any, generator: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = source.bit_generator.state
    elif isinstance(generator, random.Random):
        generator.setstate(source.getstate())
    else:
        generator.set_state(source.get_state())
