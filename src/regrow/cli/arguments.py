"""What the commands share: reading paths from the command line, and ending without a traceback."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from regrow.errors import InputError, Stopped
from regrow.jobs.experiments import quoted

_PATH_KEYS = ("data_dir", "results_dir", "output_dir")


def with_literal_paths(arguments: list[str]) -> list[str]:
    """Hydra's grammar would reject or split a path with `~`, commas, brackets or accents."""
    literal = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key in _PATH_KEYS and value not in ("", "null"):
            path = value[1:-1] if value[0] == value[-1] and value[0] in "'\"" else value
            if "${" in path:
                raise InputError(
                    f"{key} holds '${{', which Hydra would read as a reference. Use another folder."
                )
            argument = f"{key}={quoted(Path(path).expanduser().absolute())}"
        literal.append(argument)
    return literal


@contextmanager
def command() -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        raise Stopped(number)

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
    try:
        sys.argv[1:] = with_literal_paths(sys.argv[1:])
        yield
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None
    except Stopped:
        print("\nStopped. The same command carries on from the last checkpoint.", file=sys.stderr)
        raise
