"""What the commands share: reading paths from the command line, and ending without a traceback."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from regrow import machine
from regrow.errors import InputError, Stopped, one_line_warnings
from regrow.jobs.config import results_folder
from regrow.jobs.experiments import quoted
from regrow.results.folders import writable

_PATH_KEYS = ("data_dir", "results_dir", "output_dir", "hydra.run.dir", "hydra.sweep.dir")


def with_literal_paths(arguments: list[str]) -> list[str]:
    """Hydra's grammar would reject or split a path with `~`, commas, brackets or accents. A resolver still works."""
    literal = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key in _PATH_KEYS and value not in ("", "null"):
            path = _unquoted(value)
            if key == "hydra.run.dir" and "${" not in path:
                writable(results_folder(path), key)  # Hydra makes it before any code of ours could refuse.
            argument = f"{key}={quoted(os.path.expanduser(path) if '${' in path else results_folder(path))}"  # noqa: PTH111
        literal.append(argument)
    return literal


def settings(
    program: str,
    description: str | None,
    keys: str,
    parsed: Collection[str] | None = None,
    verbatim: Collection[str] = (),
) -> dict[str, Any]:
    """The command line's KEY=VALUE pairs, in Hydra's grammar. `a,b` is a list, as `[a,b]` is.

    If `parsed` is given, the other keys keep their text, to be passed on. The values of `verbatim` are always text.
    """
    parser = argparse.ArgumentParser(
        program, description=description, epilog=keys, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    arguments = [argument.partition("=") for argument in parser.parse_args().settings]
    values: dict[str, Any] = {key: _unquoted(text) for key, _, text in arguments if key in verbatim}
    try:
        overrides = OverridesParser.create().parse_overrides(
            ["".join(each) for each in arguments if each[0] not in values]
        )
    except HydraException as error:
        raise InputError(f"{str(error).splitlines()[0]}. Arguments have the form KEY=VALUE.") from error
    for each in overrides:
        if parsed is not None and each.key_or_group not in parsed:
            values[each.get_key_element()] = str(each.input_line).partition("=")[2]
        else:
            values[each.key_or_group] = list(each.sweep_iterator()) if each.is_sweep_override() else each.value()
    return values | {
        key: _resolved(key, values[key]) for key in _PATH_KEYS if key in (parsed or values) and key in values
    }


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def _resolved(key: str, path: object) -> object:
    setup_globals()
    try:
        return OmegaConf.create({key: path})[key]
    except OmegaConfBaseException as error:
        raise InputError(f"{key}: {str(error).splitlines()[0].rstrip('.')}. Check the path.") from error


@contextmanager
def command() -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        raise Stopped(number)

    machine.share_cores()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
    try:
        sys.argv[1:] = with_literal_paths(sys.argv[1:])
        with one_line_warnings(), _optuna_reports():
            yield
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None
    except Stopped:
        print("\nStopped. The same command carries on from the last checkpoint.", file=sys.stderr)
        raise


@contextmanager
def _optuna_reports() -> Iterator[None]:
    """Hydra's own logging is off, but Optuna reports its best trial by it."""
    optuna, handler = logging.getLogger("hydra_plugins.hydra_optuna_sweeper"), logging.StreamHandler(sys.stdout)
    optuna.setLevel(logging.INFO)
    optuna.addHandler(handler)
    try:
        yield
    finally:
        optuna.removeHandler(handler)
