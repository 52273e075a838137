from .backend import Array

def gather(
    starts: Array, columns: Array, values: Array, dense: Array, out: Array, first: int, last: int
) -> None: ...
def scatter(
    starts: Array, rows: Array, values: Array, dense: Array, out: Array, first: int, last: int
) -> None: ...
