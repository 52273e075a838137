"""Plain NumPy: the solver's formulas written directly, with the residual and boolean masks."""

import numpy as np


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


def rank_path(x, lambdas, init, eta, steps, mu):
    """The rank and the loss of each stage."""
    (u, v), stages = init, []
    for lam in lambdas:
        for _ in range(steps):
            u = u - eta * ((u @ v.T - x) @ v + mu * u)
            v = v - eta * ((u @ v.T - x).T @ u + mu * v)
            u, v, keep = threshold_and_balance(u, v, eta, lam)
        stages.append((int(keep.sum()), np.sum((x - u @ v.T) ** 2) / 2))
    return stages
