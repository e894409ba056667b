"""The streaming tasks on the best device that the machine has: a GPU, or else all its cores."""

from benchmarks.commands import Bench, Table, count

_PRUNE = "task=mnist_prune task.epochs=1 callbacks.pruner.amount={amount} pruner="
_WORKLOADS = {  # Each with its steps for 50 seeds. The pruners pass through all sparsities.
    "magnitude": (f"{_PRUNE}magnitude", 1_000_000),
    "activation": (f"{_PRUNE}activation", 1_000_000),
    "gradient": (f"{_PRUNE}gradient", 1_000_000),
    "dropout": (f"{_PRUNE}dropout", 1_000_000),
    "signed": (f"{_PRUNE}signed", 1_000_000),
    "synthetic 25/100, ideal": ("estimator=ideal", 1_000_000),
    "synthetic 50/25, ideal": ("estimator=ideal task.features=50 task.teacher_features=25", 1_000_000),
    "training": ("task=mnist_train", 240_000),
    "slow regression": ("task=slow_regression", 20_000),
}
_LEARNERS = {
    **{name: f"task=permuted_mnist_short optimizer={name}" for name in ("sgd", "decorrelated", "adam", "upgd")},
    "permuted_mnist, continual backprop": "task=permuted_mnist",
    "multi_mnist": "task=multi_mnist",
}


def rates(bench: Bench) -> Table:
    return _rates(bench, _WORKLOADS, 50, 1000)


def learner_rates(bench: Bench) -> Table:
    """The larger networks, which take their steps in turn."""
    return _rates(bench, {label: (line, 10_000) for label, line in _LEARNERS.items()}, 3, 50)


def _rates(bench: Bench, workloads: dict[str, tuple[str, int]], few: int, many: int) -> Table:
    """Only a GPU also runs `many` seeds."""
    import torch

    sizes = (few, many) if torch.accelerator.is_available() else (few,)
    yield "Steps a second", *(f"{runs:,} seeds" for runs in sizes)
    for label, (line, steps) in workloads.items():
        cells = []
        for runs in sizes:
            shorter = 5 if runs >= 1000 else 1
            job = f"{line.format(amount=50 * shorter)} runs={runs} steps={steps // shorter} trainer.accelerator=auto"
            cells.append(count(bench.fit_rate(job, warm_steps=max(1100, steps // 50))))
        yield label, *cells
