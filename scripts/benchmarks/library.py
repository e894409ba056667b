"""The Callbacks and mergers on a user's model, from Python."""

import copy
import logging
import statistics
import time
import timeit
import warnings
from functools import partial
from itertools import pairwise

from benchmarks.commands import Bench, Table


def _perceptron(*sizes: int):
    from torch import nn

    return nn.Sequential(*[part for ends in pairwise(sizes) for part in (nn.Linear(*ends), nn.ReLU())][:-1])


def merging(bench: Bench) -> Table:
    import torch

    from regrow.data.classification import Mnist
    from regrow.merging import Grouped, LeastSquares, Pairwise
    from regrow.merging.model import measure, merge, mergeable

    yield "Work", "Seconds"
    torch.set_num_threads(1)
    batches = [(x.flatten(1), y) for x, y in Mnist().train_dataloader()]
    network = _perceptron(784, 800, 800, 10)
    optimizer, began = torch.optim.SGD(network.parameters(), 0.05, momentum=0.9), time.perf_counter()
    for x, y in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    yield "800-800: a training epoch", f"{time.perf_counter() - began:.1f}"
    wide = _perceptron(784, 4096, 10)
    for label, model, data, widths in ("800-800", network, batches, [795, 509]), ("4,096", wide, batches[:24], [2048]):
        began = time.perf_counter()
        moments = measure(model, mergeable(model, None, Grouped()), data)
        if model is network:
            yield f"{label}: the pass for the Gram matrices", f"{time.perf_counter() - began:.1f}"
        for merger in Grouped(), Pairwise(widths=widths), LeastSquares(widths=widths):
            coupled, began = mergeable(copy.deepcopy(model), None, merger), time.perf_counter()
            merge(coupled, moments, merger)
            yield f"{label}: `{type(merger).__name__}` search and merge", f"{time.perf_counter() - began:.2f}"
    models = {widths: _perceptron(784, *widths, 10) for widths in [(800, 800), (795, 509), (480, 280)]}
    with torch.no_grad():  # The sizes take turns, so that a busy moment favours none.
        calls = [partial(model, torch.randn(1000, 784)) for model in models.values()]
        rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(30)]
    for widths, times in zip(models, zip(*rounds, strict=True), strict=True):
        yield f"Inference on 1,000 images at {widths[0]}-{widths[1]}", f"{min(times):.4f}"


def callbacks(bench: Bench) -> Table:
    """Steps at batch 128 with Adam, with an event every 100 steps. The methods take turns, three times over."""
    import lightning
    import torch
    from lightning.pytorch.callbacks import LambdaCallback, ModelPruning

    from regrow import criteria
    from regrow.callbacks import BCAP, Decorrelator, GenerateAndTest, WeightPruner
    from regrow.estimators import RandomPairs

    class Model(lightning.LightningModule):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, x):
            return self.network(x)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def pruner(criterion):
        return lambda: [WeightPruner(criterion, every=100, amount=20_000, sparsity=0.9)]

    methods = {
        "No Callback": list,
        "Lightning's `ModelPruning`": lambda: [ModelPruning("l1_unstructured", amount=0.1, parameter_names=["weight"])],
        **{f"`WeightPruner({kind.__name__}())`": pruner(kind()) for kind in (criteria.Magnitude, criteria.Activation)},
        **{
            f"`WeightPruner({k.__name__}())`": pruner(k())
            for k in (criteria.Gradient, criteria.Dropout, criteria.Signed)
        },
        "`GenerateAndTest(Contribution())`": lambda: [GenerateAndTest(criteria.Contribution(), every=100)],
        "The same with `Decorrelator(RandomPairs())`": lambda: [
            GenerateAndTest(criteria.Contribution(), every=100),
            Decorrelator(RandomPairs()),
        ],
        "`BCAP()`, until it merges": lambda: [BCAP(start=3)],
    }

    def seconds(network, chosen) -> float:
        marks = []  # The second epoch, with the event that ends it.
        clock = LambdaCallback(on_train_batch_start=lambda *_: marks.append(time.perf_counter()))
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, max_steps=201, callbacks=[clock, *chosen], **quiet)
        trainer.fit(Model(copy.deepcopy(network)), torch.utils.data.DataLoader(batches, batch_size=None))
        return (marks[200] - marks[100]) / 100

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments of dead units would slow some runs and not others.
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    batches = [(torch.randn(128, 784), torch.randint(10, (128,))) for _ in range(100)]
    network = _perceptron(784, 300, 100, 10)
    rounds = [[seconds(network, make()) for make in methods.values()] for _ in range(3)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    yield "LeNet-300-100", "Milliseconds a step", "Extra"
    for name, median in zip(methods, medians, strict=True):
        yield name, f"{1000 * median:.2f}", f"{median / medians[0] - 1:.0%}"
