"""Times whole runs beside their baselines, on one core unless a row says otherwise. Keep the machine quiet."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    callbacks,
    device,
    library,
    one_shot,
    optimizers,
    own_task,
    rewiring,
    safety,
    shrinking,
    streams,
    wide,
)
from benchmarks.commands import Bench

PARTS = {
    "pruning": streams.pruning,
    "synthetic": streams.synthetic,
    "plasticity": streams.plasticity,
    "optimizers": optimizers.on_streams,
    "optimizers_on_models": optimizers.on_models,
    "rewiring": rewiring.rates,
    "training": streams.training,
    "cores": streams.cores,
    "estimators": streams.estimators,
    "merging": library.merging,
    "callbacks": callbacks.overheads,
    "safety": safety.accuracies,
    "one_shot": one_shot.perplexities,
    "shrinking": shrinking.results,
    "custom": own_task.overheads,
    "shapes": wide.shapes,
    "overheads": wide.overheads,
    "device": device.rates,
    "device_learners": device.learner_rates,
}

parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
parser.add_argument(
    "parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all that work offline"
)
parser.add_argument("--beside", metavar="PYTHON", help="that of another version of regrow, for the first three parts")
parser.add_argument("--runs", type=int, default=10, help="seeds in the pruning runs (default: 10)")
parser.add_argument("--keep", type=Path, help="a results folder to run the jobs in; they must not be there yet")
options = parser.parse_args()
if unknown := set(options.parts) - PARTS.keys():
    parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")
with tempfile.TemporaryDirectory() as scratch:
    other = Bench(Path(scratch, "beside"), options.runs, options.beside) if options.beside else None
    bench = Bench(options.keep or Path(scratch, "results"), options.runs, other=other)
    for name in options.parts or [name for name in PARTS if name not in ("one_shot", "shrinking")]:
        print(f"\n## {name}\n")
        for place, row in enumerate(PARTS[name](bench)):
            print(f"| {' | '.join(row)} |" + f"\n{'|---' * len(row)}|" * (place == 0), flush=True)
