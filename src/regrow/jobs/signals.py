"""Holds back a signal until the job has saved its state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from regrow.errors import InputError, Stopped

_schedulers: dict[int, Any] = {}
"""What to do on a signal, where that is not to stop."""


class Signals:
    """Those that have been `heard` and not yet acted on."""

    def __init__(self) -> None:
        self.heard: list[int] = []

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """In here a signal waits for `act`, unless it comes a second time."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = {signal.SIGINT, signal.SIGTERM, *_schedulers} if is_main else ()
        with _handling(dict.fromkeys(numbers, self._hear)):
            yield
        self.act()

    def act(self) -> None:
        while self.heard:
            _act_on(self.heard.pop(0))

    def _hear(self, number: int, frame: object) -> None:
        if number in self.heard:
            _act_on(number)
        else:
            self.heard.append(number)


@contextmanager
def under_submitit() -> Iterator[None]:
    """Its handlers stay in charge, and come after the save. They requeue on SIGUSR2, and go on after SIGTERM.

    SLURM begins a pre-emption with SIGTERM. A job that stopped there would never ask to be requeued.
    """
    from submitit import JobEnvironment

    warning = JobEnvironment._usr_sig()
    _schedulers.update({signal.SIGTERM: signal.getsignal(signal.SIGTERM)})
    _schedulers.update({warning: partial(_requeue, signal.getsignal(warning))})
    try:
        with _handling(_schedulers):
            yield
    finally:
        _schedulers.clear()


def _requeue(handler: Any, number: int, frame: object) -> None:
    from submitit.core.utils import UncompletedJobError

    try:
        handler(number, frame)
    except SystemExit as leaving:  # A job's own `sys.exit` counts as a failure.
        raise Stopped(number, status=leaving.code) from None
    except UncompletedJobError as error:
        raise InputError(
            "It met its time limit, and may not be requeued again. The same command carries on from its checkpoint. "
            "Raise hydra.launcher.timeout_min or, on SLURM, hydra.launcher.max_num_timeout."
        ) from error


def _act_on(number: int) -> None:
    if number not in _schedulers:
        raise Stopped(number)
    _schedulers[number](number, None)


@contextmanager
def _handling(handlers: dict[int, Any]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
