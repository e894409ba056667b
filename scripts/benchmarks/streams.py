"""The streaming tasks at the papers' sizes, through the command line."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks.commands import Bench, Table, count

_HEADER = "Workload", "Seeds", "Seconds", "GB", "Steps a second", "The other version's", "Ratio"


def _row(bench: Bench, label: str, line: str) -> tuple[str, ...]:
    timing, other = bench.regrow(line), bench.other and bench.other.regrow(line)
    beside = (count(other.steps / other.seconds), f"{other.seconds / timing.seconds:.2f}") if other else ("-", "-")
    spent = f"{timing.seconds:.0f}", f"{timing.gigabytes:.1f}"
    return label, str(len(timing.result.seeds)), *spent, count(timing.steps / timing.seconds), *beside


def pruning(bench: Bench) -> Table:
    yield _HEADER
    many = max(50, bench.runs)  # Start-up would swamp so quick a job.
    bench.warm(f"task=mnist_prune runs={many} steps=2e4 pruner=activation,gradient,dropout,signed")
    for label, method in [
        ("magnitude", f"magnitude runs={many}"),
        ("activation", "activation"),
        ("gradient", "gradient"),
        ("dropout, p = 0.001", "dropout pruner.p=0.001 pruner.decay=0.9999"),
        ("dropout, p = 0.01", "dropout pruner.p=0.01"),
        ("signed", "signed"),
    ]:
        yield _row(bench, label, f"task=mnist_prune runs={bench.runs} pruner={method}")


def synthetic(bench: Bench) -> Table:
    yield _HEADER
    bench.warm("steps=4e4 estimator=ideal")
    yield _row(bench, "synthetic 25/100, ideal", "runs=30 estimator=ideal")
    yield _row(bench, "synthetic 50/25, ideal", "runs=30 estimator=ideal task.features=50 task.teacher_features=25")


def plasticity(bench: Bench) -> Table:
    yield _HEADER
    bench.warm("task=slow_regression,permuted_mnist steps=1e4")
    yield _row(bench, "slow regression", "task=slow_regression runs=30")
    yield _row(bench, "permuted MNIST, 10 tasks", "task=permuted_mnist runs=3 task.tasks=10")


def training(bench: Bench) -> Table:
    import torch

    from regrow.data.mnist import EvenOdd

    yield "Training for 20 epochs", "Seconds"
    torch.set_num_threads(1)
    data, sizes = EvenOdd().train, (196, 20, 20, 20, 20, 20, 1)
    inputs = data[torch.arange(len(data))]
    layers = [part for ends in pairwise(sizes) for part in (torch.nn.Linear(*ends, bias=False), torch.nn.ReLU())]
    network = torch.nn.Sequential(*layers[:-1], torch.nn.Sigmoid())
    optimizer, began = torch.optim.SGD(network.parameters(), 0.05), time.perf_counter()
    for _ in range(20):
        for rows in torch.randperm(len(data)).split(16):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(network(inputs[rows])[:, 0], data.labels[rows]).backward()
            optimizer.step()
    yield "One network, in a plain PyTorch loop", f"{time.perf_counter() - began:.0f}"
    bench.warm("task=mnist_train task.epochs=1 runs=1")
    yield "50 networks, `task=mnist_train`", f"{bench.regrow('task=mnist_train runs=50').seconds:.0f}"


def cores(bench: Bench) -> Table:
    """Two separate processes show what the hardware can give: two threads of one core give far less than 2."""
    yield "Gradient pruner, 50 seeds", "Steps a second", "Gain", "GB"
    line = "task=mnist_prune pruner=gradient runs=50 steps=1e6 pruner.decay=0.9"
    bench.warm(f"{line} steps=1e4")
    timings = {"One thread": [bench.regrow(f"{line}1")], "Two threads": [bench.regrow(f"{line}2", threads=2)]}
    with ThreadPoolExecutor() as pool:
        timings["Two processes"] = list(pool.map(bench.regrow, [f"{line}3", f"{line}4"]))
    rates = {name: sum(t.steps / t.result.provenance["seconds"] for t in own) for name, own in timings.items()}
    for name, rate in rates.items():
        yield name, count(rate), f"{rate / rates['One thread']:.2f}", f"{timings[name][0].gigabytes:.1f}"


def estimators(bench: Bench) -> Table:
    """Without start-up. The random estimator tracks as many pairs as there are features."""
    yield "Estimator", "Features", "Microseconds a step", "Nanoseconds a feature", "GB"
    bench.warm("steps=4e4 estimator=random,ideal")
    for name, sizes in ("random", (25, 250, 2500, 25_000)), ("ideal", (25, 250, 2500)):
        for size in sizes:
            steps = max(40_000, 40_000_000 // size // (1 if name == "random" else 4))
            line = f"runs=2 steps={steps} task.correlations=false task.lr={0.25 / size} task.features={size}"
            timing = bench.regrow(f"{line} estimator={name}" + f" estimator.pairs={size}" * (name == "random"))
            micro = 1e6 * timing.result.provenance["seconds"] / timing.steps
            yield name, f"{size:,}", f"{micro:.3g}", f"{1000 * micro / size:.1f}", f"{timing.gigabytes:.2f}"
