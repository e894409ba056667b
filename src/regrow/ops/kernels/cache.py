"""Numba's cache of compiled kernels, which would run whatever bytes it finds."""

import gzip
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile


class CheckedCache(FunctionCache):
    """A kernel is compiled again if its files are damaged, and is not kept if the disk is full."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


class _CheckedFiles(IndexDataCacheFile):
    """Each kernel is stored with its key, in gzip for the checksum. So a damaged index cannot name a wrong one."""

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            stored_key, data = super().load(key)
            return data if stored_key == key else None
        return None

    def _load_index(self) -> Any:
        with suppress(Exception):
            return super()._load_index()
        return {}

    def _save_data(self, name: str, data: Any) -> None:
        with self._open_for_write(self._data_path(name)) as file:
            file.write(gzip.compress(self._dump(data), compresslevel=1))

    def _load_data(self, name: str) -> Any:
        return pickle.loads(gzip.decompress(Path(self._data_path(name)).read_bytes()))
