"""Column lookup by name, and the transfer of a query's columns into NumPy arrays."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fairenvs.core.errors import InputError
from fairenvs.readers.categorical import Labels, get_natural_sort_key, map_codes, normalize_column_name
from fairenvs.readers.cell_parsers import Field

_MAX_SPELLINGS_PER_NAME = 4  # bounds the distinct cells that are collected before they are normalized

Names = str | Iterable[str] | None
Columns = dict[str, Any]  # each value is an array of numbers, or Labels


def list_names(names: Names) -> list[str]:
    """Return the distinct names in an option that takes none, one or several."""
    if names is None:
        return []
    values = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return list(dict.fromkeys(map(str, values)))


def match_columns(name: str, header: Sequence[str]) -> list[int]:
    """Return the indices of the columns named `name` or, if there is none, of those that differ in case and spacing."""
    key = normalize_column_name(name)
    exact_matches = [index for index, column in enumerate(header) if column == name]
    return exact_matches or [index for index, column in enumerate(header) if normalize_column_name(column) == key]


def require_columns(name: str, header: Sequence[str], file: object) -> list[int]:
    """Return `match_columns(name, header)`, or raise an `InputError` that lists the columns of `file`."""
    if indices := match_columns(name, header):
        return indices
    names = [column for column in header if column]
    hint = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, names, n=1))
    listing = ", ".join(f"{column!r:.60}" for column in names[:100]) + ", ..." * (len(names) > 100)
    raise InputError(f"{file} has no column {name!r}.{hint} Its columns are {listing}.")


def collect_columns(batches: Iterable[pa.RecordBatch], label_fields: Mapping[str, Field]) -> Columns | None:
    """Concatenate a stream of rows into arrays, storing each distinct name once.

    Args:
        batches: The rows. A column `is_valid`, if there is one, says whether each is valid.
        label_fields: The columns to return as `Labels`.

    Returns:
        The other columns by name, or None if a row is invalid. Empty if there is no row.
    """
    chunks: dict[str, list[Any]] = {}
    codes_by_text: dict[str, dict[str | None, int]] = {name: {} for name in label_fields}
    for batch in batches:
        for name in batch.schema.names:
            if name == "is_valid":
                if batch[name].false_count:
                    return None
                continue
            if name in label_fields:
                chunk = _encode_texts(batch[name], codes_by_text[name])
                _validate_label_count(len(codes_by_text[name]) // _MAX_SPELLINGS_PER_NAME, label_fields[name])
            else:
                chunk = np.from_dlpack(batch[name]).copy()  # a view would keep the batch's text in memory
            chunks.setdefault(name, []).append(chunk)
    columns: Columns = {name: np.concatenate(chunks.pop(name)) for name in list(chunks)}
    for name in label_fields.keys() & columns.keys():
        field, texts = label_fields[name], tuple(codes_by_text[name])
        labels = Labels(columns[name], tuple(map(field.normalize, texts)))
        if "" in labels.names:
            return None
        if field.is_sorted or labels.names != texts:
            labels = labels.replace_names(labels.names, get_natural_sort_key if field.is_sorted else None)
        _validate_label_count(len(labels.names), field)
        columns[name] = labels
    return columns


def _encode_texts(texts: Any, codes_by_text: dict[str | None, int]) -> Any:
    encoded = texts if pa.types.is_dictionary(texts.type) else texts.dictionary_encode(null_encoding="encode")
    codes = [codes_by_text.setdefault(text, len(codes_by_text)) for text in encoded.dictionary.to_pylist()]
    indices: Any = np.from_dlpack(encoded.indices)
    return map_codes(np.array(codes, np.min_scalar_type(-len(codes_by_text) or -1)), indices)


def _validate_label_count(count: int, field: Field) -> None:
    if count > field.limit:
        raise InputError(
            f"The column {field.column.name!r} has more than {field.limit:,} different values, which is the limit. "
            "Check that it is the right column; `cut` makes groups from a column of numbers."
        )
