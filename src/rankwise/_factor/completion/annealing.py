"""Descend under a ridge that follows the residual: large at first, it falls as the fit improves.

Noise alone has singular values up to an `edge`, and a pair of value s gets the ridge
edge^2 / (edge + s). That removes what lies under the edge and hardly shrinks what is far above.
A removed pair is kept at a small size, where its sweeps are power iterations on the residual, so
it returns once the edge has fallen under it.

Rows and columns weigh in by their number of entries, which keeps skewed sampling from adding
pairs (Salakhutdinov and Srebro, 2010).
"""

import copy
import math
from dataclasses import replace
from functools import partial

import numpy as np

from ..._arrays.backend import Array, clip, like, namespace, to_host
from ..._arrays.dtypes import cast
from ..._linalg.subspace import Floats
from ..loop import descend
from .holdout import Holdout, Trial
from .model import Model, Offsets, orthogonalise

_SWEEPS_PER_LOOK = 2
_MOST_LOOKS = 200
_STALLED = 0.99  # of the last error
_EDGE = 0.8  # of the true edge: early on, the residual is mostly signal
_SMOOTHING = 0.2  # the share of a row's weight that does not depend on its count
_DORMANT, _STRONG = 0.05, 1.1  # in edges: the value of a removed pair, and of one that counts


def weights_of(counts: Array) -> Array:
    """Counts of entries, smoothed. They add up to 1."""
    return (1 - _SMOOTHING) * counts / namespace(counts).sum(counts) + _SMOOTHING / counts.shape[0]


