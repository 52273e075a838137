"""Measure how a residual's variance differs between rows and between columns, and even it out."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._arrays.backend import like, to_host
from .._linalg.leading import Wanted, leading_triplets
from .._linalg.matrix import Matrix
from .._linalg.subspace import Floats

Mask: TypeAlias = NDArray[np.bool_]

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

    @property
    def spread(self) -> float:
        """About 1 where the ratios differ by chance, and near 0 once they have been equalised."""
        return float(np.mean(self._scores**2))

    @property
    def differ(self) -> bool:
        """By more than chance, all together or in one loud line."""
        count = len(self._scores)
        loudest = math.sqrt(2 * math.log(1000 * count))
        return self.spread > 1 + 4 * math.sqrt(2 / count) or bool(self._scores.max() > loudest)


class Residual:
    """What is left of a matrix once up to `pairs` leading pairs are taken out."""

    def __init__(self, matrix: Matrix, pairs: int, live: list[Mask]) -> None:
        u, s, v, _ = leading_triplets(matrix, Wanted(pairs), seed=0)
        weights = like(s, u)
        errors = matrix.row_errors(u * weights, v), matrix.T.row_errors(v * weights, u)
        self.s, self.live = s, live
        self.errors = [_on_host(side) for side in errors]
        self.vectors = [_on_host(side) for side in (u, v)]
        self.shares = [side**2 for side in self.vectors]

    def variances(self, pairs: int) -> list[Variances]:
        """Of the rows and of the columns, with only the first `pairs` taken out."""
        sides = []
        for errors, shares, live, across in zip(
            self.errors, self.shares, self.live, self.live[::-1], strict=True
        ):
            left = _left(shares[:, :pairs].sum(axis=1))
            variance = (errors + shares[:, pairs:] @ self.s[pairs:] ** 2) / left
            ratios = np.where(live, np.clip(variance / variance[live].mean(), 1e-30, None), 1.0)
            sides.append(Variances(ratios, live, max(int(across.sum()) - pairs, 1)))
        return sides

    def is_even(self) -> bool:
        """Whether no line is louder than chance allows, not even one that the pairs absorbed."""
        if any(side.differ for side in self.variances(len(self.s))):
            return False
        leverages = [shares.sum(axis=1) for shares in self.shares]
        for here, there in ((0, 1), (1, 0)):
            # A loud line is loud all along. A spike on one entry is loud only where lines cross.
            lines = self.vectors[here][leverages[here] > 0.9] * self.s
            along = lines @ self.vectors[there][leverages[there] < 0.5].T
            if np.any(np.sum(along**2, axis=1) > 3 * self.errors[here][self.live[here]].mean()):
                return False
        return True

    def certain_pairs(self) -> int:
        """How many leading pairs no noise could explain, however uneven it is.

        The norm of independent noise stays near its largest row norm plus its largest column norm
        (Bandeira and van Handel, 2016).
        """
        bound = np.zeros(len(self.s))
        for errors, shares in zip(self.errors, self.shares, strict=True):
            later = np.cumsum((shares * self.s**2)[:, ::-1], axis=1)[:, ::-1]
            left = _left(np.cumsum(shares, axis=1) - shares)
            bound += np.sqrt(((errors[:, None] + later) / left).max(axis=0))
        return int(np.max(np.flatnonzero(self.s > bound) + 1, initial=0))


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
        self._certain = max(self._certain, residual.certain_pairs())
        sides = residual.variances(min(self._certain, len(residual.s)))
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
    """The share of a line's noise that stays in the residual; the fit takes the rest."""
    return np.maximum(1 - leverage, 1e-6)


def _on_host(x: Any) -> Floats:
    return to_host(x).astype(np.float64)
