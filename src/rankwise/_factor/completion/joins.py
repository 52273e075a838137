"""How well the observed entries tie the rows and columns together."""

import math

import numpy as np

from ..._arrays.backend import like, namespace
from .loss import Loss

_LOOSE = 0.65  # of a contrast between two groups of lines, what survives one step of the walk
_PROBES, _STEPS = 8, 8


def is_loosely_joined(loss: Loss) -> bool:
    """Whether a random walk over the entries mixes slowly, as in a band or a chain of blocks.

    This is a power iteration for the second singular value of the normalised pattern.
    """
    xp, (m, n) = namespace(loss.col_counts), loss.shape
    by_chance = (math.sqrt(m) + math.sqrt(n)) / math.sqrt(loss.count)
    limit = max(_LOOSE, 1.5 * by_chance)
    if limit >= 1 or _has_a_hub(loss):
        return False
    weights = loss.col_counts / loss.count
    rows, cols = (like(np.maximum(a.counts, 1)[:, None], weights) for a in (loss.rows, loss.cols))
    probes, left, kept = like(np.random.default_rng(0).normal(size=(n, _PROBES)), weights), 1.0, 1.0
    for step in range(_STEPS):
        probes = probes - weights @ probes
        kept = math.sqrt(float(xp.mean(weights @ probes**2)))
        left *= kept
        if left < limit ** (2 * step) / math.sqrt(10 * n):  # a slow contrast would have lasted
            return False
        probes = loss.cols.gather_sums(loss.rows.gather_sums(probes / kept) / rows) / cols
    return kept > limit**2


def _has_a_hub(loss: Loss) -> bool:
    """Whether the fullest row shares a column with nearly every other."""
    xp, counts = namespace(loss.row_counts), loss.rows.counts
    fullest = like((np.arange(len(counts)) == np.argmax(counts))[:, None], loss.row_counts)
    shared = loss.rows.gather_sums(loss.cols.gather_sums(fullest))
    return int(xp.count_nonzero(shared)) > 0.95 * len(counts)
