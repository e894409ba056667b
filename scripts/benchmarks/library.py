"""The mergers on a user's model, from Python."""

import copy
import time
import timeit
from functools import partial
from itertools import pairwise

from benchmarks.commands import Bench, Table


def perceptron(*sizes: int):
    from torch import nn

    return nn.Sequential(*[part for ends in pairwise(sizes) for part in (nn.Linear(*ends), nn.ReLU())][:-1])


def merging(bench: Bench) -> Table:
    import torch

    from regrow.data.classification import Mnist
    from regrow.merging import Grouped, LeastSquares, Pairwise
    from regrow.merging.applying import Merging
    from regrow.merging.calibration import measure
    from regrow.merging.model import groups_of

    yield "Work", "Seconds"
    torch.set_num_threads(1)
    batches = [(x.flatten(1), y) for x, y in Mnist().train_dataloader()]
    network = perceptron(784, 800, 800, 10)
    optimizer, began = torch.optim.SGD(network.parameters(), 0.05, momentum=0.9), time.perf_counter()
    for x, y in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    yield "800-800: a training epoch", f"{time.perf_counter() - began:.1f}"
    wide = perceptron(784, 4096, 10)
    for label, model, data, widths in ("800-800", network, batches, [795, 509]), ("4,096", wide, batches[:24], [2048]):
        began = time.perf_counter()
        moments = measure(model, groups_of(model, data[0], Grouped()), data)
        if model is network:
            yield f"{label}: the pass for the Gram matrices", f"{time.perf_counter() - began:.1f}"
        for merger in Grouped(), Pairwise(widths=widths), LeastSquares(widths=widths):
            coupled, began = groups_of(copy.deepcopy(model), data[0], merger), time.perf_counter()
            Merging(coupled, merger).merge(moments)
            yield f"{label}: `{type(merger).__name__}` search and merge", f"{time.perf_counter() - began:.2f}"
    models = {widths: perceptron(784, *widths, 10) for widths in [(800, 800), (795, 509), (480, 280)]}
    with torch.no_grad():  # The sizes take turns, so that a busy moment favours none.
        calls = [partial(model, torch.randn(1000, 784)) for model in models.values()]
        rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(30)]
    for widths, times in zip(models, zip(*rounds, strict=True), strict=True):
        yield f"Inference on 1,000 images at {widths[0]}-{widths[1]}", f"{min(times):.4f}"
