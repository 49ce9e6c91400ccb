"""Data frames: their values as a matrix, and their column names.

The names are an attribute, `columns`, of a problem and of its fitted parameters. They are never
part of a compiled program, and pandas is never imported here.
"""

import copy
import sys
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from jaxvr import checks, narrowing, staging

Columns = tuple | None
T = TypeVar("T")

_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")


def is_frame(x: Any) -> bool:
    return "pandas" in sys.modules and isinstance(x, sys.modules["pandas"].DataFrame)


def labels(X: Any) -> Columns:
    """The column names of a frame, or of one row of it. Other input has none."""
    if "pandas" in sys.modules and isinstance(X, sys.modules["pandas"].Series):
        return tuple(X.index)
    return tuple(X.columns) if is_frame(X) else None


def columns_of(holder: Any) -> Columns:
    """The names that a problem or its parameters keep."""
    return vars(holder).get("columns") if hasattr(holder, "__dict__") else None


def with_columns(holder: T, columns: Columns) -> T:
    """A problem or its parameters, keeping these names."""
    if columns is None:
        return holder
    named = copy.copy(holder)
    vars(named)["columns"] = columns
    return named


def name_result(result: T, problem: Any) -> T:
    """The result, whose parameters keep the problem's column names."""
    named = copy.copy(result)
    vars(named)["params"] = with_columns(vars(result)["params"], columns_of(problem))
    return named


def positions(name: str, given: Columns, fitted: Columns) -> np.ndarray | None:
    """Where each given column is among the fitted ones, or None if nothing needs reordering."""
    if given is None or fitted is None or given == fitted:
        return None
    place, present = {label: i for i, label in enumerate(fitted)}, set(given)
    missing = [label for label in fitted if label not in present]
    unknown = [label for label in given if label not in place]
    if missing or unknown:
        faults = [f"lacks {show(missing)}"] * bool(missing)
        faults += [f"has the unknown {show(unknown)}"] * bool(unknown)
        raise ValueError(
            f"{name} must have the columns that were fitted, but it {' and '.join(faults)}. "
            "To match columns by position, use .to_numpy()."
        )
    if not len(place) == len(fitted) == len(given):
        raise ValueError(f"{name} must have its columns in the fitted order, since names repeat")
    return np.array([place[label] for label in given])


def require_numbers(name: str, frame: Any) -> None:
    """Refuse columns whose values are not quantities, even if they look like integers."""
    types = sys.modules["pandas"].api.types
    categories, others = [], []
    for i, (label, dtype) in enumerate(frame.dtypes.items()):
        if dtype.kind in "cmM":
            others.append(label)
        elif dtype.kind not in "biuf" or dtype.name == "category":
            column = frame.iloc[:, i]
            if dtype.name == "category" or (
                types.infer_dtype(column) not in _NUMBERS
                and not all(map(types.is_number, column.dropna()))
            ):
                categories.append(label)
    if categories:
        raise ValueError(
            f"{name} has categories or strings in {show(categories)}. Give each value a column "
            f"of its own with pd.get_dummies({name}, columns={categories!r}, drop_first=True)."
        )
    if others:
        raise ValueError(
            f"{name} must hold real numbers in {show(others)}. For times, subtract an "
            "origin and use .dt.total_seconds()."
        )


def require_preserved(
    name: str, given: Any, array: Any, dtype: Any, weights: Any, share: float
) -> None:
    """`narrowing.require_preserved` for the array made from `given`, which may be a frame."""
    if is_frame(given) and array.dtype.kind == "f":
        _require_integers_preserved(name, given, weights, share)
    columns = labels(given) if is_frame(given) else None
    narrowing.require_preserved(name, array, dtype, weights, share, columns)


def _require_integers_preserved(name: str, frame: Any, weights: Any, share: float) -> None:
    """Check the 64-bit integers, which lose digits as soon as they join columns of floats."""
    for i, (label, dtype) in enumerate(frame.dtypes.items()):
        if dtype.kind in "iu" and _numpy_dtype(dtype).itemsize == 8:
            column = frame.iloc[:, i]
            if _is_sparse(dtype) and dtype.fill_value == 0 and column.array.density < 1:
                continue
            counts = np.asarray(column.notna())
            if weights is not None and not staging.is_traced(weights):
                counts = counts & (weights != 0)
            values = (column if counts.all() else column[counts]).to_numpy(_numpy_dtype(dtype))
            narrowing.require_preserved(name, values, np.float64, None, share, [label])


def as_matrix(name: str, frame: Any) -> Any:
    """The frame's values: a scipy matrix if any column is sparse, and else an array."""
    require_numbers(name, frame)
    dtypes = set(frame.dtypes)
    dtype = np.result_type(*map(_numpy_dtype, dtypes)) if dtypes else np.dtype(float)
    if any(map(_is_sparse, dtypes)):
        return _as_sparse(name, frame, np.dtype(np.float32 if dtype.char in "ef" else float))
    if all(isinstance(kind, np.dtype) and kind.kind != "O" for kind in dtypes):
        return frame.to_numpy(dtype)
    return checks.as_array(name, frame)


def _as_sparse(name: str, frame: Any, dtype: np.dtype) -> scipy.sparse.csc_array:
    n, isna = len(frame), sys.modules["pandas"].isna
    gaps = [_is_sparse(kind) and isna(kind.fill_value) for kind in frame.dtypes]
    zeros = [
        _is_sparse(kind) and not gap and kind.fill_value == 0
        for kind, gap in zip(frame.dtypes, gaps, strict=True)
    ]
    full = frame.shape[1] - sum(gaps) - sum(zeros)
    checks.require_memory(f"{name}, of which {full:,} columns are not mostly 0,", 32 * n * full)

    rows, values, complete = [], [], np.arange(n)
    for (_, column), gap, zero in zip(frame.items(), gaps, zeros, strict=True):
        if gap or zero:
            stored, entries = column.array.sp_index.indices, column.array.sp_values
        else:
            entries = checks.as_array(name, column)
            stored = np.flatnonzero(entries)
            entries = entries[stored]
        if gap:  # One NaN marks a row as well as many do, and keeps the matrix sparse.
            lacking = np.setdiff1d(complete, stored, assume_unique=True)
            complete = np.setdiff1d(complete, lacking, assume_unique=True)
            stored, entries = np.r_[stored, lacking], np.r_[entries, np.full(len(lacking), np.nan)]
        rows.append(stored)
        values.append(entries.astype(dtype))
    starts = np.cumsum([0, *map(len, rows)])
    return scipy.sparse.csc_array(
        (np.concatenate(values), np.concatenate(rows), starts), frame.shape
    )


def _is_sparse(dtype: Any) -> bool:
    return isinstance(dtype, sys.modules["pandas"].SparseDtype)


def _numpy_dtype(dtype: Any) -> np.dtype:
    dtype = dtype.subtype if _is_sparse(dtype) else getattr(dtype, "numpy_dtype", dtype)
    return dtype if isinstance(dtype, np.dtype) and dtype.kind != "O" else np.dtype(float)


def show(labels: list, noun: str = "column") -> str:
    shown = [repr(label) for label in labels[:5]] + ["…"] * (len(labels) > 5)
    return f"{noun}{'s' * (len(labels) > 1)} {', '.join(shown)}"
