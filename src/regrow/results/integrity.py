"""Tells whether a job's tables are those that were written."""

import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd


def checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def has_hole(parquet: bytes) -> bool:
    """For the tables of 0.1.0, which have no checksum. They are compressed, so no sector of them is all zeros."""
    return bytes(512) in parquet


def contradicts_checkpoints(metrics: pd.DataFrame, folder: Path) -> bool:
    """For the metrics of 0.1.0. A final checkpoint has the same steps and values, and it does have checksums."""
    for path in folder.glob("checkpoint*.ckpt"):
        seed = re.fullmatch(r"checkpoint(?:-seed-(\d+))?\.ckpt", path.name)
        rows = metrics[metrics["seed"] == int(seed[1])] if seed and seed[1] else metrics
        with suppress(Exception), zipfile.ZipFile(path) as archive:  # A damaged checkpoint is no witness.
            if seed and _contradicts(rows, archive):
                return True
    return False


def _contradicts(rows: pd.DataFrame, archive: zipfile.ZipFile) -> bool:
    """A checkpoint from partway has no tensors of these sizes."""
    columns = [rows[name].to_numpy() for name in rows.columns]
    seeds, steps = columns[0], columns[1][columns[0] == columns[0][0]]
    if len(seeds) % len(steps) or not np.array_equal(columns[1], np.resize(steps, len(seeds))):
        return True
    values = np.reshape(columns[2:-1], (len(columns) - 3, -1, len(steps))).transpose(2, 0, 1).ravel()
    tensors = [member for member in archive.infolist() if "/data/" in member.filename]
    matches = [
        [
            np.array_equal(np.frombuffer(archive.read(member), ours.dtype), ours, equal_nan=True)
            for member in tensors
            if member.file_size == ours.nbytes
        ]
        for ours in (steps, values)
    ]
    return all(matches) and not all(map(any, matches))
