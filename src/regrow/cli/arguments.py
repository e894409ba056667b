"""What the commands share: reading paths from the command line, and ending without a traceback."""

import argparse
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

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
                raise InputError(f"{key} holds '${{', which Hydra would read as a reference. Use another folder.")
            argument = f"{key}={quoted(Path(path).expanduser().absolute())}"
        literal.append(argument)
    return literal


def settings(program: str, description: str | None, keys: str, parsed: Collection[str] | None = None) -> dict[str, Any]:
    """The command line's KEY=VALUE pairs, in Hydra's grammar. `a,b` is a list, as `[a,b]` is.

    If `parsed` is given, the other keys keep their text, to be passed on.
    """
    parser = argparse.ArgumentParser(
        program, description=description, epilog=keys, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    try:
        overrides = OverridesParser.create().parse_overrides(parser.parse_args().settings)
    except HydraException as error:
        raise InputError(f"{str(error).splitlines()[0]}. Arguments have the form KEY=VALUE.") from error
    values: dict[str, Any] = {}
    for each in overrides:
        if parsed is not None and each.key_or_group not in parsed:
            values[each.get_key_element()] = str(each.input_line).partition("=")[2]
        else:
            values[each.key_or_group] = list(each.sweep_iterator()) if each.is_sweep_override() else each.value()
    return values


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
