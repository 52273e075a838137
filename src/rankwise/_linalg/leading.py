"""The leading singular triplets of a matrix, as many as a rule asks for."""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._arrays.backend import Array, namespace, to_host
from .._arrays.blocks import fold_rows, sharing_rows
from .._arrays.dtypes import cast, packed, widen
from .._arrays.sparse import threads_for_products
from .._arrays.stand_in import is_plain
from .matrix import Matrix
from .reduce import check_reducible, is_reducible, is_slender, prefers_one_pass
from .subspace import LANES, Floats, Subspace, Tick, no_tick
from .vectors import right_vectors

LOSS_TOLERANCE = 1e-6
MAX_DEGREE = 3000

_CAUTION = 5  # on smooth spectra the errors have been up to twice their estimates
_LARGEST_BLOCK = 2048  # for a sparse matrix that is too large to decompose
_FIRST_GUESS = 24  # of the rank, where a threshold decides it


@dataclass(frozen=True)
class Wanted:
    """Leading values, until there are `most`, or they fall to `above`, or they hold `energy`."""

    most: int
    above: float = 0.0
    energy: float = math.inf

    def count(self, s: Floats, floor: float) -> int:
        most = self.most
        if self.energy < math.inf:
            most = min(most, int(np.count_nonzero(np.cumsum(s**2) - s**2 < self.energy)))
        return min(most, int(np.count_nonzero(s > max(self.above, floor))))


class Triplets(NamedTuple):
    """x / unit is near u diag(s) v^T. The values are on the host, and descend."""

    u: Array
    s: Floats
    v: Array
    converged: bool


def leading_triplets(
    matrix: Matrix,
    wanted: Wanted,
    seed: int,
    start: tuple[Array, Array] | None = None,
    tick: Tick = no_tick,
) -> Triplets:
    """The wanted triplets, with a loss within LOSS_TOLERANCE of the least at their rank.

    Values under the rounding floor are zero, and never wanted. `start` guesses at (u, v).
    """
    if matrix.shape[0] < matrix.shape[1]:
        v, s, u, converged = leading_triplets(matrix.T, wanted, seed, start and start[::-1], tick)
        return Triplets(u, s, v, converged)

    def vectors_of(x: Array, root: float) -> Array:
        return packed(
            right_vectors(x, root, lambda s: wanted.count(s, matrix.floor(s[0]))), matrix.dtype
        )

    with threads_for_products(matrix.x):
        basis, converged = _iterate(matrix, wanted, seed, start and start[1], tick)
    if basis is None:
        check_reducible(matrix.x, "x")
        with sharing_rows(matrix.x):
            v = vectors_of(matrix.x, matrix.root)
        scores = matrix.times(v)
        tick(1)
    else:
        scores = matrix.times(basis)
        rotation = vectors_of(scores, 1.0)
        scores, v = scores @ rotation, basis @ rotation
    s = namespace(scores).sqrt(fold_rows(scores, _column_squares, operator.add))
    values = np.minimum.accumulate(to_host(s).astype(np.float64))  # rounding can swap ties
    scores /= cast(s, scores.dtype)
    return Triplets(scores, values, v, converged)


def _column_squares(block: Array) -> Array:
    block = widen(block)
    return namespace(block).sum(block * block, axis=0)


def top_value(matrix: Matrix, tolerance: float) -> float | None:
    """s_1^2 within a relative tolerance, or None where a full decomposition is cheaper."""
    matrix = matrix.tall()
    with threads_for_products(matrix.x):
        block = Subspace(matrix, 2 * LANES, seed=0)
        while block.errors[0] > (allowed := tolerance / _CAUTION * block.values[:1]):
            if block.degree > MAX_DEGREE or _has_cost_as_much(matrix, block.work):
                return None
            block.refine(allowed)
    vector = widen(block.basis()[:, :1])
    xp, image = namespace(vector), matrix.times(vector)
    return float(xp.sum(image * image) / xp.sum(vector * vector))


def block_size(count: int) -> int:
    """Spare columns open a gap below the wanted values."""
    return LANES * math.ceil((1.25 * count + 6) / LANES)


