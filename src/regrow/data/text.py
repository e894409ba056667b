"""Running text and labelled sentences, as batches for a Hugging Face model."""

import csv
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from regrow.errors import InputError
from regrow.ops import random

Batch = dict[str, Tensor]

_TOKENS_A_BATCH, _ROWS_A_BATCH = 1024, 32
_SEPARATORS = "A .csv file has commas between its fields, and a .tsv file tabs."
_CHARACTERS_A_TOKEN = 200
"""Of a long text only this many are tokenised, for each token that is wanted."""


def is_labelled(path: Path) -> bool:
    if path.suffix.lower() == ".json":
        raise InputError(f"{path} is neither running text nor a table. With a record on each line, name it .jsonl.")
    return path.suffix.lower() in (".tsv", ".csv", ".jsonl")


def text_batches(path: Path, tokenizer: Any, count: int, length: int, seed: int = 0) -> list[Batch]:
    """`count` evenly spaced sequences of `length` tokens. A `seed` other than 0 shifts them."""
    text, enough = _read(path).strip("\n"), _CHARACTERS_A_TOKEN * length
    gap = len(text) // count
    pieces = [text[place * gap : place * gap + enough] for place in range(count)] if gap > enough else [text]
    tokenised = tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
    tokens = torch.tensor([token for piece in tokenised for token in piece])
    if len(tokens) < count * length:
        raise InputError(
            f"{path} has {len(tokens):,} tokens, too few for {count} sequences of {length}. "
            "Lower task.length, or the sequences: `steps` to calibrate on, and task.test_size to score on."
        )
    gap = len(tokens) // length // count * length
    shift = int((gap - length) * (seed * (5**0.5 - 1) / 2 % 1))
    sequences = tokens[shift:].unfold(0, length, gap)[:count]
    return [{"input_ids": part.clone()} for part in sequences.split(max(1, _TOKENS_A_BATCH // length))]


def labelled_batches(
    path: Path,
    tokenizer: Any,
    count: int | None,
    length: int,
    classes: Mapping[str, int] | None = None,
    columns: Sequence[str] | None = None,
    seed: int = 0,
) -> list[Batch]:
    """Up to `count` random rows, cut to `length` tokens, in order of length so that there is little padding.

    With `classes`, which has each one's number by its name, they have "labels", from the column "label".
    """
    table = _table(path)
    columns = _text_columns(path, table, columns)
    labels = None if classes is None else _labels(path, table, classes)
    rows = random.permutation(random.keys([seed], "calibration"), len(table))[0, :count].tolist()
    encoded = tokenizer(*(table[column].iloc[rows].tolist() for column in columns), truncation=True, max_length=length)
    batches, lengths = [], torch.tensor([len(tokens) for tokens in encoded["input_ids"]])
    for part in lengths.argsort(stable=True).split(_ROWS_A_BATCH if tokenizer.pad_token else 1):
        batch = {key: [values[place] for place in part] for key, values in encoded.items()}
        batch = tokenizer.pad(batch) if tokenizer.pad_token else batch
        batches.append({key: torch.tensor(values) for key, values in batch.items()})
        batches[-1] |= {} if labels is None else {"labels": labels[rows][part]}
    return batches


def content(path: Path) -> Tensor:
    """Its bytes, whatever its line ends."""
    return torch.frombuffer(bytearray(_read(path).strip("\n").encode()), dtype=torch.uint8)


def _read(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}).") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.")
    return text


def _table(path: Path) -> pd.DataFrame:
    lines = io.StringIO(_read(path).strip("\n"))
    try:
        if path.suffix.lower() == ".jsonl":
            table = pd.read_json(lines, lines=True, dtype=False)
        else:  # Tab-separated text, as GLUE's is, has no quoting.
            form = {"sep": "\t", "quoting": csv.QUOTE_NONE} if path.suffix.lower() == ".tsv" else {}
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
                table = pd.read_csv(lines, dtype=str, keep_default_na=False, index_col=False, **form)
    except (ValueError, TypeError, pd.errors.ParserWarning) as error:
        raise InputError(f"{path} cannot be read as a table: {str(error).strip()}. {_SEPARATORS}") from error
    if table.empty:
        raise InputError(f"{path} has no rows. It needs a header, and then a text and a label on each line.")
    return table.rename(columns=lambda name: "label" if (own := str(name).strip()).lower() == "label" else own)


def _text_columns(path: Path, table: pd.DataFrame, given: Sequence[str] | None) -> list[str]:
    others = [name for name in table.columns if name not in ("label", "idx", "id", "index")]
    columns = others if given is None else [given] if isinstance(given, str) else list(given)
    if not (set(columns) <= set(table.columns) and 1 <= len(columns) <= 1 + (given is not None)):
        raise InputError(
            f"{path} has the columns {', '.join(table.columns)}. Name that of the text, or the two of a pair, "
            "as in task.columns=[NAME]."
        )
    for column in columns:
        if (wrong := table[column].map(lambda text: not isinstance(text, str))).any():
            raise InputError(f"Row {wrong.argmax() + 1} of {path} has no text in the column {column}.")
    return columns


def _labels(path: Path, table: pd.DataFrame, classes: Mapping[str, int]) -> Tensor:
    if "label" not in table:
        raise InputError(f"{path} has no column named label, but {', '.join(table.columns)}.")
    known = {str(number): number for number in classes.values()} | {name.lower(): n for name, n in classes.items()}
    labels = table["label"].map(lambda label: known.get(str(label).strip().lower().removesuffix(".0"), -1))
    if (wrong := labels < 0).any():
        raise InputError(
            f"Row {wrong.argmax() + 1} of {path} has the label {table['label'].iloc[wrong.argmax()]!r}. "
            f"The model's are {', '.join(classes)}, or their numbers from 0."
        )
    return torch.tensor(labels.tolist())
