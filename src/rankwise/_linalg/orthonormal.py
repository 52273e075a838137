"""Orthonormal columns for a thin block."""

import math

from .._arrays.backend import Array, namespace
from .._arrays.dtypes import cast, widen
from .._arrays.scaling import unit_of


def orthonormal(block: Array) -> Array:
    """Q of block = QR.

    Shifted Cholesky QR (Fukaya and others, 2020) is several times quicker than Householder's,
    which is kept for columns that are nearly dependent.
    """
    xp, (rows, columns), q = namespace(block), block.shape, widen(block)
    identity = xp.eye(columns, dtype=q.dtype, device=q.device)
    shift = 4 * columns * math.sqrt(rows) * float(xp.finfo(q.dtype).eps)
    gram = q.mT @ q
    scales = 1 / unit_of(xp.sqrt(xp.linalg.diagonal(gram)))
    shifted = gram * scales * scales[:, None] + shift * identity
    q = q @ (scales[:, None] * xp.linalg.inv(xp.linalg.cholesky(shifted)).mT)
    gram = q.mT @ q
    defect = float(xp.linalg.matrix_norm(gram - identity))
    if not defect < 0.5:
        return xp.linalg.qr(block)[0]
    if defect > float(xp.finfo(block.dtype).eps):
        q = q @ xp.linalg.inv(xp.linalg.cholesky(gram)).mT
    return cast(q, block.dtype)
