"""What pandas data frames need beyond `numpy.asarray`."""

import sys
from typing import Any

import numpy as np

from .backend import Array


def is_data_frame(value: Any) -> bool:
    return hasattr(value, "select_dtypes")


def text_columns(frame: Any, name: str) -> str:
    """The columns of a data frame that hold something else, each with an example."""
    found = []
    for label, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        cells = column.dropna().astype(object)
        others = cells[sys.modules["pandas"].to_numeric(cells, errors="coerce").isna()]
        found += [f"column {label!r} holds {str(cell)[:40]!r}" for cell in others.iloc[:1]]
    more = f", and {len(found) - 3} more are no numbers" if len(found) > 3 else ""
    return f"{', '.join(found[:3])}{more}. Convert or drop them: {name}.select_dtypes('number')"


def fitted_columns(frame: Any, shape: tuple[int, int]) -> Any:
    """All columns, or else those of numbers, labelled by position: their own labels may repeat."""
    fitted = frame.set_axis(range(frame.shape[1]), axis=1)
    if fitted.shape != shape:
        fitted = fitted.select_dtypes("number")
    if fitted.shape != shape:
        raise ValueError(f"the numbers of x have shape {fitted.shape}, but the fit has {shape}")
    return fitted


def filled_frame(frame: Any, fitted: Any, values: Array) -> Any:
    """A copy of the frame, in which each of its `fitted_columns` with holes takes these values."""
    filled = frame.copy()
    for (position, column), new in zip(fitted.items(), values.T, strict=True):
        if 0 < column.count() < len(column):
            if column.dtype.kind in "iu" and np.max(np.abs(new)) >= 2**53:
                raise ValueError(
                    f"column {frame.columns[position]!r} holds integers that a float would "
                    "round; leave it out of the fit and of x"
                )
            filled.isetitem(position, new)
            if column.dtype.kind == "f":
                filled.isetitem(position, filled.iloc[:, position].astype(column.dtype))
    return filled
