"""Shrinks pretrained models with no retraining, beside Torch-Pruning. Linux only.

It needs `transformers`, `timm` and `torch-pruning==1.6.1`. Under REGROW_DATA_DIR it reads wikitext-2/valid.txt and
test.txt, sst-2/train.tsv and validation.tsv, and imagenet-sample-images/*.JPEG: one image for each class of ImageNet.
"""

import copy
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.costs import cost_of


class Case(NamedTuple):
    """`peer_layers` name the layers whose outputs Torch-Pruning may cut."""

    model: Any
    batches: list
    score: Callable[[], float]
    loss: Callable[[Any], Any]
    run: Callable[[Any, Any], Any]
    peer_layers: tuple[str, ...]


def _text(name, folder, calibration, test, peer_layers):
    from regrow.data import text
    from regrow.tasks import Pretrained

    data = Path(os.environ["REGROW_DATA_DIR"]) / folder
    task = Pretrained([0], name, data / calibration, data / test)
    model, labelled = task.network.eval(), text.is_labelled(Path(test))
    settings = {} if labelled else {"use_cache": False}

    def loss(batch):
        if labelled:  # Its own answers stand in for the labels, which the calibration batches lack.
            return -model(**batch).logits.log_softmax(dim=1).max(dim=1).values.mean()
        return model(**batch, labels=batch["input_ids"], **settings).loss

    def run(model, batch):
        return model(**batch, **settings)

    return Case(model, task.batches, lambda: task.assess()[task.metrics[0]], loss, run, peer_layers)


def _resnet():
    """Calibrated on the images of the even classes, and scored on those of the odd ones."""
    import timm
    import torch
    from PIL import Image

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted((Path(os.environ["REGROW_DATA_DIR"]) / "imagenet-sample-images").glob("*.JPEG"))
    images, labels = torch.stack([prepare(Image.open(path).convert("RGB")) for path in paths]), torch.arange(1000)
    batches, scored = (
        list(zip(images[first::2].contiguous().split(10), labels[first::2].split(10), strict=True)) for first in (0, 1)
    )

    def score():
        return 100 * float(torch.cat([model(x).argmax(dim=1) == y for x, y in scored]).float().mean())

    def loss(batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    return Case(model, batches, score, loss, lambda model, batch: model(batch[0]), (".conv1",))


def _ours(case, layers=None, **settings):
    from regrow.merging import LeastSquares, merge_units

    merge_units(case.model, case.batches, LeastSquares(**settings), layers, forward=case.run)


def _peer(case, taylor, ratio, renormalise=False):
    import torch
    import torch_pruning as tp

    model = case.model
    layers = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv2d)}
    ignored = [layer for name, layer in layers.items() if not name.endswith(case.peer_layers)]
    importance = tp.importance.GroupTaylorImportance() if taylor else tp.importance.GroupMagnitudeImportance()

    def first_output(model, batch):
        return getattr(output := case.run(model, batch), "logits", output)

    pruner = tp.pruner.BasePruner(
        model, case.batches[0], importance, pruning_ratio=ratio, ignored_layers=ignored, forward_fn=first_output
    )
    for batch in case.batches[:: max(1, len(case.batches) // 8)] if taylor else ():
        case.loss(batch).backward()
    pruner.step()
    model.zero_grad()
    if renormalise:
        torch.optim.swa_utils.update_bn(case.batches, model)


_WIKITEXT = "wikitext-2", "valid.txt", "test.txt"
_CASES = {
    "distilgpt2": partial(_text, "distilbert/distilgpt2", *_WIKITEXT, ()),
    "SmolLM2": partial(_text, "HuggingFaceTB/SmolLM2-135M-Instruct", *_WIKITEXT, ("gate_proj", "up_proj")),
    "DistilBERT": partial(
        _text,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        *("sst-2", "train.tsv", "validation.tsv", ("lin1",)),
    ),
    "ResNet-18": _resnet,
}
_HALVED = {
    "dense": lambda case: None,
    "share=0.5": partial(_ours, share=0.5),
    "share=0.5, sequential=False": partial(_ours, share=0.5, sequential=False),
}
_METHODS = {
    "distilgpt2": _HALVED | {"as many parameters": partial(_ours, share=0.1729, of="parameters", sequential=False)},
    "SmolLM2": _HALVED
    | {
        "as many parameters": partial(_ours, share=0.296, of="parameters"),
        "Torch-Pruning, magnitude": partial(_peer, taylor=False, ratio=0.5),
        "Torch-Pruning, Taylor": partial(_peer, taylor=True, ratio=0.5),
    },
    "DistilBERT": {
        "dense": lambda case: None,
        "MLPs, share=0.875": partial(_ours, share=0.875),
        "MLPs and heads, 0.6 of the multiply-adds": partial(
            _ours, layers=["*.ffn", "*.attention"], share=0.6, of="multiply_adds"
        ),
        "Torch-Pruning, magnitude": partial(_peer, taylor=False, ratio=0.875),
        "Torch-Pruning, Taylor": partial(_peer, taylor=True, ratio=0.875),
    },
    "ResNet-18": {
        "dense": lambda case: None,
        "0.5 of the multiply-adds": partial(_ours, share=0.5, of="multiply_adds"),
        "share=0.55": partial(_ours, share=0.55),
        "Torch-Pruning, magnitude": partial(_peer, taylor=False, ratio=0.55),
        "Torch-Pruning, Taylor": partial(_peer, taylor=True, ratio=0.55),
        "Torch-Pruning, Taylor, new batch-norm statistics": partial(_peer, taylor=True, ratio=0.55, renormalise=True),
    },
}


def _measure(name, method):
    import torch

    from regrow.merging.sharing import multiply_adds

    torch.set_num_threads(1)
    case = _CASES[name]()
    seconds, peak = cost_of(partial(_METHODS[name][method], case))
    models, batch = (case.model, _CASES[name]().model), copy.copy(case.batches[len(case.batches) * 3 // 4])
    with torch.no_grad():
        calls = [partial(case.run, model, batch) for model in models]
        own, dense = map(
            min,
            zip(
                *([timeit.timeit(call, timer=time.process_time, number=1) for call in calls] for _ in range(3)),
                strict=True,
            ),
        )
        work = [sum(multiply_adds(model, call).values()) for model, call in zip(models, calls, strict=True)]
        size = sum(parameter.numel() for parameter in case.model.parameters())
        sizes = f"{size / 1e6:.1f}M", f"{work[0] / work[1]:.0%}", f"{1000 * own:.0f}", f"{dense / own:.2f}x"
        return f"{case.score():.2f}", *sizes, f"{seconds:.0f}", f"{peak:.2f}"


def results(bench):
    """Each in a process of its own. A shrunk model's latency is timed in turn with the dense one's."""
    yield "Model", "Method", "Score", "Parameters", "Multiply-adds", "ms a batch", "Speed-up", "Seconds", "Peak GB"
    for name, methods in _METHODS.items():
        for method in methods:
            output = subprocess.check_output([sys.executable, "-m", __name__, name, method], text=True)
            yield name, method, *output.splitlines()[-1].split()


if __name__ == "__main__":
    print(*_measure(*sys.argv[1:]))
