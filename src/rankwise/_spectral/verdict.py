"""Count the signal in a matrix whose noise, if it has any, is the same in every entry."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._arrays.backend import Array, to_host
from .._arrays.scaling import rounding_floor
from .._arrays.sparse import threads_for_products
from .._linalg.leading import MAX_DEGREE, Wanted, block_size, leading_triplets
from .._linalg.matrix import Matrix
from .._linalg.reduce import is_reducible
from .._linalg.subspace import Floats, Subspace
from .laws import MAX_ALPHA, bulk_edges, bulk_median, noise_edges
from .marchenko_pastur import estimate_noise
from .spectrum import spectrum_of

MIN_SIDE = 10  # fewer singular values show no bulk

_FIRST_BLOCK = 32
_LARGEST_BLOCK = 512
_BY_CHANCE = math.log(1e-4)


class Verdict(NamedTuple):
    rank: int
    sigma: float
    """The noise deviation of one entry over s_1. 0 for data that is clean down to rounding."""


class Question(NamedTuple):
    """What stays the same while the rows and columns of a matrix are rescaled."""

    shape: tuple[int, int]
    """Degrees of freedom: without empty lines, and one less on a side that is centred."""
    eps: float
    """Of the dtype that the matrix came in."""
    alpha: float
    name: str


def from_spectrum(x: Array, question: Question) -> Verdict:
    """The verdict of all the singular values."""
    values = spectrum_of(x, question.name)
    s = to_host(values._relative)[: min(question.shape)]
    values = replace(values, shape=question.shape, _scaled=s, _unit=s[0], _eps=question.eps)
    variance, spikes = estimate_noise(values, question.alpha)
    if variance[0] == 0:
        return Verdict(int(spikes[0]), 0.0)
    s, long_side = s.astype(np.float64), max(question.shape)
    rank = _before_gap(s, long_side, float(values._floor[0]))
    if rank is not None:
        noise = np.sum(s[rank:] ** 2) / ((long_side - rank) * (len(s) - rank))
        return Verdict(rank, math.sqrt(noise) if s[rank] > values._floor[0] else 0.0)
    if _is_too_narrow(s, long_side):
        return Verdict(len(s), 0.0)
    return Verdict(int(spikes[0]), math.sqrt(variance[0]))


def _before_gap(s: Floats, long_side: int, floor: float) -> int | None:
    """The rank, if the spectrum ends in values too small to be the lower end of its bulk.

    Noise puts its d smallest values under a share t of their usual size with a chance of about
    t^(d (N - M + d)). The low values must be rounding, or many: a few are dependent columns.
    """
    count = len(s)
    sigma = s[count // 2] / math.sqrt(long_side * bulk_median(count / long_side))
    ranks = np.arange(count // 2 + 1, count)
    low, usual = count - ranks, sigma * (math.sqrt(long_side) - np.sqrt(ranks))
    at_floor = (s[ranks] <= floor) & (s[ranks - 1] > floor)
    cliff = (3 * s[ranks] < s[ranks - 1]) & (s[ranks] > floor) & (low >= max(2, count / 10))
    chance = low * (long_side - ranks) * np.log(np.maximum(3 * s[ranks] / usual, 1e-300))
    found = ranks[(at_floor | cliff) & (chance < _BY_CHANCE)]
    return int(found[-1]) if len(found) else None


def _is_too_narrow(s: Floats, long_side: int) -> bool:
    """Whether the lower half spans under a quarter of what noise would: an orthogonal matrix."""
    aspect = len(s) / long_side
    usual = 1 - math.sqrt(bulk_edges(aspect)[0] / bulk_median(aspect))
    if len(s) >= 30:
        return bool(1 - s[-1] / s[len(s) // 2] < usual / 4)
    # A few values can crowd by chance: all of them must, and under MIN_SIDE very closely.
    return len(s) > 1 and bool(1 - s[-1] / s[0] < usual / (4 if len(s) >= MIN_SIDE else 100))


def suits_leading(matrix: Matrix) -> bool:
    """Whether x is so large that its leading values cost much less than all."""
    return min(matrix.shape) >= 1024


def from_leading(matrix: Matrix, question: Question) -> Verdict | None:
    """The verdict of the leading values and the total energy, or None if they cannot tell.

    They can when few values stand out, and the next one lies where the top of a bulk would.
    """
    matrix = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T
    side, full_exists = min(question.shape), is_reducible(matrix.x)
    largest = min(_LARGEST_BLOCK, side // 12)
    if largest < _FIRST_BLOCK:
        return None
    edges = noise_edges(*question.shape, question.alpha, False)
    with threads_for_products(matrix.x):
        block = Subspace(matrix, _FIRST_BLOCK, seed=0)
        while block.degree < MAX_DEGREE:
            matrix, values, k = block.matrix, block.values, np.arange(block.size)
            rests = matrix.energy - (np.cumsum(values) - values)
            if rests[-1] < 1e4 * matrix.eps * matrix.energy:  # the noise is lost in this rounding
                if (wider := matrix.widened()) is matrix:
                    return _noiseless(matrix, block.size)
                block = Subspace(wider, block.size, seed=0)
                continue
            variances = rests / ((question.shape[0] - k) * (question.shape[1] - k))
            frobenius = math.sqrt(matrix.energy / values[0])
            floor = values[0] * rounding_floor(frobenius, question.shape, question.eps, 0.0) ** 2
            limits = np.maximum(variances * edges[k], floor)
            rank = int(np.cumprod(values > limits).sum())
            if block_size(rank) > block.size:
                if 2 * block.size > largest:
                    return None
                block.grow(2 * block.size)
                continue
            # Each error must be small beside the distance of the first miss from its limit.
            allowed = np.full(rank + 1, 1e-4 * rests[rank] / (rank + 1))
            allowed[rank] = max(limits[rank] - values[rank], 1e-4 * values[rank])
            if np.any(block.errors[: rank + 1] > allowed):
                block.refine(allowed)
                continue
            if limits[rank] == floor:
                return Verdict(rank, 0.0)
            least = 2 * noise_edges(*question.shape, MAX_ALPHA, False)[rank] - edges[rank]
            if full_exists and values[rank] < variances[rank] * least:
                return None
            return Verdict(rank, math.sqrt(variances[rank] / values[0]))
    return None


def _noiseless(matrix: Matrix, size: int) -> Verdict | None:
    rank = len(leading_triplets(matrix, Wanted(size), seed=0).s)
    return Verdict(rank, 0.0) if rank < size else None
