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
    import torch

    sizes = {50: 1, 1000: 5} if torch.accelerator.is_available() else {50: 1}
    yield "Steps a second", *(f"{runs:,} seeds" for runs in sizes)
    for label, (line, steps) in _WORKLOADS.items():
        cells = []
        for runs, shorter in sizes.items():
            job = f"{line.format(amount=50 * shorter)} runs={runs} steps={steps // shorter} trainer.accelerator=auto"
            cells.append(count(bench.fit_rate(job, warm_steps=steps // 50)))
        yield label, *cells


def learner_rates(bench: Bench) -> Table:
    """The larger networks, which take their steps in turn."""
    import torch

    sizes = (3, 50) if torch.accelerator.is_available() else (3,)
    yield "Steps a second", *(f"{runs} seeds" for runs in sizes)
    for label, line in _LEARNERS.items():
        jobs = (f"{line} steps=10_000 runs={runs} trainer.accelerator=auto" for runs in sizes)
        yield label, *(count(bench.fit_rate(job, warm_steps=1100)) for job in jobs)
