"""Reads rows that are held in Python, as `Trainer(data=...)` and registered sources give them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from maxtrn.config.schema import DataConfig
from maxtrn.data.formats.records import (
    Cell,
    ColumnName,
    Piece,
    Row,
    as_row,
    mask_columns,
    require_column,
    row_document,
)
from maxtrn.errors import InputError

# A table (a DataFrame, a Hugging Face dataset, an Arrow table or a dict of columns), or any iterable of rows. Tables
# are known by their attributes, so that none of their libraries has to be imported.
Dataset = Any


def read_documents(dataset: Dataset, name: str, config: DataConfig) -> Iterator[Piece]:
    """Yields a document for each row. `name` stands for the dataset in messages."""
    names = _column_names(dataset, name)
    if names is None:
        for index, row in enumerate(_values(dataset)):
            yield from row_document(row, config, f"{name}, row {index}")
        return
    column = require_column(names, config.text_field, name)
    if isinstance(dataset[column], str):
        raise InputError(f"{name} is a single row. Pass a list of rows.")
    columns = [column, *mask_columns(names, config)]
    for index, values in enumerate(zip(*(_values(dataset[one]) for one in columns), strict=False)):
        yield from row_document(dict(zip(columns, values, strict=True)), config, f"{name}, row {index}")


def read_rows(dataset: Dataset, name: str) -> Iterator[Row]:
    """Returns the rows with all their columns."""
    names = _column_names(dataset, name)
    if names is None:
        return (as_row(row, f"{name}, row {index}") for index, row in enumerate(_values(dataset)))
    columns = [dataset[column] for column in names]
    if len(set(map(len, columns))) > 1 or any(isinstance(column, str) for column in columns):
        raise InputError(f"{name} is a single row, or its columns differ in length. Pass a list of rows.")
    rows = zip(*map(_values, columns), strict=True)
    return (Row(tuple(names), values, f"{name}, row {index}") for index, values in enumerate(rows))


def _column_names(dataset: Dataset, name: str) -> Collection[ColumnName] | None:
    """Returns the names of a table's columns, or None for a dataset that is read a row at a time."""
    if isinstance(dataset, Mapping):
        names: Collection[ColumnName] | None = dataset
    else:
        names = getattr(dataset, "column_names", getattr(dataset, "columns", None))
    if names is None or not hasattr(dataset, "__len__"):
        return None
    if isinstance(names, Mapping) and "train" in names:
        raise InputError(f"{name} has several splits. Pass one, as in dataset['train'].")
    return names


def _values(column: Iterable[Cell]) -> Iterator[Cell]:
    """Returns plain Python values, with None for each of pandas's several kinds of missing value."""
    if hasattr(column, "isna"):
        return (None if is_missing else value for value, is_missing in zip(column, column.isna(), strict=True))
    return (value.as_py() if hasattr(value, "as_py") else value for value in column)
