"""Builds what a config names. A wrong setting is an InputError, and an error in the user's code stays as it is."""

import atexit
import gc
import inspect
import re
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from hydra._internal.utils import _locate
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from regrow.errors import InputError
from regrow.jobs.config import Config
from regrow.results.settings import targets_in, without

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def build(key: str, node: Config, **arguments: Any) -> Any:
    """Instantiates the `_target_` under `key`. `_name_` is a label, and is not passed on."""
    check_arguments(key, node, arguments)
    try:
        node = without(node, ("_name_",))
        return instantiate(node, _convert_=node.get("_convert_", "all"), _partial_=True)(**arguments)
    except (InstantiationException, InputError, TypeError) as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) and error.__cause__ else error
    if isinstance(cause, InputError):
        raise InputError(f"{key}: {cause}") from cause
    if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(cause)):
        for inner_key, inner in targets_in(key, node):  # A constructor with **kwargs has passed it on.
            if unknown[1] in inner and unknown[1] not in parameters_of(locate(inner_key, inner)):
                raise _unknown_key(inner_key, unknown[1]) from cause
    raise cause


def locate(key: str, node: Config) -> Any:
    try:
        return _locate(str(node["_target_"]))  # `get_object` would also log the error.
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        ran = any(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_tb(cause.__traceback__))
        if not (ran or isinstance(cause, SyntaxError)):
            raise InputError(f"{key}: {node['_target_']} is not found. Check its _target_ and PYTHONPATH.") from error
    raise cause


@contextmanager
def importing() -> Iterator[None]:
    """Importing Lightning makes a million objects that never die. The collector would spend seconds on them."""
    first = "lightning" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if first:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Or Triton's bindings report their objects as leaks.
        gc.enable()


def check_keys(config: Config) -> None:
    """That every target of a job exists and takes its arguments. This imports them, but builds none."""
    with importing():
        for key in "data", "pruner", "estimator", "generator", "growth", "callbacks":
            check_arguments(key, config[key])
        check_arguments("task", config["task"], supplied=("seeds", "steps"))


def check_arguments(key: str, node: Config, supplied: Collection[str] = ()) -> None:
    """By the signatures, so that any later TypeError is known to come from a target's own code."""
    for inner_key, inner in targets_in(key, node):
        if inner is node or node.get("_recursive_", True):
            _check_signature(inner_key, inner, supplied if inner is node else ())


def _check_signature(key: str, node: Config, supplied: Collection[str]) -> None:
    if not callable(target := locate(key, node)):
        raise InputError(f"{key}: {node['_target_']} is not a class or a function. Check its _target_.")
    parameters = parameters_of(target)
    given = {name for name in node if not re.fullmatch(r"_\w+_", str(name))}
    if all(each.kind != each.VAR_KEYWORD for each in parameters.values()) and (unknown := given - parameters.keys()):
        raise _unknown_key(key, min(unknown))
    needed = {name for name, each in parameters.items() if each.kind in _NAMED and each.default is each.empty}
    if (absent := needed - given - set(supplied)) and not (node.get("_partial_") or "_args_" in node):
        raise InputError(f"{node['_target_']} needs {min(absent)}. Add +{key}.{min(absent)}=VALUE.")


def parameters_of(target: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(target).parameters)
    except ValueError:  # Some functions that are written in C have no signature.
        return {"arguments": inspect.Parameter("arguments", inspect.Parameter.VAR_KEYWORD)}


def _unknown_key(key: str, name: str) -> InputError:
    return InputError(f"Unknown key {key}.{name}. Remove it; `--cfg job` lists the keys.")
