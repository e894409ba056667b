"""The time of a step with each method against the loss of plasticity, beside plain SGD and a JAX scan."""

import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable

from benchmarks.commands import Bench, Table

_TASKS = {
    "permuted_mnist_short": "task.tasks=6",
    "permuted_mnist": "task.tasks=1",
    "slow_regression": "steps=100_000 runs=10",
}
_OPTIMIZERS = ("sgd", "decorrelated", "l2_init", "shrink_perturb", "clipping", "adam", "upgd")
_METHODS = {name: f"pruner=none optimizer={name}" for name in _OPTIMIZERS}
_METHODS |= {name: f"+baseline={name}" for name in ("redo", "swr")}


def _jax_microseconds(method: str) -> str:
    if method not in ("sgd", "upgd"):
        return ""
    if not importlib.util.find_spec("jax"):
        return "needs jax"
    return f"{1e6 * float(subprocess.check_output([sys.executable, '-m', 'benchmarks.jax_scan', method])):,.0f}"


def on_streams(bench: Bench) -> Table:
    """Microseconds for one seed's step, with the data and the metrics but without start-up."""
    yield "Method", *_TASKS, "JAX scan, permuted_mnist_short"
    for name, method in _METHODS.items():
        lines = (f"task={task} runs=1 {length} {method} threads=1" for task, length in _TASKS.items())
        yield name, *(f"{1e6 / bench.fit_rate(line, 2500):.3g}" for line in lines), _jax_microseconds(name)


def on_models(bench: Bench) -> Table:
    """Milliseconds a step of torch's SGD in a plain loop, on random data."""
    import torch
    import torchvision
    from torch import nn

    import regrow
    from regrow import optimizers

    def perceptron() -> nn.Module:
        return nn.Sequential(nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 150), nn.ReLU(), nn.Linear(150, 10))

    workloads = {
        "784-300-150-10, batch 1": (perceptron, (1, 784), 300),
        "the same, batch 128": (perceptron, (128, 784), 200),
        "ResNet-18, 64 images of 32 x 32": (lambda: torchvision.models.resnet18(num_classes=10), (64, 3, 32, 32), 10),
    }

    def milliseconds(name: str, make: Callable[[], nn.Module], shape: tuple[int, ...], steps: int) -> float:
        model, x, y = make(), torch.randn(shape), torch.randint(10, shape[:1])
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        settings = {"every": min(100, steps)} if name == "Decorrelated" else {}
        run = regrow.attach(model, optimizer, getattr(optimizers, name)(**settings)) if name != "SGD alone" else None
        for step in range(-2, steps):
            if step == 0:
                began = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        seconds = time.perf_counter() - began
        if run:
            run.detach()
        return 1e3 * seconds / steps

    torch.set_num_threads(1)
    yield "Callback", *workloads
    for name in "SGD alone", "Decorrelated", "L2Init", "ShrinkAndPerturb", "WeightClipping", "UPGD":
        yield name, *(f"{milliseconds(name, *workload):.3g}" for workload in workloads.values())
