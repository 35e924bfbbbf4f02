"""Converts tables, arrays and database rows to JSON, keeping every row and every label.

Their `str` leaves rows out, and their `list` leaves labels out. A class is known by its package and name,
so none of these libraries is imported.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any


def _keys(labels: Iterable[Any]) -> list[str]:
    """Return a unique key for each label. A join, for example, can give two columns the same name."""
    names = [
        ".".join(str(level) for level in label if level != "") if isinstance(label, tuple) else str(label)
        for label in labels
    ]
    taken, counts = set(names), dict.fromkeys(names, 0)
    keys = []
    for name in names:
        key = name
        counts[name] += 1
        while counts[name] > 1 and (key := f"{name}_{counts[name]}") in taken:
            counts[name] += 1
        taken.add(key)
        keys.append(key)
    return keys


def _records(labels: Iterable[Any], rows: Iterable[Iterable[Any]]) -> list[dict[str, Any]]:
    keys = _keys(labels)
    return [dict(zip(keys, row, strict=True)) for row in rows]


def _row(row: Any) -> Any:
    return _records(row.keys(), [row])[0]


def _only_counts(index: Any) -> bool:
    """Whether a pandas index is the default one, which says nothing that the order of rows does not."""
    return index.name is None and index.dtype.kind == "i" and index.tolist() == list(range(len(index)))


def _pandas_frame(frame: Any) -> Any:
    index = frame.index
    levels = () if _only_counts(index) else range(index.nlevels)
    labels = ["index" if index.names[level] is None else index.names[level] for level in levels]
    columns = [*map(index.get_level_values, levels), *(column for _, column in frame.items())]
    # A column keeps its name if the index has the same one.
    keys = _keys([*frame.columns, *labels])
    width = len(frame.columns)
    return _records([*keys[width:], *keys[:width]], zip(*(each.tolist() for each in columns), strict=True))


def _pandas_series(series: Any) -> Any:
    index = series.index
    if _only_counts(index):
        return series.tolist()
    if index.nlevels == 1 and index.is_unique:
        return _records(index, [series.tolist()])[0]
    return _pandas_frame(series.to_frame("value" if series.name is None else series.name))


def _numpy(array: Any) -> Any:
    dtype = array.dtype
    if dtype.names:
        return list(array) if array.ndim else {name: array[name] for name in dtype.names}
    if dtype.kind in "mM" and dtype.str.endswith("[ns]"):  # `tolist` would give bare integers.
        return array.astype(f"{dtype.kind}8[us]").tolist()
    found = array.tolist()
    return str(found) if type(found) is type(array) else found  # Python has no type for a long double.


def _arrow_table(table: Any) -> Any:
    return _records(table.column_names, zip(*(each.to_pylist() for each in table.columns), strict=True))


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "pandas.DataFrame": _pandas_frame,
    "pandas.Series": _pandas_series,
    "pandas.NAType": lambda _: None,
    "pandas.NaTType": lambda _: None,
    "polars.DataFrame": methodcaller("to_dicts"),
    "polars.LazyFrame": methodcaller("collect"),
    "polars.Series": methodcaller("to_list"),
    "pyarrow.Table": _arrow_table,
    "pyarrow.RecordBatch": _arrow_table,
    "pyarrow.ChunkedArray": methodcaller("to_pylist"),
    "pyarrow.Scalar": methodcaller("as_py"),
    "numpy.ndarray": _numpy,
    "numpy.generic": _numpy,
    "sqlite3.Row": _row,
    "asyncpg.Record": _row,
    "sqlalchemy.Row": lambda row: _records(row._fields, [row])[0],
    "django.QuerySet": list,
}


def converter_for(cls: type) -> Callable[[Any], Any] | None:
    """The function that turns a `cls` into lists and dicts, whose items may need converting in turn."""
    names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next((_CONVERTERS[name] for name in names if name in _CONVERTERS), None)
