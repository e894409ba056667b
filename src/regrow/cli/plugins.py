"""What the `regrow` command adds to Hydra."""

import pickle
from pathlib import Path

from hydra._internal.core_plugins import file_config_source, importlib_resources_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin

from hydra_plugins.regrow_sweeper import RegrowSweeper

CONF = "pkg://regrow.conf"
_parsed: dict[tuple[str, str], bytes] = {}


class _OurGroups(SearchPathPlugin):
    """Keeps them within reach of a primary config that `--config-path` names."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if all(element.path != CONF for element in search_path.get_path()):
            search_path.append("regrow", CONF)


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own misses a `# @package` line after a byte order mark. Its registry wants the same class name."""

    def load_config(self, config_path: str) -> ConfigResult:
        result, path = super().load_config(config_path), Path(self.path, self._normalize_file_name(config_path))
        result.header = self._get_header_dict(path.read_text(encoding="utf-8-sig"))
        return result


class ImportlibResourcesConfigSource(importlib_resources_config_source.ImportlibResourcesConfigSource):
    """Parses each of our files and Hydra's once. A sweep composes every job twice, and would spend its time on that."""

    def load_config(self, config_path: str) -> ConfigResult:
        if self.path not in ("regrow.conf", "hydra.conf"):
            return super().load_config(config_path)
        if (key := (f"{self.provider} {self.path}", config_path)) not in _parsed:
            _parsed[key] = pickle.dumps(super().load_config(config_path))
        return pickle.loads(_parsed[key])


def register() -> None:
    for plugin in RegrowSweeper, _OurGroups:
        Plugins.instance().register(plugin)
    SourcesRegistry.instance().types.update(file=FileConfigSource, pkg=ImportlibResourcesConfigSource)
