"""A Callback that lets signals arrive at known steps."""

import os
import time
from pathlib import Path

from lightning import Callback

from regrow.jobs.fitting import Checkpointer


class AwaitSignals(Callback):
    """Tells the mock SLURM that it is ready at each of `steps`, and notes the step at which each attempt starts."""

    def __init__(self, steps):
        self.steps, self.state = steps, Path(os.environ["MOCK_SLURM"])

    def on_train_start(self, trainer, task):
        with (self.state / "starts").open("a") as starts:
            print(task.position, file=starts)

    def on_train_batch_end(self, trainer, task, *_):
        if task.position in self.steps:
            (signals,) = (each.signals for each in trainer.callbacks if isinstance(each, Checkpointer))
            (self.state / "ready").touch()
            for _ in range(3000):
                if signals.heard and not (self.state / "ready").exists():
                    return
                time.sleep(0.01)
