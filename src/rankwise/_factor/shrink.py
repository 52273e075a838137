"""Denoise: shrink singular values for the least expected error (Gavish and Donoho, 2017)."""

import numpy as np

from .._arrays.backend import like, namespace, to_host
from .._arrays.dtypes import cast, widen
from .._linalg.leading import Triplets
from .._linalg.subspace import Floats
from .._spectral.signal import Signal


def shrunk_values(s: Floats, sigma: float, shape: tuple[int, int]) -> Floats:
    """The values of least Frobenius error under even noise of deviation sigma; 0 in the bulk."""
    m, n = shape
    beyond = np.maximum(s**2 - sigma**2 * (m + n), 0)
    return np.sqrt(np.maximum(beyond**2 - 4 * sigma**4 * m * n, 0)) / s


def denoised(triplets: Triplets, signal: Signal) -> Triplets:
    """The triplets of the estimate in the unit of x, from those of the equalised matrix."""
    u, s, v, converged = triplets
    t = shrunk_values(s, signal.sigma * float(s[:1].sum()), signal.shape)
    rank = int(np.sum(t > 0))
    u, t, v = u[:, :rank], t[:rank], v[:, :rank]
    if signal.scales is None or rank == 0:
        return Triplets(u, t, v, converged)

    # Undo the rescaling, then make the pairs orthogonal again.
    xp, dtype = namespace(u), u.dtype
    u, v = widen(u), widen(v)
    inverses = [np.where(side > 0, signal.equalised.root / side, 0.0) for side in signal.scales]
    left, left_core = xp.linalg.qr(u * like(inverses[0][:, None], u) * like(t, u))
    right, right_core = xp.linalg.qr(v * like(inverses[1][:, None], v))
    a, values, b = xp.linalg.svd(left_core @ right_core.mT)
    u, v = cast(left @ a, dtype), cast(right @ b.mT, dtype)
    return Triplets(u, to_host(values).astype(np.float64), v, converged)
