"""Measure how a residual's variance differs between rows and between columns, and even it out."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._arrays.backend import Array, like, to_host
from .._arrays.blocks import fold_rows
from .._linalg.leading import Wanted, leading_triplets
from .._linalg.matrix import Matrix
from .._linalg.misfit import line_errors
from .._linalg.subspace import Floats

Mask: TypeAlias = NDArray[np.bool_]

SOME_PAIRS = 20  # taken out before the rank of the signal is known

_MARGIN = 1.1
_SETTLED = 0.2  # of the spread that chance alone leaves


@dataclass(frozen=True)
class Variances:
    """The residual variance of each row (or column) over their mean; 1 for an empty one."""

    ratios: Floats
    live: Mask
    freedom: int  # of each estimate

    @cached_property
    def _scores(self) -> Floats:
        """Standard normal if the noise is even: Wilson and Hilferty's cube root of chi-squared."""
        variance = 2 / (9 * self.freedom)
        return (np.cbrt(self.ratios[self.live]) - 1 + variance) / math.sqrt(variance)

    @cached_property
    def spread(self) -> float:
        """About 1 where the ratios differ by chance, and near 0 once they have been equalised."""
        return float(self._scores @ self._scores) / len(self._scores)

    @property
    def differ(self) -> bool:
        """By more than chance, all together or in one loud line."""
        count = len(self._scores)
        loudest = math.sqrt(2 * math.log(1000 * count))
        return self.spread > 1 + 4 * math.sqrt(2 / count) or bool(self._scores.max() > loudest)


class Residual:
    """What is left of a matrix once up to `pairs` leading pairs are taken out."""

    def __init__(self, matrix: Matrix, pairs: int, live: list[Mask]) -> None:
        u, s, v, _ = self.triplets = leading_triplets(matrix, Wanted(pairs), seed=0)
        errors = line_errors(matrix, u, v * like(s, v))
        self.s, self.live = s, live
        self.errors = [to_host(side).astype(np.float64) for side in errors]
        self.vectors = [to_host(side) for side in (u, v)]

    @classmethod
    def of(cls, matrix: Matrix, pairs: int, live: list[Mask]) -> "Residual":
        """With fewer pairs where those after the first few are only loud lines."""
        if pairs > 2 * SOME_PAIRS:
            few = cls(matrix, SOME_PAIRS, live)
            if few._loudest_lines[:, -1].max() > 0.9 * few.s[-1]:
                return few
        return cls(matrix, pairs, live)

    def _leverages(self, pairs: int) -> list[Floats]:
        """The share of each line's noise that the first pairs take with them."""
        return [np.vecdot(side[:, :pairs], side[:, :pairs]) for side in self.vectors]

    def variances(self, pairs: int, capped: bool = False) -> list[Variances]:
        """Of the rows and of the columns, with only the first `pairs` taken out."""
        sides = []
        for i, leverage in enumerate(self._leverages(pairs)):
            later, live = self.vectors[i][:, pairs:], self.live[i]
            energy = self.errors[i] + np.einsum("ij,ij,j->i", later, later, self.s[pairs:] ** 2)
            variance = energy / _left(leverage)
            ratios = variance / max(variance[live].sum() / np.count_nonzero(live), 1e-300)
            # A line that holds a pair by itself shows no noise. Scale it to a leverage of 0.8.
            least = leverage / (4 * _left(leverage)) if capped else 0.0
            ratios = np.where(live, np.maximum(ratios, least + 1e-30), 1.0)
            freedom = max(int(np.count_nonzero(self.live[1 - i])) - pairs, 1)
            sides.append(Variances(ratios, live, freedom))
        return sides

    def absorbs_a_line(self, pairs: int) -> bool:
        return any(leverage.max() > 0.9 for leverage in self._leverages(pairs))

    def is_even(self) -> bool:
        """Whether no line is louder than chance allows, not even one that the pairs absorbed."""
        if any(side.differ for side in self.variances(len(self.s))):
            return False
        if not self.absorbs_a_line(len(self.s)):
            return True
        leverages = self._leverages(len(self.s))
        for here, there in ((0, 1), (1, 0)):
            # A loud line is loud all along. A spike on one entry is loud only where lines cross.
            lines = self.vectors[here][leverages[here] > 0.9] * self.s
            along = (lines @ self.vectors[there].T)[:, leverages[there] < 0.5]
            if np.any(np.sum(along**2, axis=1) > 3 * self.errors[here][self.live[here]].mean()):
                return False
        return True

    def certain_pairs(self) -> int:
        """How many leading pairs no noise could explain, however uneven it is.

        The norm of independent noise stays near its largest row norm plus its largest column norm
        (Bandeira and van Handel, 2016).
        """
        (clear,) = np.nonzero(self.s > _MARGIN * self._loudest_lines.sum(axis=0))
        return int(np.max(clear + 1, initial=0))

    @cached_property
    def _loudest_lines(self) -> Floats:
        """The largest row norm, and the largest column norm, once 0, 1, ... pairs are out."""

        def of_block(vectors: Floats, errors: Floats) -> Array:
            shares = vectors.astype(np.float64) ** 2
            later = np.cumsum((shares * self.s**2)[:, ::-1], axis=1)[:, ::-1]
            left = _left(np.cumsum(shares, axis=1) - shares)
            return ((errors[:, None] + later) / left).max(axis=0)

        sides = zip(self.vectors, self.errors, strict=True)
        return np.sqrt(
            [fold_rows(vectors, of_block, np.maximum, errors) for vectors, errors in sides]
        )


class Equaliser:
    """Factors for the rows and columns that make the noise even, improved a round at a time."""

    def __init__(self, live: list[Mask]) -> None:
        self._live = live
        self._variances = [np.ones(len(alive)) for alive in live]
        self._certain, self._spread = 0, math.inf

    @property
    def scales(self) -> tuple[Floats, Floats]:
        """0 for an empty line."""
        rows, columns = (a / np.sqrt(v) for a, v in zip(self._live, self._variances, strict=True))
        return rows, columns

    def adjust(self, residual: Residual) -> bool:
        """Learn from the residual under the present scales. False if they need no change."""
        # A pair that is really a loud line would hide it, so only certain pairs are taken out.
        # Rescaling keeps the rank of the signal: a pair that was certain stays so.
        pairs = min(max(self._certain, residual.certain_pairs()), len(residual.s))
        self._certain = 0 if residual.absorbs_a_line(pairs) else pairs
        sides = residual.variances(pairs, capped=True)
        spread = max(side.spread for side in sides)
        # Where rows and columns correct the same fault, full steps on both overshoot.
        step, self._spread = 1.0 if spread < self._spread / 2 else 0.5, spread
        changed = False
        for variance, side in zip(self._variances, sides, strict=True):
            if side.differ or (side.spread > _SETTLED and np.ptp(variance) > 0):
                variance *= side.ratios**step
                changed = True
        return changed


def _left(leverage: Floats) -> Floats:
    return np.maximum(1 - leverage, 1e-6)
