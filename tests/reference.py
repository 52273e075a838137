"""The formulas written directly in float64 NumPy and SciPy, sharing no code with the package."""

from functools import cache

import numpy as np
from scipy import integrate, optimize, special, stats


def orthonormal(rng, rows, columns):
    return np.linalg.qr(rng.normal(size=(rows, columns)))[0]


def with_spectrum(rng, shape, values):
    m, n = shape
    return (orthonormal(rng, m, len(values)) * values) @ orthonormal(rng, n, len(values)).T


def spiked(rng, shape, strengths, sigma=1.0):
    """Noise plus spikes, whose strengths are in units of the detection threshold."""
    threshold = (shape[0] * shape[1]) ** 0.25
    signal = with_spectrum(rng, shape, np.asarray(strengths, float) * threshold)
    return sigma * (signal + rng.normal(size=shape))


def singular_values(x):
    return np.linalg.svd(x, compute_uv=False)


def ranks_and_norms(x):
    s = singular_values(x)
    return {
        "stable_rank": np.sum(s**2) / s[0] ** 2,
        "effective_rank": np.exp(stats.entropy(s)),
        "hard_rank": np.sum(s**2 > 1e-5 * s[0] ** 2),
        "frobenius_norm": np.linalg.norm(x),
        "spectral_norm": s[0],
        "nuclear_norm": s.sum(),
    }


def mp_cdf(e, aspect):
    """The Marchenko-Pastur density, integrated numerically over the square root of e."""
    lower, upper = (1 - aspect**0.5) ** 2, (1 + aspect**0.5) ** 2

    def density(t):
        return np.sqrt(max((upper - t * t) * (t * t - lower), 0)) / (np.pi * aspect * t)

    return integrate.quad(density, lower**0.5, e**0.5, epsabs=1e-12)[0] if e > lower else 0.0


def tracy_widom_tail(s, beta=1):
    """P(TW > s) as a Fredholm determinant, by Bornemann's quadrature."""
    nodes, weights = np.polynomial.legendre.leggauss(80)
    nodes, roots = 12 * (nodes + 1), np.sqrt(12 * weights)
    kernel = np.outer(roots, roots) * special.airy(s + nodes[:, None] + nodes)[0]
    return -np.expm1(np.log1p(-(np.linalg.eigvalsh(kernel) ** beta)).sum())


@cache
def tracy_widom_quantile(alpha, beta=1):
    return optimize.brentq(lambda s: np.log(tracy_widom_tail(s, beta) / alpha), -4.8, 15)


def noise_edge(shape, k):
    a, b = (np.sqrt(side - k - 0.5) for side in shape)
    return np.sqrt((a + b) ** 2 + tracy_widom_quantile(0.01) * (a + b) * np.cbrt(1 / a + 1 / b))


def count_spikes(s, shape, sigma):
    return next((k for k, value in enumerate(s) if value <= sigma * noise_edge(shape, k)), len(s))


def bulk_fit(x, sigma=None):
    """The documented fit, for a matrix whose noise is well above rounding."""
    s, (short, long) = singular_values(x), sorted(x.shape)
    aspect, most = short / long, short if sigma else short // 2
    lower, upper = (1 - aspect**0.5) ** 2, (1 + aspect**0.5) ** 2

    def noise_beyond(k):
        return np.sqrt(np.sum(s[k:] ** 2) / ((long - k) * (short - k)))

    if sigma is None:
        median = optimize.brentq(lambda e: mp_cdf(e, aspect) - 0.5, lower, upper)
        sigma = np.sqrt(np.median(s**2) / (long * median))
        for _ in range(2):
            k = min(count_spikes(s, x.shape, sigma), most)
            if k and s[k - 1] <= noise_beyond(k - 1) * noise_edge(x.shape, k - 1):
                k -= 1
            sigma = noise_beyond(k)
    e = s**2 / (long * sigma**2)
    bulk = e[(e >= lower) & (e <= upper)]
    cdf = np.vectorize(lambda value: mp_cdf(value, aspect))
    return {
        "mp_sigma": sigma,
        "mp_spikes": min(count_spikes(s, x.shape, sigma), most),
        "mp_ks": stats.ks_1samp(bulk, cdf).statistic if bulk.size else 1.0,
        "mp_soft_rank": min(1, upper / e[0]),
    }


def threshold_and_balance(u, v, eta, lam):
    keep = (u**2).sum(0) + (v**2).sum(0) > 4 * eta * lam
    u, v = u * keep, v * keep
    for j in np.flatnonzero(u.any(0) & v.any(0)):
        a = np.sqrt(np.linalg.norm(v[:, j]) / np.linalg.norm(u[:, j]))
        u[:, j], v[:, j] = u[:, j] * a, v[:, j] / a
    return u, v, keep


def factor_step(u, v, x, eta, lam, mu):
    u = u - eta * ((u @ v.T - x) @ v + mu * u)
    v = v - eta * ((u @ v.T - x).T @ u + mu * v)
    return threshold_and_balance(u, v, eta, lam)


def objective(x, u, v, lam, mu):
    ridge = mu / 2 * (np.sum(u**2) + np.sum(v**2))
    return np.sum((x - u @ v.T) ** 2) / 2 + ridge + 2 * lam * u.shape[1]


def optimum(x, lam=0.0, mu=0.0, max_rank=None):
    """The known minimum: its rank, its product and its objective."""
    left, s, right = np.linalg.svd(x, full_matrices=False)
    rank = int(np.sum(np.maximum(s - mu, 0)[:max_rank] ** 2 > 4 * lam))
    root = np.sqrt(s[:rank] - mu)
    u, v = left[:, :rank] * root, right[:rank].T * root
    return rank, u @ v.T, objective(x, u, v, lam, mu)
