"""The reference method: gradient steps of one fixed size, each followed by the threshold."""

import math
from collections.abc import Iterator
from functools import cache, lru_cache

from .._arrays.backend import Array, computing_on, like, matmul_for, namespace
from .._arrays.dtypes import promote, widen
from .._arrays.host import through_numpy
from .._arrays.intake import as_number, as_real_matrix, check_finite
from .._linalg.leading import Wanted, leading_triplets
from .._linalg.matrix import Matrix
from .._linalg.misfit import squared_error
from .._linalg.reduce import total_squares
from .._linalg.subspace import Tick, no_tick
from .loop import Improve, descend
from .pairs import as_factors
from .problem import MISSING_ADVICE, check_fit
from .rescale import rescale
from .result import Factorization

_LONG_RUN = 50  # steps: enough to grow from a small start to where an unstable step shows


@through_numpy
def factor_step(
    u: Array, v: Array, x: Array, /, eta: float, lam: float, mu: float = 0.0
) -> tuple[Array, Array, Array]:
    """One step on |x - u v^T|_F^2 / 2 + mu (|u|_F^2 + |v|_F^2) / 2 + 2 lam (active pairs).

    A gradient step of size eta on u, then one on v using the new u, then
    `threshold_and_balance`. Returns new u and v of the same shapes, and `keep`.
    """
    (u, v), x = as_factors(u, v), as_real_matrix(x, "x", sparse=True)
    check_fit(u, v, x, "u and v")
    eta, lam = as_number(eta, "eta", positive=True), as_number(lam, "lam")
    mu = as_number(mu, "mu")
    u, v, x = promote(u, v, x)
    with computing_on(x):
        new_u, new_v, keep, finite = rescale(*gradient_step(x, eta, mu)(u, v), lam)
        if not finite or u.shape[1] == 0:  # any NaN in the input has spread to the factors
            check_finite(u, "u")
            check_finite(v, "v")
            matrix = Matrix.of(x, "x", MISSING_ADVICE)
            if not finite:
                raise _divergence(matrix, u, v, eta, mu)
    return new_u, new_v, keep


def gradient_step(x: Array, eta: float, mu: float) -> Improve:
    """A step on u, then on v. The residual is never formed: times v, it is u (v^T v) - x v."""
    xp, times, transposed = namespace(x), matmul_for(x), x.mT
    size = like(eta, x)

    @lru_cache(maxsize=1)
    def decay(pairs: int) -> Array:
        return xp.eye(pairs, dtype=x.dtype, device=x.device) * (1 - eta * mu)

    def improve(u: Array, v: Array) -> tuple[Array, Array, float]:
        # eta goes in first: x v alone can overflow where eta x v does not.
        kept, step = decay(u.shape[1]), v * size
        u = times(u, kept - times(v.T, step))
        u += times(x, step)
        step = u * size
        v = times(v, kept - times(u.T, step))
        v += times(transposed, step)
        return u, v, eta

    return improve


def fixed_step_stages(
    matrix: Matrix,
    u: Array,
    v: Array,
    lambdas: list[float],
    mu: float,
    eta: float,
    steps: int,
    tick: Tick,
) -> Iterator[Factorization]:
    """`steps` steps at each lam, for x, u and v of one dtype."""
    step = gradient_step(matrix.x, eta, mu)

    def counted(u: Array, v: Array) -> tuple[Array, Array, float]:
        tick(1)
        return step(u, v)

    improve = step if tick is no_tick else counted
    first = u, v

    @cache
    def is_unstable() -> bool:
        frobenius = math.sqrt(matrix.energy) * matrix.root * matrix.root
        return eta * frobenius > 2 and eta * _top(matrix) > 2

    smooth = _Fit(matrix, u, v, mu).smooth
    for stage, lam in enumerate(lambdas, 1):
        pairs = u.shape[1]
        try:
            u, v = descend(improve, u, v, lam, steps)
        except FloatingPointError:
            raise _divergence(matrix, *first, eta, mu) from None
        fit = _Fit(matrix, u, v, mu)
        # A step that is small enough never raises the objective.
        saved = 2 * (pairs - u.shape[1]) * matrix.per_squared_unit(lam) if pairs > u.shape[1] else 0
        rose = not fit.smooth <= smooth + saved + 100 * matrix.eps * (matrix.energy + smooth)
        # Past eta s_1 = 2 the optimum repels: the run collapses, or swings for ever.
        converged, taken = fit.is_stationary(), stage * steps
        suspect = (pairs > 0 == u.shape[1]) or (not converged and taken >= _LONG_RUN)
        if rose or (suspect and is_unstable()):
            raise _divergence(matrix, *first, eta, mu)
        smooth = fit.smooth
        yield Factorization(
            u=u,
            v=v,
            lam=lam,
            mu=mu,
            loss=matrix.squared(fit.loss),
            objective=matrix.squared(smooth) + 2 * lam * u.shape[1],
            energy=matrix.share_explained(fit.loss),
            converged=converged,
            set_by=f"lam={lam:g}",
        )


class _Fit:
    """The loss, and the loss plus the ridge, of u and v, in the unit of the matrix."""

    def __init__(self, matrix: Matrix, u: Array, v: Array, mu: float) -> None:
        self.matrix, self.mu = matrix, mu / matrix.root / matrix.root
        self.u, self.v = u / matrix.root, v / matrix.root
        self.size = _squared_norm(self.u) + _squared_norm(self.v)
        self.loss = squared_error(matrix, self.u, self.v) / 2
        self.smooth = self.loss + self.mu / 2 * self.size

    def is_stationary(self) -> bool:
        """Whether the gradient is negligible beside its own terms, which are of size |x| |u|."""
        gradient = sum(
            _squared_norm(a @ (b.mT @ b) - matrix.times(b) + self.mu * a)
            for a, b, matrix in ((self.u, self.v, self.matrix), (self.v, self.u, self.matrix.T))
        )
        tolerance = max(1e-6, 100 * self.matrix.eps)
        return gradient <= tolerance**2 * self.matrix.energy * self.size


def _squared_norm(a: Array) -> float:
    return float(total_squares(widen(a)))


def _top(matrix: Matrix) -> float:
    """s_1 in the units of x."""
    return float(leading_triplets(matrix, Wanted(1), seed=0).s.sum()) * matrix.root * matrix.root


def _divergence(matrix: Matrix, u: Array, v: Array, eta: float, mu: float) -> ValueError:
    """Near the optimum the curvature is s_1 + mu. From a large start it is |u|^2 or |v|^2."""
    curvature = _top(matrix) + mu
    if eta * curvature <= 1:
        sides = [_top(Matrix.of(side, "init")) for side in (u, v)]
        curvature += max(side * side for side in sides)
    suggestion = min(0.5 / curvature, eta / 2)
    return ValueError(
        f"the run diverged: the step size eta={eta:g} is too large for this matrix and start. "
        f"Try eta={suggestion:.1g}"
    )
