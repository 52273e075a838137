"""Chebyshev-filtered subspace iteration on A = x^T x (Zhou and Saad, 2007).

Each round applies a polynomial in A that is small on the eigenvalues below the block and large
on those in it, then rotates the block to Ritz vectors. Between rounds nothing is read back from
the device, and memory stays at a few blocks.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._arrays.backend import Array, is_strided, like, namespace, to_host
from .._arrays.dtypes import cast, eps_of, packed, widen
from .._arrays.scaling import safe_limit
from .._arrays.stand_in import is_plain
from .matrix import Matrix
from .orthonormal import orthonormal
from .reduce import checked_eigh

Floats: TypeAlias = NDArray[np.floating[Any]]
Tick: TypeAlias = Callable[[int], object]  # counts work done, for a progress bar

LANES = 8  # products are quickest on a multiple of this many columns

_MAX_DEGREE = 32
_SMALL_GRAM_BYTES = 2**22


def no_tick(count: int) -> None:
    pass


class Subspace:
    """A block of Ritz vectors for the largest eigenvalues of A, for a tall x.

    `values` are the Ritz values, descending, and `errors` estimates how far each lies under its
    eigenvalue. `work` counts the columns multiplied by A, and `degree` the products in a row.
    """

    values: Floats
    errors: Floats

    def __init__(
        self, matrix: Matrix, size: int, seed: int, start: Array | None = None, tick: Tick = no_tick
    ) -> None:
        self._tick = tick
        self.matrix, self.work, self.degree = matrix, 0, 0
        self._random = np.random.default_rng(seed)
        self._gram: Array | None = None
        self._restart(size, start)

    @property
    def size(self) -> int:
        return len(self.values)

    def basis(self) -> Array:
        """Orthonormal columns one product better than the Ritz vectors."""
        return orthonormal(self._images)

    def grow(self, size: int) -> None:
        self._restart(size, self._vectors, blur=0.0)

    def refine(self, allowed: Floats) -> None:
        """One round towards errors[i] <= allowed[i], for the leading len(allowed) values."""
        count = len(allowed)
        values, errors = self.values[:count], self.errors[:count]
        # Finished vectors are projected out, or the largest would drown the rest.
        finished = (self.errors_of_basis()[:count] <= allowed) & (errors <= self.values[-1] / 30)
        locked = min(int(np.cumprod(finished).sum()), count - 1)
        longest = min(2 * self.degree, _MAX_DEGREE)
        # In a cluster as wide as the block, cut below it: the far eigenvalues must still fade.
        cut = min(self.values[-1], values[-1] / (1 + 1 / longest**2))
        cut = max(cut, values[locked] * self.matrix.eps)
        growth = np.arccosh(np.maximum(2 * values[locked:] / cut - 1, 1 + 1e-9))
        needed = np.arccosh(np.sqrt(np.maximum(errors / allowed, 1)[locked:])) / growth
        in_range = -0.8 * math.log(self.matrix.eps) / growth[0]
        degree = max(1, int(min(needed.max() + 1, in_range, longest)))
        # An explicit A must repay its cost, and its rounding lie well under the block's values.
        if self.values[-1] < 100 * self.matrix.eps * self.values[0]:
            self._gram = None
        elif self._gram is None and needed.max() * 8 * self.size > self.matrix.shape[1]:
            self._gram = _small_gram(self.matrix, self.size)
        self._rotate(self._filter(degree, float(cut), locked))

    def _restart(self, size: int, known: Array | None, blur: float = 0.1) -> None:
        """Start from random columns, added to `known` ones so that no direction is left out."""
        x, length = self.matrix.x, self.matrix.shape[1]
        draw = self._random.random((length, size), dtype=np.float32) - 0.5
        block = like(draw * math.sqrt(12 / length), x, self.matrix.dtype)
        if known is not None:
            count = min(known.shape[1], size)
            guided = orthonormal(known[:, :count]) + blur * block[:, :count]
            block = namespace(x).concat([guided, block[:, count:]], axis=1)
        self.degree = 0
        self._rotate(self._apply(block))

    def _apply(self, block: Array) -> Array:
        self.work += block.shape[1]
        self.degree += 1
        self._tick(1)
        return self.matrix.normal(block) if self._gram is None else self._gram @ block

    def _filter(self, degree: int, cut: float, locked: int) -> Array:
        """T_degree(2 A / cut - 1) on the vectors after the locked ones."""
        xp, fixed = namespace(self._vectors), self._vectors[:, :locked]
        skipped = locked - locked % LANES

        def unlocked(block: Array) -> Array:
            return block - fixed @ (fixed.mT @ block) if locked else block

        previous = unlocked(self._vectors[:, skipped:])
        current = unlocked(self._images[:, skipped:] * (2 / cut) - previous)
        for _ in range(degree - 1):
            following = self._apply(current)
            following *= 2 / cut
            following -= current
            following *= 2
            following -= previous
            previous, current = current, unlocked(following)
        return xp.concat([self._images[:, :locked], current[:, locked - skipped :]], axis=1)

    def _rotate(self, block: Array) -> None:
        """Rayleigh-Ritz on the span of the block."""
        xp, basis = namespace(block), orthonormal(block)
        basis, images = widen(basis), widen(self._apply(basis))
        projected = basis.mT @ images
        values, rotation = checked_eigh((projected + projected.mT) / 2)
        rotation = packed(xp.flip(rotation, axis=1), rotation.dtype)
        vectors, images = basis @ rotation, images @ rotation
        residuals = images - vectors @ (vectors.mT @ images)
        squares = xp.sum(residuals * residuals, axis=0)
        report = to_host(xp.stack([xp.flip(values), squares])).astype(np.float64)
        resolution = max(report[0, 0], 1e-30) * eps_of(values)
        self.values = np.maximum(report[0], resolution)
        self.errors = self._estimate_errors(np.sqrt(report[1]), resolution)
        self._vectors, self._images = cast(vectors, block.dtype), cast(images, block.dtype)

    def _estimate_errors(self, residuals: Floats, resolution: float) -> Floats:
        """Kato and Temple: the squared residual over the gap to the values outside the block."""
        gaps = np.maximum(self.values - self.values[-1], resolution)
        # That gap is too hopeful inside a cluster, where the residual rivals it...
        errors = residuals**2 / gaps * (1 + 3 * np.minimum(residuals / gaps, 1))
        # ...and may not be there at all while the last value can still rise past this one.
        is_clear = self.values * max(1 - self.hidden_share(), 0.25) > self.values[-1]
        return np.where(is_clear, errors, np.maximum(errors, residuals))

    def errors_of_basis(self) -> Floats:
        """`errors` after the further product in `basis`, which counts when a gap is wide."""
        return self.errors * np.minimum(4 * self.values[-1] / self.values, 1) ** 2

    def hidden_share(self) -> float:
        """How far, relatively, an unconverged value can lie under its eigenvalue.

        Random starts find a value within this share of the largest one left, whatever the gaps
        (Kuczynski and Wozniakowski, 1992).
        """
        return (math.log(100 * self.matrix.shape[1]) / (4 * self.degree - 2)) ** 2


def _small_gram(matrix: Matrix, size: int) -> Array | None:
    """A itself, if it is small, or no larger than a few blocks, and one product forms it."""
    x, (rows, columns) = matrix.x, matrix.shape
    if not is_plain(x) or x.dtype != matrix.dtype or is_strided(x):
        return None
    most = max(_SMALL_GRAM_BYTES * 8 // namespace(x).finfo(x.dtype).bits, 4 * rows * size)
    if columns**2 > most or not 1 / safe_limit(x) < matrix.root * matrix.root < safe_limit(x):
        return None
    gram = x.mT @ x
    gram *= matrix.root**-4
    return gram
