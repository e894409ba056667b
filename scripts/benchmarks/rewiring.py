"""Rewiring on multi-MNIST, beside SGD on masked dense matrices, which is how its authors compute it."""

import time

from benchmarks.commands import Bench, Table

_LINE = "task=multi_mnist runs=1 task.log_every=1000"
_WORKLOADS = {
    "Fixed random wiring": "steps=20_000 growth=none",
    "SET": "steps=20_000 pruner=magnitude growth=random growth.share=0.005 schedule.every=1000 schedule.scope=layer",
    "The default method": "steps=20_000",
    "The same, with ten times the connections and units": "steps=2000 task.connections=2_032_640 task.hidden=2560",
}


def _masked_dense_rate(steps: int = 300) -> float:
    """With no rewiring, and no time for the data."""
    import torch

    torch.set_num_threads(1)
    masks = [(torch.rand(shape) < density).float() for shape, density in (((256, 12_544), 0.061), ((160, 256), 0.156))]
    first, second = (0.01 * torch.randn_like(mask) * mask for mask in masks)
    x, targets, update = (
        torch.randn(steps, 12_544),
        torch.eye(10)[torch.randint(10, (steps, 16))],
        torch.empty_like(first),
    )
    began = time.perf_counter()
    for inputs, target in zip(x, targets, strict=True):
        hidden = torch.nn.functional.leaky_relu(first @ inputs)
        errors = ((second @ hidden).view(16, 10).softmax(dim=1) - target).flatten()
        slopes = (errors @ second) * torch.where(hidden > 0, 1, 0.01)
        second.addcmul_(errors.outer(hidden), masks[1], value=-(2**-8))
        first.addcmul_(torch.outer(slopes, inputs, out=update), masks[0], value=-(2**-8))
    return steps / (time.perf_counter() - began)


def rates(bench: Bench) -> Table:
    """Without start-up. The memory is the whole process's."""
    yield "Workload", "Steps a second", "Ratio", "GB"
    bench.warm(f"{_LINE} steps=1000 task.tasks=2")
    yield "Masked dense matrices in torch", f"{(baseline := _masked_dense_rate()):,.0f}", "", ""
    for name, settings in _WORKLOADS.items():
        timing = bench.regrow(f"{_LINE} {settings}")
        rate = timing.steps / timing.result.provenance["seconds"]
        yield name, f"{rate:,.0f}", f"{rate / baseline:.1f}x", f"{timing.gigabytes:.1f}"
