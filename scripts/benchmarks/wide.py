"""Inputs unlike the papers', to find slow paths."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.commands import Bench, Table, count

_PRUNE = "task=mnist_prune task.epochs=1"
_SHAPES = {
    f"{_PRUNE} pruner=gradient": [
        "runs=10 steps=5e5",
        "runs=1 steps=2e6",
        "runs=100 steps=5e4",
        "runs=10 steps=1e4 schedule.every=10",
        "runs=10 steps=5e5 schedule.every=100_000",
        "runs=10 steps=5e5 task.hidden=[7]",
        "runs=10 steps=3e4 task.hidden=[200,200]",
        "runs=10 steps=5e4 kernels=false",
    ],
    _PRUNE: ["runs=10 steps=1e5 pruner=dropout pruner.k=8", "runs=2 steps=5000 pruner=ideal schedule.every=100"],
    "task=synthetic": [
        "runs=10 steps=1e6",
        "runs=1 steps=4e6",
        "runs=100 steps=2e5",
        "runs=10 steps=1e4 schedule.every=10",
        "runs=10 steps=1e6 schedule.every=100_000",
        "runs=10 steps=1e6 task.features=7",
        "runs=2 steps=4e4 task.features=1000 task.lr=0.0003",
        "runs=10 steps=2e5 pruner=gradient",
        "runs=10 steps=2e5 pruner=dropout",
        "runs=10 steps=2e5 pruner=signed",
        "runs=10 steps=1e6 pruner=refit generator=screened",
        "runs=10 steps=1e5 kernels=false",
    ],
    "task=slow_regression": [
        "runs=10 steps=2e5",
        "runs=10 steps=2e5 task.activation=tanh",
        "runs=10 steps=2e4 task.hidden=[50,50]",
        "runs=10 steps=2e5 pruner=gradient",
        "runs=10 steps=2000 kernels=false",
    ],
}


def shapes(bench: Bench) -> Table:
    yield "Job", "Steps a second"
    for common, lines in _SHAPES.items():
        for line in lines:
            words = [word for word in f"{common} {line}".split() if not word.startswith(("steps", "task.epochs"))]
            yield f"`{' '.join(words)}`", count(bench.fit_rate(f"{common} {line} threads=1"))


def overheads(bench: Bench) -> Table:
    yield "Command", "Seconds"
    yield "`regrow --help`", f"{bench.command('run', '--help').seconds:.1f}"
    with tempfile.TemporaryDirectory() as scratch:
        own = Bench(Path(scratch) / "results", runs=1)
        yield "A tiny job, compiling the kernels", f"{own.regrow('steps=1000', XDG_CACHE_HOME=scratch).seconds:.0f}"
        yield "A tiny job, with the kernels cached", f"{own.regrow('steps=2000', XDG_CACHE_HOME=scratch).seconds:.0f}"
        yield "`regrow`, with the kernels cached", f"{own.regrow('', threads=2, XDG_CACHE_HOME=scratch).seconds:.0f}"
        shutil.rmtree(own.results_dir)
        sweep = own.regrow("-m runs=1 steps=1000 task.l2=range(0.001,0.2005,0.001) logger=none", XDG_CACHE_HOME=scratch)
        yield "A sweep of 200 tiny jobs, `logger=none`", f"{sweep.seconds:.0f}"
        for folder in list(own.results_dir.glob("synthetic-*")):
            for seed in range(4):
                config = shutil.copytree(folder, f"{folder}-{seed}") + "/config.yaml"
                Path(config).write_text(Path(config).read_text().replace("lr: 0.01\n", f"lr: 0.02{seed}\n"))
        summary = own.command("summary", f"results_dir={own.results_dir}")
        yield "`regrow-summary` of 1,000 jobs", f"{summary.seconds:.0f}"
