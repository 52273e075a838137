"""Work on the observed entries of NumPy arrays: the compiled twins of `observed` and `lines`."""

from cython cimport floating
from libc.float cimport DBL_MIN, FLT_MIN
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from rankwise._arrays.simd cimport vectorised, vectorised_short

ctypedef fused index:
    int32_t
    int64_t

cdef enum:
    LANES = 16  # every innermost loop has this length, so it becomes whole vectors
    TILE = 8  # rows of a Gram matrix that are summed in registers at once
    CHUNK = 96  # entries whose rows of v are gathered at once, into the first-level cache
    ALIGNMENT = 64

ROW_MULTIPLE = LANES


def group(
    const index[::1] rows, const index[::1] cols, const floating[::1] values,
    int64_t[::1] starts, index[::1] new_cols, floating[::1] new_values,
):
    """A stable counting sort by row. `starts` comes in as m + 2 zeros; its first m + 1 are set."""
    cdef Py_ssize_t e, i, place
    with nogil:
        for e in range(rows.shape[0]):
            starts[<Py_ssize_t> rows[e] + 2] += 1
        for i in range(1, starts.shape[0]):
            starts[i] += starts[i - 1]
        for e in range(rows.shape[0]):
            place = starts[rows[e] + 1]
            starts[rows[e] + 1] = place + 1
            new_cols[place], new_values[place] = cols[e], values[e]


