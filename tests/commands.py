"""Runs the commands as a user would, on small jobs."""

import multiprocessing
import os
import signal
import sys
import time
from unittest import mock

import pytest
from pandas.testing import assert_frame_equal

from regrow.cli import run
from regrow.jobs.epochs import EpochCheckpointer
from regrow.jobs.fitting import Checkpointer
from regrow.results import Result

SYNTHETIC = "task=synthetic steps=6000 schedule.every=1000 task.log_every=500 task.maturity=900"
PRUNE = "task=mnist_prune steps=3000 schedule.every=100 task.epochs=3 task.hidden=[6,5]"
REGRESSION = "task=slow_regression steps=3000 task.log_every=500 task.flip_every=700 schedule.rate=0.001"
PERMUTED = "task=permuted_mnist task.tasks=3 task.hidden=[12,12] schedule.rate=0.001"
IRIS = "task=bcap_iris task.epochs=20 task.hidden=[30] task.dropout=0.1 schedule.start=5 schedule.every=10"


def same_bits(first, second):
    assert_frame_equal(first.reset_index(drop=True), second.reset_index(drop=True), check_exact=True)


class Started:
    """The command in a process of its own. It is forked from one that has imported Lightning, which takes seconds."""

    def __init__(self, arguments, cwd):
        forks = multiprocessing.get_context("forkserver")
        forks.set_forkserver_preload(["lightning", "numba", "pandas"])
        self._output, end = forks.Pipe(duplex=False)
        self._process = forks.Process(target=self._main, args=(arguments, cwd, end))
        self._process.start()
        end.close()

    @staticmethod
    def _main(arguments, cwd, output):
        for stream in 1, 2:
            os.dup2(output.fileno(), stream)
        os.chdir(cwd)
        sys.argv = ["regrow", *arguments]
        run.main()

    def signal_at_first_checkpoint(self, results_dir, number):
        while not list(results_dir.glob("*/checkpoint.ckpt")):
            assert self._process.is_alive(), self.finish()
            time.sleep(0.01)
        os.kill(self._process.pid, number)

    def finish(self):
        """Its exit status, and what it printed."""
        with open(self._output.fileno(), closefd=False) as output:
            printed = output.read()
        self._process.join()
        return self._process.exitcode, printed


class Command:
    def __init__(self, results_dir, data_dir, capsys):
        self.results_dir, self.data_dir, self.capsys = results_dir, data_dir, capsys

    def arguments(self, line):
        defaults = {"results_dir": self.results_dir, "data_dir": self.data_dir, "logger": "none", "threads": 1}
        words = line.split() if isinstance(line, str) else line
        given = {word.partition("=")[0] for word in words}
        return [*words, *(f"{key}={value}" for key, value in defaults.items() if key not in given)]

    def __call__(self, line):
        return self.call(run.main, self.arguments(line))

    def call(self, main, arguments):
        self.capsys.readouterr()
        with mock.patch.object(sys, "argv", ["regrow", *arguments]):
            main()
        return "".join(self.capsys.readouterr())

    def result(self, line):
        return Result(self(line).split("Results: ")[1].splitlines()[0])

    def refusal(self, line):
        with pytest.raises(SystemExit) as stop:
            self(line)
        message = str(stop.value.code) + "".join(self.capsys.readouterr())
        assert stop.value.code
        assert "Traceback" not in message
        return message

    def interrupt(self, line, position):
        """As Ctrl-C would, once the job's task has reached `position`: for a user's own, its global step."""
        kind = EpochCheckpointer if "task=custom" in line else Checkpointer
        after_batch = kind.on_train_batch_end

        def stop(checkpointer, trainer, task, *rest):
            if getattr(task, "position", trainer.global_step) >= position and checkpointer.path.name.startswith(
                "checkpoint"
            ):
                checkpointer.signals.heard = [signal.SIGINT]
            after_batch(checkpointer, trainer, task, *rest)

        with mock.patch.object(kind, "on_train_batch_end", stop), pytest.raises(SystemExit) as stopped:
            self(line)
        assert stopped.value.code == 130

    def start(self, line, cwd="."):
        return Started(self.arguments(line), cwd)

    def jobs(self):
        return [Result(path.parent) for path in sorted(self.results_dir.glob("*/provenance.json"))]

    def elsewhere(self, name):
        return Command(self.results_dir.with_name(name), self.data_dir, self.capsys)
