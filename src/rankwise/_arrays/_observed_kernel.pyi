from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

ROW_MULTIPLE: int

def group(
    rows: _Array, cols: _Array, values: _Array, starts: _Array, new_cols: _Array, new_values: _Array
) -> None: ...
def products(u: _Array, v: _Array, rows: _Array, cols: _Array, out: _Array) -> None: ...
def gather_sums(
    starts: _Array, cols: _Array, v: _Array, out: _Array, first: int, last: int
) -> None: ...
def solve(
    starts: _Array,
    cols: _Array,
    values: _Array,
    v: _Array,
    ridge: _Array,
    jitter: float,
    out: _Array,
    first: int,
    last: int,
) -> None: ...
