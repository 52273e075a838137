"""SciPy and CuPy sparse matrices, dressed as the part of an array that the algorithms use."""

import operator
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any

import numpy as np

from . import _sparse_kernel
from .backend import Array, namespace, uses_kernel
from .stand_in import StandIn
from .threads import beside_kernels, even_ranges, in_parallel, thread_count


def is_sparse(value: Any) -> bool:
    modules = (sys.modules.get(name) for name in ("scipy.sparse", "cupyx.scipy.sparse"))
    return any(module is not None and module.issparse(value) for module in modules)


class Sparse(StandIn):
    """A matrix in compressed rows or columns. Products and row blocks come out dense."""

    def __init__(self, compressed: Any) -> None:
        super().__init__(compressed.shape, compressed.dtype, compressed.data)
        self.compressed = compressed

    @classmethod
    def of(cls, value: Any) -> "Sparse":
        """Wrap a matrix of any sparse format, with repeated coordinates added up."""
        compressed = value if value.format in ("csr", "csc") else value.tocsr()
        if not compressed.has_canonical_format:
            compressed = compressed.copy()
            compressed.sum_duplicates()
        return cls(compressed)

    @property
    def mT(self) -> "Sparse":
        return Sparse(self.compressed.T)

    def __matmul__(self, dense: Array) -> Array:
        a = self.compressed
        if dense.shape[1] == 0:  # cuSPARSE promises nothing for an empty operand
            return namespace(dense).zeros((self.shape[0], 0), dtype=dense.dtype)
        if uses_kernel(dense) and a.dtype == dense.dtype and a.dtype.kind == "f":
            return _kernel_product(a, np.ascontiguousarray(dense))
        return a @ dense

    def __getitem__(self, index: tuple[Any, slice, slice]) -> Array:
        _, rows, _ = index
        return self.compressed[rows, :].toarray()

    def gram(self) -> Array:
        """x^H x, dense."""
        return (self.compressed.conj().T @ self.compressed).toarray()

    def with_values(self, values: Array) -> "Sparse":
        """The same pattern with other values, given in the shape of `stored_entries`."""
        a = self.compressed
        return Sparse(type(a)((values[: a.nnz, 0], a.indices, a.indptr), shape=self.shape))

    def rescaled(self, rows: Array, columns: Array) -> "Sparse":
        """Each row and column multiplied by its factor."""
        a, xp = self.compressed, namespace(rows)
        major, minor = (rows, columns) if a.format == "csr" else (columns, rows)
        lines = xp.searchsorted(a.indptr, xp.arange(a.nnz, dtype=a.indptr.dtype), side="right") - 1
        values = a.data[: a.nnz] * major[lines] * minor[a.indices[: a.nnz]]
        return self.with_values(values[:, None])


def is_compressed(x: Array) -> bool:
    """Whether x stores only some entries: products are cheap, and dense blocks of it are not."""
    return isinstance(x, Sparse)


def stored_entries(x: Array) -> Array:
    """A dense matrix with the same nonzero entries as x, for sums and maxima over all of them."""
    if not isinstance(x, Sparse):
        return x
    a = x.compressed
    return a.data[: a.nnz, None] if a.nnz else namespace(x).zeros((1, 1), dtype=x.dtype)


def threads_for_products(x: Array) -> AbstractContextManager[object]:
    """The context for a run of products with x."""
    return beside_kernels(x.compressed.data) if isinstance(x, Sparse) else nullcontext()


def _kernel_product(a: Any, dense: Array) -> Array:
    """a @ dense, with the stored entries shared evenly among the cores."""
    shape = a.shape[0], dense.shape[1]
    threads = thread_count(a.nnz * shape[1])
    if a.format == "csc":  # each thread needs a result of its own, which few entries do not repay
        threads = max(1, min(threads, a.nnz // shape[0]))
    parts = even_ranges(a.indptr, threads)
    stored = np.ascontiguousarray(a.indptr), np.ascontiguousarray(a.indices), a.data.ravel()
    if a.format == "csr":
        out = np.empty(shape, dense.dtype)
        in_parallel(lambda part: _sparse_kernel.gather(*stored, dense, out, *part), parts)
        return out

    def scatter(part: tuple[int, int]) -> Array:
        out = np.zeros(shape, dense.dtype)
        _sparse_kernel.scatter(*stored, dense, out, *part)
        return out

    return reduce(operator.iadd, in_parallel(scatter, parts))
