"""Times commands as users run them: a new process, with its start-up, wandb run and plot."""

import io
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from regrow.cli.run import launch
from regrow.results import Result

Table = Iterator[tuple[str, ...]]
FRESH_SEEDS = "seed=100"


class Timing(NamedTuple):
    seconds: float
    gigabytes: float
    output: str

    @property
    def result(self) -> Result:
        return Result(self.output.split("Results: ")[1].splitlines()[0])

    @property
    def steps(self) -> int:
        return int(self.result.metrics.step.max()) * len(self.result.seeds)


@dataclass
class Bench:
    results_dir: Path
    runs: int
    python: str = sys.executable
    other: "Bench | None" = None
    """Another installation, which takes turns with this one."""

    def command(self, module: str, *arguments: str, **environment: str) -> Timing:
        began, line = time.perf_counter(), [self.python, "-m", f"regrow.cli.{module}", *arguments]
        process = subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | environment
        )
        with process.stdout as stream:
            output = stream.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(arguments)} failed:\n{output}")
        return Timing(
            time.perf_counter() - began, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20), output
        )

    def regrow(self, line: str, threads: int = 1, **environment: str) -> Timing:
        common = FRESH_SEEDS, f"threads={threads}", f"results_dir={self.results_dir}"
        timing = self.command("run", *line.split(), *common, **environment)
        if "already finished" in timing.output:
            sys.exit(f"{line} is already in {self.results_dir}, so it cannot be timed there.")
        return timing

    def warm(self, line: str) -> None:
        """Compiles the kernels and trains the networks that later jobs need."""
        common = FRESH_SEEDS, "logger=none", f"results_dir={self.results_dir}"
        self.command("run", "-m", *line.split(), *common)
        if self.other:
            self.other.warm(line)

    def fit_rate(self, line: str, warm_steps: int = 200) -> float:
        """Steps a second of the fit alone, in this process, after a short job has loaded all that it needs."""
        for more in [f"steps={warm_steps}"], []:
            with redirect_stdout(shown := io.StringIO()), redirect_stderr(io.StringIO()):
                launch([*line.split(), *more, FRESH_SEEDS, "logger=none", f"results_dir='{self.results_dir}'"])
            job = Timing(0, 0, shown.getvalue())
            if more:  # Or the timed job would build on it, and count its seconds.
                shutil.rmtree(job.result.folder)
        return job.steps / job.result.provenance["seconds"]


def count(value: float) -> str:
    if value >= 999.5e6:
        return f"{value / 1e6:,.0f}M"
    return f"{value / 1e6:.3g}M" if value >= 1e6 else f"{value / 1e3:.3g}k" if value >= 1e3 else f"{value:.3g}"
