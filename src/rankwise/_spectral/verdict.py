"""Count the signal in a matrix whose noise, if it has any, is the same in every entry."""

import math
from typing import NamedTuple

import numpy as np

from .._arrays.backend import Array, namespace, to_host
from .._arrays.dtypes import eps_of
from .._arrays.scaling import largest_entry, rounding_floor, unit_of
from .._arrays.sparse import stored_entries, threads_for_products
from .._linalg.leading import MAX_DEGREE, Wanted, block_size, leading_triplets
from .._linalg.matrix import Matrix
from .._linalg.reduce import checked_eigh, gram, prefers_one_pass, tall
from .._linalg.subspace import Floats, Subspace
from .laws import bulk_edges, bulk_median, edge_law, noise_edges
from .marchenko_pastur import estimate_noise
from .spectrum import Spectrum, spectrum_of

MIN_SIDE = 10  # fewer singular values show no bulk

_FIRST_BLOCK = 32
_LARGEST_BLOCK = 512
_BY_CHANCE = math.log(1e-4)


class Verdict(NamedTuple):
    rank: int
    sigma: float
    """The noise deviation of one entry over s_1. 0 for data that is clean down to rounding."""
    spikes: int | None
    """The values above a bulk, whatever lies below it. None if there is no bulk."""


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
    values, (count, long_side) = spectrum_of(x, question.name), sorted(question.shape)
    s = to_host(values._relative)

    def fit(rank: int) -> tuple[float, int]:
        leading = Spectrum((long_side, rank), s[:rank], s[0], question.eps, values._complex)
        variance, spikes = estimate_noise(leading, question.alpha)
        return math.sqrt(variance[0]), int(spikes[0])

    sigma, spikes = fit(count)
    if sigma == 0:
        return Verdict(spikes, 0.0, None)
    exact = s[:count].astype(np.float64)
    floor = rounding_floor(math.sqrt(s @ s), values.shape, question.eps, eps_of(s))
    rank = _before_gap(exact, long_side, floor)
    if _is_too_narrow(exact[:rank], long_side):
        return Verdict(rank or count, 0.0, None)
    if rank is not None:
        sigma, spikes = fit(rank)
        if not _few_lines_depend(x, rank):
            noise = np.sum(exact[rank:] ** 2) / ((long_side - rank) * (count - rank))
            return Verdict(rank, math.sqrt(noise) if s[rank] > floor else 0.0, spikes)
    return Verdict(spikes, sigma, spikes)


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


def _few_lines_depend(x: Array, rank: int) -> bool:
    """Whether the gap comes from a minority of lines, such as copies or constants.

    Those leave noise as noisy as it was. In clean data every line has a share in the null space.
    """
    xp, x = namespace(x), tall(x)
    vectors = checked_eigh(gram(x, unit_of(largest_entry(stored_entries(x)))))[1]
    shares = to_host(xp.sum(xp.abs(vectors[:, : x.shape[1] - rank]) ** 2, axis=1))
    shares = shares[shares < 0.999]  # not the empty lines
    # Centring gives every line the same share.
    return bool(np.median(shares) - shares.min() < 1e-3 / len(shares))


def _is_too_narrow(s: Floats, long_side: int) -> bool:
    """Whether the lower half spans under a quarter of what noise would: an orthogonal matrix."""
    aspect = len(s) / long_side
    usual = 1 - math.sqrt(bulk_edges(aspect)[0] / bulk_median(aspect))
    if len(s) >= 30:
        return bool(1 - s[-1] / s[len(s) // 2] < usual / 4)
    # A few values can crowd by chance: all of them must, and under MIN_SIDE very closely.
    return bool(1 - s[-1] / s[0] < usual / (4 if len(s) >= MIN_SIDE else 100))


def suits_leading(matrix: Matrix) -> bool:
    """Whether x is so large that its leading values cost much less than all."""
    return min(matrix.shape) >= 1024 and not prefers_one_pass(matrix.x)


def from_leading(matrix: Matrix, question: Question) -> Verdict | None:
    """The verdict of the leading values and the total energy, or None if they cannot tell.

    They can when few values stand out, and the next one lies where the top of a bulk would.
    """
    matrix = matrix.tall()
    side = min(question.shape)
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
                return Verdict(rank, 0.0, None)
            if not _is_top_of_bulk(values[rank:] / variances[rank], question.shape, rank):
                return None
            return Verdict(rank, math.sqrt(variances[rank] / values[0]), rank)
    return None


def _is_top_of_bulk(values: Floats, shape: tuple[int, int], removed: int) -> bool:
    """Whether these values, in units of the variance, start near the edge and fall like noise."""
    centre, scale = edge_law(shape[0] - removed, shape[1] - removed)
    usual_fall = scale * (1.5 * math.pi * (len(values) - 1)) ** (2 / 3)
    return bool(values[0] > 0.9 * centre and values[0] - values[-1] > usual_fall / 4)


def _noiseless(matrix: Matrix, size: int) -> Verdict | None:
    rank = len(leading_triplets(matrix, Wanted(size), seed=0).s)
    return Verdict(rank, 0.0, None) if rank < size else None
