"""Compressed sparse matrix times C-ordered dense matrix, for a range of rows or columns."""

from cython cimport floating
from libc.stdint cimport int32_t, int64_t

from rankwise._arrays.simd cimport vectorised_short

ctypedef fused index:
    int32_t
    int64_t


cdef vectorised_short gather_rows(
    const index* starts, const index* columns, const floating* values, const floating* dense,
    floating* out, Py_ssize_t width, Py_ssize_t first, Py_ssize_t last,
) noexcept nogil:
    cdef Py_ssize_t i, k, p, end
    cdef floating* row
    cdef const floating* a
    cdef const floating* b
    cdef const floating* c
    cdef const floating* d
    cdef floating wa, wb, wc, wd
    for i in range(first, last):
        row, p, end = out + i * width, starts[i], starts[i + 1]
        for k in range(width):
            row[k] = 0
        while p + 4 <= end:
            a, b = dense + columns[p] * width, dense + columns[p + 1] * width
            c, d = dense + columns[p + 2] * width, dense + columns[p + 3] * width
            wa, wb, wc, wd = values[p], values[p + 1], values[p + 2], values[p + 3]
            for k in range(width):
                row[k] += (wa * a[k] + wb * b[k]) + (wc * c[k] + wd * d[k])
            p += 4
        while p < end:
            a, wa = dense + columns[p] * width, values[p]
            for k in range(width):
                row[k] += wa * a[k]
            p += 1


cdef vectorised_short scatter_columns(
    const index* starts, const index* rows, const floating* values, const floating* dense,
    floating* out, Py_ssize_t width, Py_ssize_t first, Py_ssize_t last,
) noexcept nogil:
    cdef Py_ssize_t j, k, p
    cdef floating* row
    cdef const floating* source
    cdef floating weight
    for j in range(first, last):
        source = dense + j * width
        for p in range(starts[j], starts[j + 1]):
            row, weight = out + rows[p] * width, values[p]
            for k in range(width):
                row[k] += weight * source[k]


def gather(
    const index[::1] starts, const index[::1] columns, const floating[::1] values,
    const floating[:, ::1] dense, floating[:, ::1] out, Py_ssize_t first, Py_ssize_t last,
):
    """out[first:last] = a[first:last] @ dense, for a in compressed rows."""
    with nogil:
        gather_rows(
            &starts[0], &columns[0], &values[0], &dense[0, 0], &out[0, 0], out.shape[1], first, last
        )


def scatter(
    const index[::1] starts, const index[::1] rows, const floating[::1] values,
    const floating[:, ::1] dense, floating[:, ::1] out, Py_ssize_t first, Py_ssize_t last,
):
    """out += a[:, first:last] @ dense[first:last], for a in compressed columns."""
    with nogil:
        scatter_columns(
            &starts[0], &rows[0], &values[0], &dense[0, 0], &out[0, 0], out.shape[1], first, last
        )
