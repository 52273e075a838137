"""The obvious few lines of NumPy: each formula written directly, with no check of its input."""

import numpy as np

TRACY_WIDOM = 2.0234  # exceeded with probability 0.01


def stable_rank(s, shape):
    return np.sum(s**2, axis=-1) / s[..., 0] ** 2


def effective_rank(s, shape):
    p = s / s.sum(axis=-1, keepdims=True)
    return np.exp(-np.sum(p * np.log(p + 1e-300), axis=-1))


def hard_rank(s, shape):
    return np.sum(s**2 > 1e-5 * s[..., :1] ** 2, axis=-1)


def bulk_cdf(e, y):
    angle = np.arccos(np.clip((1 + y - e) / (2 * y**0.5), -1, 1))
    sine, cosine = y**0.5 * np.sin(angle), y**0.5 * np.cos(angle)
    return (sine + y * angle - (1 - y) * np.arctan2(sine, 1 - cosine)) / (np.pi * y)


def noise(s, shape):
    """The noise variance and the spike count of one matrix: the median, corrected twice."""
    (short, long), energy = sorted(shape), s**2
    y, k = short / long, np.arange(short)
    grid = np.linspace((1 - y**0.5) ** 2, (1 + y**0.5) ** 2, 200)
    variance = np.median(energy) / long / np.interp(0.5, bulk_cdf(grid, y), grid)
    a, b = np.sqrt(long - k - 0.5), np.sqrt(short - k - 0.5)
    edges = (a + b) ** 2 + TRACY_WIDOM * (a + b) * np.cbrt(1 / a + 1 / b)
    for _ in range(2):
        spikes = min(np.argmin(energy > variance * edges), short // 2)
        variance = energy[spikes:].sum() / ((long - spikes) * (short - spikes))
    return variance, min(np.argmin(energy > variance * edges), short // 2)


def mp_fit(s, shape):
    if s.ndim > 1:
        return tuple(np.array([mp_fit(one, shape) for one in s]).T)
    (variance, spikes), y = noise(s, shape), min(shape) / max(shape)
    e, lower, upper = s[::-1] ** 2 / max(shape) / variance, (1 - y**0.5) ** 2, (1 + y**0.5) ** 2
    cdf = bulk_cdf(e[(e >= lower) & (e <= upper)], y)
    steps = np.linspace(0, 1, len(cdf) + 1)
    ks = np.maximum(cdf - steps[:-1], steps[1:] - cdf).max(initial=0)
    return variance**0.5, variance * lower, variance * upper, ks, spikes, min(1, upper / e[-1])


def power_law_fit(s, shape):
    """Every tail at once, in an M x M table."""
    if s.ndim > 1:
        return tuple(np.array([power_law_fit(one, shape) for one in s]).T)
    e = s**2 / max(shape) + 1e-300
    logs, size = np.log(e), np.arange(1, len(e) + 1)
    slope = size / (np.cumsum(logs) - size * logs + 1e-300)
    gaps = np.exp(-slope[:, None] * np.abs(logs - logs[:, None])) - size / size[:, None]
    ks = np.where(size >= 10, np.abs(np.tril(gaps)).max(axis=1), np.inf)
    best = np.argmin(ks)
    return 1 + slope[best], e[best], ks[best], size[best], slope[best] / size[best] ** 0.5


def measure(s, shape):
    ranks = (rank(s, shape) for rank in (stable_rank, effective_rank, hard_rank))
    norms = np.linalg.norm(s, axis=-1), s[..., 0], s.sum(axis=-1)
    return *ranks, *mp_fit(s, shape)[2:], *power_law_fit(s, shape)[:3], *norms


def signal_rank(x, svd):
    """Count the spikes, and rescale while the residual's rows or columns differ by 5 deviations."""
    if x.ndim > 2:
        return np.array([signal_rank(one, svd) for one in x])
    for _ in range(12):
        u, s, vt = svd(x)
        rank = noise(s, x.shape)[1]
        squares = (x - (u[:, :rank] * s[:rank]) @ vt[:rank]) ** 2
        rows, columns = (squares.mean(axis) / squares.mean() for axis in (1, 0))
        if max(rows.std() * len(columns) ** 0.5, columns.std() * len(rows) ** 0.5) < 5:
            break
        x = x / np.sqrt(rows[:, None] * columns)
    return rank


def factors(x, u, s, vt, rank):
    """Balanced factors, and their loss: from the residual where the short form cancels."""
    root, energy = np.sqrt(s[:rank]), np.vdot(x, x)
    u, v, rest = u[:, :rank] * root, vt[:rank].T * root, energy - np.sum(s[:rank] ** 2)
    if rest < 1e3 * np.finfo(x.dtype).eps * energy:
        rest = np.linalg.norm(x - u @ v.T) ** 2
    return u, v, rest / 2


def joint_prune(u, v, eta, lam):
    keep = np.sum(u**2, axis=0) + np.sum(v**2, axis=0) > 4 * eta * lam
    return u * keep, v * keep, keep


def balance(u, v):
    a = ((v**2).sum(0) / (u**2).sum(0)) ** 0.25
    return u * a, v / a


def both_without_masks(u, v, eta, lam):
    left, right = (u**2).sum(0), (v**2).sum(0)
    a, keep = (right / left) ** 0.25, left + right > 4 * eta * lam
    return u * (a * keep), v * (keep / a), keep


def step_without_residual(u, v, x, eta, lam, mu):
    u = u - eta * (u @ (v.T @ v) - x @ v + mu * u)
    v = v - eta * (v @ (u.T @ u) - x.T @ u + mu * v)
    return both_without_masks(u, v, eta, lam)


def threshold_and_balance(u, v, eta, lam):
    keep = np.sum(u**2, axis=0) + np.sum(v**2, axis=0) > 4 * eta * lam
    u[:, ~keep] = 0
    v[:, ~keep] = 0
    u_norms, v_norms = np.linalg.norm(u, axis=0), np.linalg.norm(v, axis=0)
    both = (u_norms > 0) & (v_norms > 0)
    a = np.sqrt(v_norms[both] / u_norms[both])
    u[:, both] *= a
    v[:, both] /= a
    return u, v, keep


def factor_step(u, v, x, eta, lam, mu):
    u = u - eta * ((u @ v.T - x) @ v + mu * u)
    v = v - eta * ((u @ v.T - x).T @ u + mu * v)
    return threshold_and_balance(u, v, eta, lam)


def rank_path(x, lambdas, init, eta, steps, mu):
    """The rank and the loss of each stage."""
    (u, v), stages = init, []
    for lam in lambdas:
        for _ in range(steps):
            u, v, keep = factor_step(u, v, x, eta, lam, mu)
        stages.append((int(keep.sum()), np.sum((x - u @ v.T) ** 2) / 2))
    return stages