def suits_iteration(matrix: Matrix, size: int, work: int = 0) -> bool:
    """Whether a block of this size, with this much work done, is cheaper than decomposing all."""
    side = min(matrix.shape)
    if not is_reducible(matrix.x):
        return size <= _LARGEST_BLOCK
    if prefers_one_pass(matrix.x):
        return False
    # Iterating to our tolerance would pay sooner, but small matrices are promised exact factors.
    return size <= (side - 128) / 6 and not _has_cost_as_much(matrix, work)


def _has_cost_as_much(matrix: Matrix, work: int) -> bool:
    """As a full decomposition would, where there can be one."""
    return is_reducible(matrix.x) and work > 8 * min(matrix.shape)


def _iterate(
    matrix: Matrix, wanted: Wanted, seed: int, start: Array | None, tick: Tick
) -> tuple[Array | None, bool]:
    """A basis that holds the wanted right vectors (None to decompose all), and if it converged."""
    guess = wanted.most
    if wanted.above > 0 or wanted.energy < math.inf:
        guess = min(guess, max(_FIRST_GUESS, 0 if start is None else start.shape[1]))
    if not suits_iteration(matrix, block_size(guess)):
        return _across_a_gap(matrix, guess, seed, tick) if wanted == Wanted(guess) else None, True
    block = Subspace(matrix, block_size(guess), seed, start, tick)
    while block.degree < MAX_DEGREE:
        s = np.sqrt(block.values)
        count = wanted.count(s, 0.0)
        if block_size(count) > block.size:
            size = block_size(min(wanted.most, max(2 * count, _least_count(s, wanted))))
            if not suits_iteration(matrix, size, block.work):
                return None, True
            block.grow(size)
        elif (allowed := _allowed_errors(block, wanted, count)) is None:
            return block.basis(), True
        elif suits_iteration(matrix, block.size, block.work):
            block.refine(allowed)
        else:
            return None, True
    return block.basis(), False


def _across_a_gap(matrix: Matrix, count: int, seed: int, tick: Tick) -> Array | None:
    """A basis as exact as a full decomposition's, if a wide gap after `count` makes it cheap."""
    size, side = block_size(count), min(matrix.shape)
    if count == 0 or side < max(5 * size, 128) or is_slender(matrix.x) or not is_plain(matrix.x):
        return None
    block, budget = Subspace(matrix, size, seed, None, tick), (30 * matrix.eps) ** 2 * matrix.energy
    for _ in range(4):
        if not block.values[count - 1] > max(20 * block.values[-1], block.values[0] / 1000):
            break
        if block.errors_of_basis()[:count].sum() <= budget:
            return block.basis()
        block.refine(np.full(count, budget / count))
    return None


def _least_count(s: Floats, wanted: Wanted) -> int:
    """About the fewest values that could hold the wanted energy, given the leading ones."""
    if wanted.energy == math.inf:
        return 0
    return len(s) + int(min(wanted.most, (wanted.energy - np.sum(s**2)) / s[-1] ** 2))


def _allowed_errors(block: Subspace, wanted: Wanted, count: int) -> Floats | None:
    """The error that each leading value may have, or None if the block is good enough."""
    matrix, values = block.matrix, block.values
    rest = matrix.energy - values[:count].sum()
    rounding = 100 * matrix.eps * matrix.energy
    loss = max(rest - rounding, values[count:].sum())
    budget = LOSS_TOLERANCE / _CAUTION * loss + max(matrix.eps * rounding, 2.0**-52 * matrix.energy)
    allowed = np.full(count, budget / max(count, 1))
    done = block.errors_of_basis()[:count].sum() <= budget
    if count < wanted.most and values[:count].sum() < wanted.energy:
        # The threshold stopped the count: the next value must be shown to lie under it too.
        room = wanted.above**2 - values[count]
        clear = rest + rounding <= wanted.above**2 or block.hidden_share() * wanted.above**2 <= room
        share = budget / block.size  # if it crosses the threshold, so may those after it
        if not (clear or block.errors[count] <= share):
            allowed, done = np.append(allowed, share), False
    return None if done else allowed
