"""Classification with a multilayer perceptron, for the BCAP experiments."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from regrow.data.files import fingerprint
from regrow.errors import InputError, fraction, positive, whole, widths
from regrow.models import export
from regrow.models.loading import load_resized
from regrow.models.perceptron import perceptron
from regrow.models.running import evaluating
from regrow.ops import random
from regrow.tasks.base import Task
from regrow.tasks.memory import require_memory


class Classifier(Task):
    """One seed's perceptron, trained on the cross-entropy, for the experiments of Brantley 2016.

    That source gives no training recipe, so this one is ours. The learning rate follows a cosine to 0.

    Args:
        seeds: A sequence of one seed.
        data: Any LightningDataModule of (inputs, class) batches. Its validation and test errors are logged.
        optimizer: Called as `optimizer(parameters, lr=lr)`.
        lr: The learning rate at the start.
        steps: Counts examples, and if given replaces `epochs`, rounded up.
        epochs: Passes over the training data.
        hidden: The hidden layers' widths.
        label_smoothing: Of the cross-entropy.
        log_every: There is a row of metrics every this many epochs and at the end, after any merge.
        activation: "relu", "sigmoid", "tanh" or "gelu".
        **regularisers: For `perceptron`: the rates `dropout`, `input_dropout` and `drop_connect`, and the flag
            `batch_norm`. All are off by default.

    Example:
        >>> from regrow.data.classification import Iris
        >>> task = Classifier([0], Iris(), torch.optim.Adam, lr=0.01, epochs=5, hidden=[20], dropout=0.1)
        >>> fit(task, BCAP(LeastSquares(widths=[6])))
        >>> task.history.values()[:, task.metrics.index("width_1"), 0].tolist()
        [20.0, 20.0, 20.0, 20.0, 6.0]
    """

    def __init__(
        self,
        seeds: Sequence[int],
        data: LightningDataModule,
        optimizer: Callable[..., torch.optim.Optimizer],
        lr: float,
        steps: int | None = None,
        epochs: int = 10,
        hidden: Sequence[int] = (100,),
        label_smoothing: float = 0.0,
        log_every: int = 1,
        activation: str = "relu",
        **regularisers: Any,
    ) -> None:
        if not isinstance(data, LightningDataModule):
            raise InputError(f"{type(data).__name__} is not a LightningDataModule. Use data=mnist, thyroid or iris.")
        hidden = widths("hidden", hidden)
        width_metrics = (f"width_{place + 1}" for place in range(len(hidden)))
        self.metrics = ("loss", "validation_error_pct", "test_error_pct", "parameters", *width_metrics)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # A DataModule's own random split is then the same for all seeds.
            inputs, classes, examples = self._read(data)
            self.epochs = whole("epochs", epochs) if steps is None else math.ceil(whole("steps", steps) / examples)
            super().__init__(seeds, self.epochs * examples)
            weights = sum(map(math.prod, pairwise([inputs, *hidden, classes])))
            require_memory(20 * weights + 64 * max(hidden) ** 2, "Narrow task.hidden.")
            self._reseed("initialisation")
            self.blueprint: dict[str, Any] = {
                "sizes": [inputs, *hidden, classes],
                "activation": activation,
                **regularisers,
            }
            self.network = perceptron(**self.blueprint)
        self.optimizer, self.lr, self.log_every = optimizer, positive("lr", lr), whole("log_every", log_every)
        self.label_smoothing = fraction("label_smoothing", label_smoothing, zero=True)
        try:
            self._make_optimizer()
        except (TypeError, ValueError) as error:
            raise InputError(f"optimizer: {error}") from error

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def trainer_settings(self) -> dict[str, Any]:
        return {"max_epochs": self.epochs}

    def configure_optimizers(self) -> Any:
        optimizer = self._make_optimizer()
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.epochs * self._batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}

    def train_dataloader(self) -> Iterable[Any]:
        return _SeededEpochs(self)

    def on_train_epoch_start(self) -> None:
        self._loss_sum, self._epoch_start = torch.zeros((), device=self.device), self.position

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=self.label_smoothing)
        self._loss_sum += loss.detach() * len(batch[1])
        self.position += len(batch[1])
        return loss

    def on_train_epoch_end(self) -> None:
        if (self.current_epoch + 1) % self.log_every == 0 or self.position == self.steps:
            loss = self._loss_sum.item() / (self.position - self._epoch_start)
            self.history.add(self.position, loss=loss, **self.assess(self.network))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["perceptron"] = self.blueprint

    @classmethod
    def plain_network(cls, settings: Mapping[str, Any], checkpoint: Mapping[str, Any], index: int) -> nn.Module:
        model = load_resized(perceptron(**checkpoint["perceptron"]), checkpoint["state_dict"], "network.")
        return export(model, torch.zeros(2, checkpoint["perceptron"]["sizes"][0]))

    def assess(self, network: nn.Module) -> dict[str, float]:
        """A network's size, and its error on the splits that the data has."""
        layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
        row: dict[str, float] = {f"width_{place + 1}": layer.out_features for place, layer in enumerate(layers[:-1])}
        row["parameters"] = sum(parameter.numel() for parameter in network.parameters())
        with evaluating(network):
            for name, loader in self.held_out.items():
                wrong = [network(x.to(layers[0].weight)).argmax(dim=1).cpu() != y for x, y in loader]
                row[f"{name}_error_pct"] = 100 * torch.cat(wrong).double().mean().item()
        return row

    def _read(self, data: LightningDataModule) -> tuple[int, int, int]:
        """Prepares the loaders. Returns the numbers of inputs, classes and training examples."""
        data.prepare_data()
        data.setup("fit")
        self.loader, self.held_out = data.train_dataloader(), {}
        if is_overridden("val_dataloader", data):
            self.held_out["validation"] = data.val_dataloader()
        if is_overridden("test_dataloader", data):
            data.setup("test")
            self.held_out["test"] = data.test_dataloader()
        digests, classes = [], 0
        for loader in *self.held_out.values(), self.loader:
            sizes: list[int] = []
            for batch in loader:
                if not (isinstance(batch, Sequence) and len(batch) == 2 and batch[1].dtype == torch.long):
                    raise InputError(f"{type(data).__name__} must give batches of (inputs, int64 classes).")
                digests.append(fingerprint(*batch))
                sizes.append(len(batch[1]))
                classes = max(classes, int(batch[1].max()) + 1)
        if not sizes:
            raise InputError(f"{type(data).__name__} gives no training batch. Check its size and drop_last.")
        self.fingerprint, self._batches = fingerprint(torch.tensor(list("".join(digests).encode()))), len(sizes)
        self.example_batch = batch
        return batch[0][0].numel(), classes, sum(sizes)

    def _make_optimizer(self) -> torch.optim.Optimizer:
        return self.optimizer(self.network.parameters(), lr=self.lr)

    def _reseed(self, purpose: str) -> None:
        torch.manual_seed(int(random.keys(self.seeds, purpose)))


class _SeededEpochs:
    """Seeds torch as each epoch's first batch is drawn, so that a resumed run shuffles and drops out alike."""

    def __init__(self, task: Classifier) -> None:
        self.task = task

    def __len__(self) -> int:
        return self.task._batches

    def __iter__(self) -> Iterator[Any]:
        self.task._reseed(f"epoch from {self.task.position}")
        yield from self.task.loader
