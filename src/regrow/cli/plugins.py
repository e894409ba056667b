"""What the `regrow` command adds to Hydra."""

from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin

from hydra_plugins.regrow_sweeper import RegrowSweeper

CONF = "pkg://regrow.conf"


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


def register() -> None:
    for plugin in RegrowSweeper, _OurGroups:
        Plugins.instance().register(plugin)
    SourcesRegistry.instance().types["file"] = FileConfigSource