class Annealing:
    """The model and the noise. Both stay on the device from one look to the next."""

    sizes: Floats
    at_rest: bool

    def __init__(self, holdout: Holdout, offsets: str) -> None:
        self.holdout, self.model = holdout, Model.blank(holdout.sample, offsets)
        self._restart()
        for _ in range(3):
            self.model = holdout.loss.sweep(self.model, 0.0, 0.0, relaxed=False)
            self._measure(like(0.0, self.model.u))

    @property
    def edge(self) -> Array:
        m, n = self.holdout.loss.shape
        reach = _EDGE * (math.sqrt(m) + math.sqrt(n)) / math.sqrt(self.holdout.loss.count)
        return reach * namespace(self.noise).sqrt(self.noise)

    @property
    def rank(self) -> int:
        """How many pairs stood above the noise at the last look."""
        return int(np.sum(self.sizes > _STRONG))

    def trial(self) -> Trial:
        return self.holdout.judge(self.model.astype(self.holdout.dtype), 0.0)

    def grow(self, block: int, random: np.random.Generator) -> None:
        self.model = self.model.grown(block, math.sqrt(_DORMANT * float(self.edge)), random)

    def branch(self, model: Model) -> "Annealing":
        """A run of its own, from this model."""
        other = copy.copy(self)
        other.model = model
        other._restart()
        return other

    def rest(self, until_full: bool = False) -> bool:
        """Sweep until nothing changes. With `until_full`, say whether it needs more pairs."""
        last_noise, last_error, last_size = math.inf, math.inf, 0.0
        for look in range(_MOST_LOOKS):
            noise, error = self.look(relaxed=look > 0)
            if until_full and 0 < self.rank == self.model.rank:
                return True
            size = float(self.sizes[self.rank :].max(initial=0))
            falling = error < _STALLED * last_error or noise < _STALLED**4 * last_noise
            self.at_rest = not (falling or size > max(1.4 * last_size, 1.5 * _DORMANT))
            if self.at_rest:
                break
            last_noise, last_error, last_size = noise, error, size
        return until_full and self.rank == self.model.rank - 1

    def look(self, relaxed: bool = True) -> tuple[float, float]:
        """Sweep, then read the noise, the held-out error and `sizes`: the pairs, in edges."""
        self.holdout.suit(float(self.noise))
        if self.model.u.dtype != self.holdout.dtype:
            self._restart()
        improve = partial(self._improve, relaxed=relaxed)
        u, v = descend(improve, self.model.u, self.model.v, 0.0, 1)
        self.model, xp = self.model.with_pairs(u, v), namespace(u)
        sizes = xp.sqrt(self.row_weights @ (u * u)) * xp.sqrt(self.col_weights @ (v * v))
        report = to_host(xp.concat([xp.stack([self.noise, self.error]), sizes / self.edge]))
        self.sizes = report[2:]
        return float(report[0]), float(report[1])

    def _improve(self, u: Array, v: Array, relaxed: bool) -> tuple[Array, Array, float]:
        """A look's sweeps share one rotation, since its decompositions make a GPU wait."""
        xp, loss, edge = namespace(u), self.holdout.loss, self.edge
        u_size, v_size = xp.sqrt(self.row_weights @ (u * u)), xp.sqrt(self.col_weights @ (v * v))
        ridge = loss.count * edge * (edge / (edge + u_size * v_size))
        tilt = xp.where((u_size > 0) & (v_size > 0), v_size / u_size, 1.0)
        u_ridge = self.row_weights[:, None] * (ridge * tilt)
        v_ridge = self.col_weights[:, None] * (ridge / tilt)
        model = self.model.with_pairs(u, v)
        for _ in range(_SWEEPS_PER_LOOK):
            model = loss.sweep(model, u_ridge, v_ridge, relaxed)
        a, s, b = orthogonalise(model.u, model.v, self.row_weights, self.col_weights)
        s = cast(s, u.dtype)
        root = xp.sqrt(xp.maximum(s, _DORMANT * edge))
        u, v = model.u @ (cast(a, u.dtype) * root), model.v @ (cast(b, u.dtype) * root)
        self.model = model.with_pairs(u, v)
        self._measure(xp.sum(s / (s + edge * (edge / (edge + s)))))
        return u, v, 1.0

    def _measure(self, pairs: Array) -> None:
        """Estimate the noise, for a fit with the freedom of this many unshrunk pairs."""
        holdout, model, loss, xp = self.holdout, self.model, self.holdout.loss, namespace(pairs)
        freedom = -pairs * pairs
        for counts, offsets in ((loss.row_counts, model.rows), (loss.col_counts, model.cols)):
            each = pairs if offsets is None else pairs + counts / (counts + offsets.ridge)
            freedom = freedom + xp.sum(xp.minimum(counts, each))
        left = clip(1 - freedom / loss.count, low=0.01)
        fitted = xp.mean(model.residual(holdout.sample) ** 2)
        squares = model.residual(holdout.held_out) ** 2 + holdout.floor
        # The mean held-out error overstates the noise, since lines with few entries rule it.
        # Its geometric mean understates it, but does not fall to 0 when the block overfits.
        self.error, least = xp.mean(squares), xp.exp(xp.mean(xp.log(squares)))
        self.noise = xp.minimum(xp.maximum(fitted / left, least), self.error)
        self.model = replace(
            model,
            rows=model.rows and _reweighed(model.rows, loss.row_counts, self.noise),
            cols=model.cols and _reweighed(model.cols, loss.col_counts, self.noise),
        )

    def _restart(self) -> None:
        """Take on the present precision, and measure the model afresh."""
        loss, dtype = self.holdout.loss, self.holdout.dtype
        self.row_weights, self.col_weights = map(weights_of, (loss.row_counts, loss.col_counts))
        self.model = self.model.astype(dtype)
        self._measure(like(float(self.model.rank), self.model.u))


def _reweighed(offsets: Offsets, counts: Array, noise: Array) -> Offsets:
    """With the ridge that their spread suggests: the noise over their variance (MacKay, 1992)."""
    xp = namespace(counts)
    known = xp.sum(counts / (counts + offsets.ridge))
    spread = xp.sum(offsets.values**2) / known
    ridge = noise / (spread + noise / (100 * xp.max(counts)))
    return Offsets(offsets.values, xp.where(spread > 0, ridge, offsets.ridge))
