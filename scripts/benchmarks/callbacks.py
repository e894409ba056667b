"""The Callbacks' extra time in a Trainer's step with Adam, on a GPU if there is one, or else on one core."""

import copy
import itertools
import logging
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.commands import Bench, Table
from benchmarks.library import perceptron


class _Workload(NamedTuple):
    network: Any
    batch_shape: tuple[int, ...]
    steps: int
    """In a timed span. It ends with an event, whose time is spread over 100 steps."""
    turns: int


def _workloads(scale: int) -> dict[str, _Workload]:
    import torchvision
    from torch import nn

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)
    transformer = nn.Sequential(encoder, nn.AdaptiveAvgPool2d((1, 256)), nn.Flatten(), nn.Linear(256, 10))
    return {
        "LeNet-300-100": _Workload(perceptron(784, 300, 100, 10), (128, 784), 100, 5),
        "ResNet-18": _Workload(torchvision.models.resnet18(num_classes=10), (16 * scale, 3, 64, 64), 3, 3),
        "Transformer": _Workload(transformer, (16 * scale, 64, 256), 3, 3),
    }


def _methods(workload: _Workload) -> dict[str, Callable[[], list[Any]]]:
    from regrow import criteria
    from regrow.callbacks import Decorrelator, GenerateAndTest, WeightPruner
    from regrow.estimators import RandomPairs

    amount = sum(parameter.numel() for parameter in workload.network.parameters()) // 13
    kinds = criteria.Magnitude, criteria.Activation, criteria.Gradient, criteria.Dropout, criteria.Signed

    def replacer():
        return GenerateAndTest(criteria.Contribution(), every=workload.steps)

    return {
        **{
            f"`WeightPruner({kind.__name__}())`": lambda kind=kind: [WeightPruner(kind(), workload.steps, amount)]
            for kind in kinds
        },
        "`GenerateAndTest(Contribution())`": lambda: [replacer()],
        "The same with `Decorrelator(RandomPairs())`": lambda: [replacer(), Decorrelator(RandomPairs())],
    }


def _seconds(workload: _Workload, callbacks: list[Any]) -> float:
    """A step's time in the second span, when the masks are in use."""
    import lightning
    import torch
    from lightning.pytorch.callbacks import LambdaCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = copy.deepcopy(workload.network)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def mark(*_):
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        marks.append(time.perf_counter())

    marks, steps, shape = [], workload.steps, workload.batch_shape
    device = torch.accelerator.current_accelerator(check_available=True)
    batches = [(torch.randn(shape, device=device), torch.randint(10, shape[:1], device=device)) for _ in range(steps)]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [LambdaCallback(on_train_batch_start=mark), *callbacks]
    lightning.Trainer(devices=1, max_epochs=1, callbacks=callbacks, **quiet).fit(
        Model(), torch.utils.data.DataLoader([*batches, *batches, batches[0]], batch_size=None)
    )
    ordinary = statistics.median(later - earlier for earlier, later in itertools.pairwise(marks[steps:-1]))
    return 0.99 * ordinary + 0.01 * (marks[-1] - marks[-2])


def overheads(bench: Bench) -> Table:
    """Medians over turns. A shared host's speed drifts, so each method is set against the plain fits next to it."""
    import torch

    import regrow.callbacks  # noqa: F401  It and Lightning set their loggers' levels as they load.

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments of dead units would slow some runs and not others.
    for name in "lightning.pytorch", "regrow":
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    workloads, columns = _workloads(16 if torch.accelerator.is_available() else 1), []
    for workload in workloads.values():
        methods = _methods(workload)
        plain, ratios = [_seconds(workload, [])], {name: [] for name in methods}
        for name in list(methods) * workload.turns:
            seconds = _seconds(workload, methods[name]())
            plain.append(_seconds(workload, []))
            ratios[name].append(seconds / statistics.mean(plain[-2:]))
        extras = (f"{statistics.median(own) - 1:+.0%}" for own in ratios.values())
        columns.append([f"{1000 * statistics.median(plain):.3g} ms", *extras])
    yield "A step", *workloads
    yield from zip(["No Callback", *methods], *columns, strict=True)
