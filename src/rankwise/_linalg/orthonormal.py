"""Orthonormal columns for a thin block."""

import math

from .._arrays.backend import Array, namespace
from .._arrays.dtypes import cast, eps_of, widen
from .._arrays.scaling import unit_of
from .reduce import total_squares


def orthonormal(block: Array) -> Array:
    """Q of block = QR.

    Shifted Cholesky QR (Fukaya and others, 2020) is several times quicker than Householder's,
    which is kept for columns that two rounds of it leave dependent.
    """
    xp, (rows, columns), q = namespace(block), block.shape, widen(block)
    identity = xp.eye(columns, dtype=q.dtype, device=q.device)
    shift = 4 * columns * math.sqrt(rows) * eps_of(q) * identity
    gram = q.mT @ q
    for _ in range(2):
        scales = 1 / unit_of(xp.sqrt(xp.linalg.diagonal(gram)))
        shifted = gram * scales * scales[:, None] + shift
        q = q @ (scales[:, None] * xp.linalg.inv(xp.linalg.cholesky(shifted)).mT)
        gram = q.mT @ q
        defect = math.sqrt(float(total_squares(gram - identity)))
        if defect <= eps_of(block):
            return cast(q, block.dtype)
        if defect < 0.5:
            return cast(q @ xp.linalg.inv(xp.linalg.cholesky(gram)).mT, block.dtype)
    return xp.linalg.qr(block)[0]