def products(
    const floating[:, ::1] u, const floating[:, ::1] v,
    const index[::1] rows, const index[::1] cols, floating[::1] out,
):
    """out[e] = u[rows[e]] . v[cols[e]]"""
    cdef Py_ssize_t e, j, pairs = u.shape[1]
    cdef const floating* a
    cdef const floating* b
    cdef floating s0, s1, s2, s3
    with nogil:
        for e in range(rows.shape[0]):
            a, b = &u[rows[e], 0], &v[cols[e], 0]
            s0 = s1 = s2 = s3 = 0
            for j in range(pairs // 4):
                s0 += a[4 * j] * b[4 * j]
                s1 += a[4 * j + 1] * b[4 * j + 1]
                s2 += a[4 * j + 2] * b[4 * j + 2]
                s3 += a[4 * j + 3] * b[4 * j + 3]
            for j in range(pairs - pairs % 4, pairs):
                s0 += a[j] * b[j]
            out[e] = (s0 + s1) + (s2 + s3)


cdef vectorised_short add_rows(
    const index* cols, Py_ssize_t count, const floating* v, Py_ssize_t width, floating* out
) noexcept nogil:
    cdef floating sums[LANES]
    cdef const floating* row
    cdef Py_ssize_t block, e, l
    for block in range(width // LANES):
        for l in range(LANES):
            sums[l] = 0
        for e in range(count):
            row = v + cols[e] * width + block * LANES
            for l in range(LANES):
                sums[l] += row[l]
        for l in range(LANES):
            out[block * LANES + l] = sums[l]


def gather_sums(
    const int64_t[::1] starts, const index[::1] cols, const floating[:, ::1] v,
    floating[:, ::1] out, Py_ssize_t first, Py_ssize_t last,
):
    """out[i] = the sum of the rows of v that line i observes. The width is a ROW_MULTIPLE."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(first, last):
            add_rows(
                &cols[0] + starts[i], starts[i + 1] - starts[i], &v[0, 0], v.shape[1], &out[i, 0]
            )


cdef vectorised gather(
    const index* cols, const floating* values, Py_ssize_t count,
    const floating* v, Py_ssize_t width, Py_ssize_t pairs, floating* chunk,
) noexcept nogil:
    """Row e of the chunk is v[cols[e]], with values[e] added to its column `pairs`."""
    cdef floating lanes[LANES]
    cdef const floating* row
    cdef Py_ssize_t block, e, l
    for block in range(width // LANES):
        for e in range(count):
            row = v + cols[e] * width + block * LANES
            for l in range(LANES):
                lanes[l] = row[l]
            for l in range(LANES):
                chunk[e * width + block * LANES + l] = lanes[l]
    for e in range(count):
        chunk[e * width + pairs] = v[cols[e] * width + pairs] + values[e]


cdef vectorised add_tile(
    const floating* chunk, Py_ssize_t count, Py_ssize_t width,
    Py_ssize_t top, Py_ssize_t left, floating* gram,
) noexcept nogil:
    """Add the TILE x LANES block of chunk^T chunk whose corner is (top, left) to `gram`."""
    cdef floating sums[TILE][LANES]
    cdef const floating* row
    cdef floating entry
    cdef Py_ssize_t a, e, l
    for a in range(TILE):
        for l in range(LANES):
            sums[a][l] = gram[(top + a) * width + left + l]
    for e in range(count):
        row = chunk + e * width
        for l in range(LANES):
            entry = row[left + l]
            sums[0][l] += row[top] * entry
            sums[1][l] += row[top + 1] * entry
            sums[2][l] += row[top + 2] * entry
            sums[3][l] += row[top + 3] * entry
            sums[4][l] += row[top + 4] * entry
            sums[5][l] += row[top + 5] * entry
            sums[6][l] += row[top + 6] * entry
            sums[7][l] += row[top + 7] * entry
    for a in range(TILE):
        for l in range(LANES):
            gram[(top + a) * width + left + l] = sums[a][l]


cdef inline floating* cell(floating* systems, Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    """Entry (a, b) of LANES lower triangles that lie side by side."""
    return systems + (a * (a + 1) // 2 + b) * LANES


cdef vectorised solve_systems(floating* systems, Py_ssize_t pairs, floating floor) noexcept nogil:
    """Solve LANES systems at once, by L D L^T. Row `pairs` holds the right sides, then the answers.

    A pivot is kept above `floor` times its diagonal entry, so a singular system stays finite.
    """
    cdef floating sums[LANES]
    cdef floating scaled[LANES]
    cdef floating tiny = DBL_MIN if floating is double else FLT_MIN
    cdef floating* row
    cdef floating* other
    cdef floating* pivot
    cdef Py_ssize_t a, b, c, l
    for a in range(pairs + 1):
        row = cell(systems, a, 0)
        for b in range(a):  # row[b] becomes L[a, b] D[b]
            other = cell(systems, b, 0)
            for l in range(LANES):
                sums[l] = row[b * LANES + l]
            for c in range(b):
                for l in range(LANES):
                    sums[l] -= row[c * LANES + l] * other[c * LANES + l]
            for l in range(LANES):
                row[b * LANES + l] = sums[l]
        for l in range(LANES):
            sums[l] = row[a * LANES + l]
        for b in range(a):  # and then L[a, b]; the diagonal holds 1 / D
            pivot = cell(systems, b, b)
            for l in range(LANES):
                scaled[l] = row[b * LANES + l] * pivot[l]
                sums[l] -= scaled[l] * row[b * LANES + l]
            for l in range(LANES):
                row[b * LANES + l] = scaled[l]
        for l in range(LANES):
            row[a * LANES + l] = 1 / max(sums[l], floor * row[a * LANES + l] + tiny)
    row = cell(systems, pairs, 0)
    for a in range(pairs - 1, 0, -1):
        other = cell(systems, a, 0)
        for l in range(LANES):
            sums[l] = row[a * LANES + l]
        for b in range(a):
            for l in range(LANES):
                scaled[l] = row[b * LANES + l] - sums[l] * other[b * LANES + l]
            for l in range(LANES):
                row[b * LANES + l] = scaled[l]


cdef void normal_equations(
    const index* cols, const floating* values, Py_ssize_t count,
    const floating* v, Py_ssize_t width, Py_ssize_t pairs, floating* chunk, floating* gram,
) noexcept nogil:
    """The lower triangle of z^T z, where z holds a line's rows of v and, last, its targets."""
    cdef Py_ssize_t a, b, size, done = 0
    memset(gram, 0, (pairs // TILE + 1) * TILE * width * sizeof(floating))
    while done < count:
        size = min(<Py_ssize_t> CHUNK, count - done)
        gather(cols + done, values + done, size, v, width, pairs, chunk)
        for a in range(pairs // TILE + 1):
            for b in range(a * TILE // LANES + 1):
                add_tile(chunk, size, width, a * TILE, b * LANES, gram)
        done += size


def solve(
    const int64_t[::1] starts, const index[::1] cols, const floating[::1] values,
    const floating[:, ::1] v, const floating[:, ::1] ridge, double jitter,
    floating[:, ::1] out, Py_ssize_t first, Py_ssize_t last,
):
    """For lines first to last, out[i] = the u that minimises

        sum_e (values[e] + v[cols[e], k] - u . v[cols[e], :k])^2 + sum_j ridge[i, j] u_j^2,

    where k is the width of `out`. That of v is a ROW_MULTIPLE. The diagonal of each system is
    raised by the share `jitter`.
    """
    cdef Py_ssize_t pairs = out.shape[1], width = v.shape[1]
    cdef Py_ssize_t a, b, lane, lanes, start, i = first
    cdef size_t size = (CHUNK + width) * width + (pairs + 1) * (pairs + 2) // 2 * LANES
    cdef char* scratch = <char*> calloc(size + ALIGNMENT, sizeof(floating))
    if scratch == NULL:
        raise MemoryError
    cdef floating* chunk = <floating*> (scratch + ALIGNMENT - <size_t> scratch % ALIGNMENT)
    cdef floating* gram = chunk + CHUNK * width
    cdef floating* systems = gram + width * width
    cdef floating* row
    with nogil:
        while i < last:
            lanes = min(<Py_ssize_t> LANES, last - i)
            for lane in range(LANES):
                start = starts[i + min(lane, lanes - 1)]
                normal_equations(
                    &cols[0] + start, &values[0] + start,
                    starts[i + lane + 1] - start if lane < lanes else 0,
                    &v[0, 0], width, pairs, chunk, gram,
                )
                for a in range(pairs + 1):
                    row = cell(systems, a, 0) + lane
                    for b in range(a + 1):
                        row[b * LANES] = gram[a * width + b]
                    if a < pairs and lane < lanes:
                        row[a * LANES] += <floating> jitter * row[a * LANES] + ridge[i + lane, a]
            solve_systems(systems, pairs, <floating> jitter)
            for lane in range(lanes):
                for a in range(pairs):
                    out[i + lane, a] = cell(systems, pairs, a)[lane]
            i += lanes
    free(scratch)
