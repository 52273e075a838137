"""SciPy and CuPy sparse matrices, dressed as the part of an array that the algorithms use."""

import sys
from typing import Any

from .backend import Array, DType, Namespace, namespace


def is_sparse(value: Any) -> bool:
    modules = (sys.modules.get(name) for name in ("scipy.sparse", "cupyx.scipy.sparse"))
    return any(module is not None and module.issparse(value) for module in modules)


class Sparse:
    """A matrix in compressed rows or columns. Products and row blocks come out dense."""

    ndim = 2

    def __init__(self, compressed: Any) -> None:
        self.compressed = compressed
        self.shape: tuple[int, int] = compressed.shape
        self.dtype: DType = compressed.dtype
        self.device = compressed.data.device

    @classmethod
    def of(cls, value: Any) -> "Sparse":
        """Wrap a matrix of any sparse format, with repeated coordinates added up."""
        compressed = value if value.format in ("csr", "csc") else value.tocsr()
        if not compressed.has_canonical_format:
            compressed = compressed.copy()
            compressed.sum_duplicates()
        return cls(compressed)

    def __array_namespace__(self, api_version: str | None = None) -> Namespace:
        return namespace(self.compressed.data)

    @property
    def mT(self) -> "Sparse":
        return Sparse(self.compressed.T)

    def __matmul__(self, dense: Array) -> Array:
        return self.compressed @ dense

    def __getitem__(self, index: tuple[Any, slice, slice]) -> Array:
        _, rows, _ = index
        return self.compressed[rows, :].toarray()

    def with_values(self, values: Array) -> "Sparse":
        """The same pattern with other values, given in the shape of `stored_entries`."""
        a = self.compressed
        return Sparse(type(a)((values[: a.nnz, 0], a.indices, a.indptr), shape=self.shape))


def stored_entries(x: Array) -> Array:
    """A dense matrix with the same nonzero entries as x, for sums and maxima over all of them."""
    if not isinstance(x, Sparse):
        return x
    a = x.compressed
    return a.data[: a.nnz, None] if a.nnz else namespace(x).zeros((1, 1), dtype=x.dtype)
