"""The source code that a `_target_` of the user's depends on."""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

_VERSIONED = ("regrow", "torch", "lightning", *sys.stdlib_module_names)


def sources_of(target: Any) -> list[str]:
    """In hex: the files that define it and its bases, then the user's other modules that those import at any depth.

    Imports are read from the text, so those inside functions count too. An installed package counts as a whole if it
    defines the target, and otherwise not at all.
    """
    names = [getattr(kind, "__module__", None) or "builtins" for kind in getattr(target, "__mro__", [target])]
    files = [(name, getattr(sys.modules.get(name), "__file__", None)) for name in names if _is_foreign(name)]
    defining = [(name, Path(file)) for name, file in files if file]
    found, waiting = dict(defining), list(defining)
    while waiting:
        for name, path in _dependencies(*waiting.pop()):
            if name not in found:
                found[name] = path
                waiting += [] if _is_installed(path) else [(name, path)]
    imported = [found[name] for name in sorted(found.keys() - dict(defining).keys())]
    return [_text(path).hex() for path in (*(path for _, path in defining), *imported)]


def forget_sources() -> None:
    """Files are read once in a command, since its later jobs still run the code that was imported at first."""
    _text.cache_clear()
    _dependencies.cache_clear()


@cache
def _text(path: Path) -> bytes:
    return path.read_bytes()


@cache
def _dependencies(name: str, path: Path) -> list[tuple[str, Path]]:
    if _is_installed(path):
        roots = map(Path, getattr(sys.modules[name.partition(".")[0]], "__path__", []))
        return [(str(file.relative_to(root.parent)), file) for root in roots for file in root.rglob("*.py")]
    imports = (
        _imports(path, name if path.stem == "__init__" else name.rpartition(".")[0]) if path.suffix == ".py" else []
    )
    return [module for imported in {name, *imports} if _is_foreign(imported) for module in _own_modules(imported)]


def _imports(path: Path, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(_text(path))
    except SyntaxError:  # It has not been imported yet. If it ever is, Python names the line.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _own_modules(dotted: str) -> Iterator[tuple[str, Path]]:
    """Each module along a dotted name, unless it is installed. None of them is imported."""
    name, *rest = dotted.split(".")
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
    while spec and not (spec.origin and _is_installed(Path(spec.origin))):
        if spec.has_location and spec.origin:
            yield name, Path(spec.origin)
        if not (rest and spec.submodule_search_locations):
            return
        name = f"{name}.{rest[0]}"
        spec = PathFinder.find_spec(rest.pop(0), list(spec.submodule_search_locations))


def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] not in _VERSIONED


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
