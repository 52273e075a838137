"""Threshold and balance for C-ordered NumPy arrays: the compiled twin of `rescale._rescale`.

Two passes over each factor: one sums the squares of its columns, one rescales them.
"""

from cython cimport floating
from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport isfinite, sqrt
from libc.stdlib cimport free, malloc

from rankwise._arrays.simd cimport vectorised

# Rows are joined into strips of at least this many entries, so that few columns still fill
# the vector registers. Entry k of a strip belongs to column k % pairs.
cdef Py_ssize_t STRIP = 128
cdef size_t LINE = 64  # bytes in a cache line
# A sum of squares outside (1 / SAFE, SAFE) is redone in another unit.
cdef double SAFE = 2.0 ** 682


cdef inline size_t bytes_to_line(void* address) noexcept nogil:
    return -(<size_t> address) % LINE


cdef vectorised add_squares(
    const floating* x, Py_ssize_t size, Py_ssize_t width, double* sums
) noexcept nogil:
    cdef Py_ssize_t k, start = 0
    cdef double a, b, c, d
    while start + 4 * width <= size:
        for k in range(width):
            a, b = x[start + k], x[start + width + k]
            c, d = x[start + 2 * width + k], x[start + 3 * width + k]
            sums[k] += (a * a + b * b) + (c * c + d * d)
        start += 4 * width
    while start < size:
        for k in range(min(width, size - start)):
            a = x[start + k]
            sums[k] += a * a
        start += width


cdef vectorised multiply(
    floating* x, Py_ssize_t size, Py_ssize_t width, const floating* factors
) noexcept nogil:
    cdef Py_ssize_t k, start = 0
    while start < size:
        for k in range(min(width, size - start)):
            x[start + k] *= factors[k]
        start += width


cdef bint measure_columns(
    floating[:, ::1] x, Py_ssize_t width, double* sums, double* units
) noexcept nogil:
    """Set |x_j|^2 = sums[j] * units[j]^2. False if x holds NaN or infinity."""
    cdef Py_ssize_t i, j, k, pairs = x.shape[1]
    cdef bint rescaled = False
    cdef double entry
    for k in range(width):
        sums[k] = 0
    add_squares(&x[0, 0], x.shape[0] * pairs, width, sums)
    for k in range(width - 1, pairs - 1, -1):
        sums[k - pairs] += sums[k]
    for j in range(pairs):
        units[j] = 1
        if floating is double and not 1 / SAFE < sums[j] < SAFE:
            units[j] = 1 / SAFE if sums[j] < 1 else SAFE
            rescaled = True
    if rescaled:
        for j in range(pairs):
            sums[j] = 0
        for i in range(x.shape[0]):
            for j in range(pairs):
                entry = x[i, j] / units[j]
                sums[j] += entry * entry
    for j in range(pairs):
        if not isfinite(sums[j]):
            return False
    return True


cdef void scale_columns(
    floating[:, ::1] x, Py_ssize_t width, const floating* factors, floating* strip
) noexcept nogil:
    """A store across two cache lines is slow, so the strips start at a line's boundary."""
    cdef Py_ssize_t k, j = 0, pairs = x.shape[1], size = x.shape[0] * pairs
    cdef floating* entries = &x[0, 0]
    cdef Py_ssize_t head = min(size, <Py_ssize_t> (bytes_to_line(entries) // sizeof(floating)))
    for k in range(head):
        entries[k] *= factors[j]
        j = j + 1 if j + 1 < pairs else 0
    for k in range(pairs):
        strip[k] = factors[j]
        j = j + 1 if j + 1 < pairs else 0
    for k in range(pairs, width):
        strip[k] = strip[k - pairs]
    multiply(entries + head, size - head, width, strip)


cdef bint rescale_pairs(
    floating[:, ::1] u, floating[:, ::1] v, const double* limits, Py_ssize_t limit_step,
    bint balance, unsigned char* keep, Py_ssize_t width, double* scratch,
) noexcept nogil:
    cdef double* u_sums = scratch
    cdef double* v_sums = scratch + width
    cdef double* u_units = scratch + 2 * width
    cdef double* v_units = scratch + 3 * width
    cdef floating* u_factors = <floating*> (scratch + 4 * width)
    cdef floating* v_factors = <floating*> (scratch + 5 * width)
    cdef double tiny = DBL_MIN if floating is double else FLT_MIN
    cdef double size, limit, a
    cdef Py_ssize_t j

    if not measure_columns(u, width, u_sums, u_units):
        return False
    if not measure_columns(v, width, v_sums, v_units):
        return False
    for j in range(u.shape[1]):
        size = u_sums[j] * u_units[j] * u_units[j] + v_sums[j] * v_units[j] * v_units[j]
        limit = limits[j * limit_step]
        keep[j] = size > limit or (limit == 0 and u_sums[j] + v_sums[j] > 0)
        a = 1
        if balance and u_sums[j] > 0 and v_sums[j] > 0:
            a = sqrt(sqrt(v_sums[j]) / sqrt(u_sums[j]))
            if u_units[j] != v_units[j]:
                a *= sqrt(v_units[j]) / sqrt(u_units[j])
            a = min(max(a, tiny), 1 / tiny)
        u_factors[j] = <floating> (a * keep[j])
        v_factors[j] = <floating> (keep[j] / a)
    scale_columns(u, width, u_factors, <floating*> scratch)
    scale_columns(v, width, v_factors, <floating*> scratch)
    return True


cdef int run(
    floating[:, ::1] u, floating[:, ::1] v, limits, bint balance, unsigned char[::1] keep
) except -1:
    cdef Py_ssize_t pairs = u.shape[1], width
    cdef const double[::1] each_limit
    cdef double one_limit
    cdef const double* first_limit = &one_limit
    cdef bint finite, shared = isinstance(limits, float)
    if pairs == 0:
        return True
    if shared:
        one_limit = limits
    else:
        each_limit = limits
        first_limit = &each_limit[0]
    width = pairs * ((STRIP + pairs - 1) // pairs)
    cdef char* memory = <char*> malloc(6 * width * sizeof(double) + LINE)
    if memory == NULL:
        raise MemoryError
    cdef double* scratch = <double*> (memory + bytes_to_line(memory))
    with nogil:
        finite = rescale_pairs(u, v, first_limit, not shared, balance, &keep[0], width, scratch)
    free(memory)
    return finite


def rescale(u, v, limits, bint balance, keep):
    """Zero pair j unless |u_j|^2 + |v_j|^2 > limits[j], and balance the rest, in place.

    `limits` is a float or a float64 array, and `keep` receives the verdicts. If u or v is not
    finite, nothing is written and the result is False.
    """
    if u.itemsize == sizeof(double):
        return run[double](u, v, limits, balance, keep) == 1
    return run[float](u, v, limits, balance, keep) == 1
