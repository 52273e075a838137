"""Every function on every kind of input, beside the obvious lines of NumPy or PyTorch."""

import time
from dataclasses import dataclass, replace
from functools import partial

import jax
import ml_dtypes
import numpy as np
import plain
import torch
from scipy.sparse.linalg import svds
from timing import Table, duration, typical_seconds

import rankwise as rw

ALLOWANCE = 50e-6  # seconds a call, for checking the input
METRICS = [
    "spectrum",
    "stable_rank",
    "effective_rank",
    "hard_rank",
    "mp_fit",
    "power_law_fit",
    "measure",
]
BARE_GRAM = "`spectrum`, over a bare Gram matrix"
LIBRARIES = {"NumPy": lambda a: a, "PyTorch": torch.as_tensor, "JAX": jax.numpy.asarray}


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...] = (900, 600)
    dtype: str = "float64"
    spectrum: str = "spiked"
    layout: str = "C"
    library: str = "NumPy"

    def __str__(self):
        _, *traits = vars(self).items()
        unusual = [value for key, value in traits if value != getattr(Case, key)]
        return ", ".join([" x ".join(map(str, self.shape)), *unusual])

    @property
    def rank(self):
        return min(max(min(self.shape[-2:]) // 16, 2), 32)

    def values(self):
        rng, (*stack, m, n) = np.random.default_rng(sum(self.shape)), self.shape
        inner = min(m, n) if self.spectrum == "decaying" else self.rank
        left, right = rng.normal(size=(*stack, m, inner)), rng.normal(size=(*stack, inner, n))
        if self.spectrum == "decaying":
            left, right = np.linalg.qr(left)[0], np.linalg.qr(right.mT)[0].mT
            left *= np.geomspace(1, 1e-8, inner)
        x = left @ right
        if self.spectrum == "spiked":
            x += rng.normal(size=self.shape)
        return x

    def arranged(self, values):
        """The values as this case stores them: as a NumPy array, and as the library's."""
        x = values.astype(ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype)
        if self.layout == "Fortran order":
            x = np.asfortranarray(x)
        if self.layout == "strided":
            x = np.repeat(x, 2, axis=-1)[..., ::2]
        return x, as_tensor(x) if self.library == "PyTorch" else LIBRARIES[self.library](x)

    def returned(self, result):
        """A peer's result, in the library of the input."""
        convert = LIBRARIES[self.library]
        return tuple(map(convert, result)) if isinstance(result, tuple) else convert(result)


def as_tensor(x):
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


MEDIUM, SINGLE = Case(), Case(dtype="float32")
CASES = [
    *(Case((side, side)) for side in (8, 32, 128, 512, 2048)),
    *(
        replace(SINGLE, shape=shape)
        for shape in [(300, 200), (30_000, 100), (100, 30_000), (2000, 64, 64)]
    ),
    MEDIUM,
    SINGLE,
    Case(dtype="bfloat16"),
    *(replace(SINGLE, layout=layout) for layout in ("Fortran order", "strided")),
    *(
        Case(shape, dtype, spectrum)
        for spectrum in ("rank-deficient", "decaying")
        for shape, dtype in [
            ((100, 60), "float64"),
            ((900, 600), "float64"),
            ((900, 600), "float32"),
            ((30_000, 100), "float64"),
        ]
    ),
    *(
        replace(SINGLE, shape=shape, library=library)
        for library in ("PyTorch", "JAX")
        for shape in [(8, 8), (100, 60), (900, 600)]
    ),
    Case(dtype="bfloat16", library="PyTorch"),
]


def decomposers(x, numpy_routine, torch_routine):
    """The routine in each library and precision that could serve x, each given the tall side."""

    def in_numpy(x):
        return numpy_routine(x.astype(np.float64, copy=False))

    def in_torch(dtype, x):
        return torch_routine(as_tensor(x).to(dtype))

    precisions = [torch.float64] + [torch.float32] * (x.dtype != np.float64)
    return [in_numpy, *(partial(in_torch, dtype) for dtype in precisions)]


def tall(x):
    return x if x.shape[-2] >= x.shape[-1] else x.mT


def metric_contests(case, x, given):
    """For each function: our call, and the peers that are as accurate on this input."""
    routines = decomposers(x, np.linalg.svdvals, lambda t: torch.linalg.svdvals(t).double().numpy())
    found, shape = [routine(tall(x)) for routine in routines], x.shape[-2:]
    tolerance, exact = 1e-9 if case.dtype == "float64" else 1e-5, found[0]

    def is_accurate(s, judges):
        near = np.all(np.abs(s - exact) <= tolerance * exact[..., :1])
        pairs = ((judge(s, shape), judge(exact, shape)) for judge in judges)
        return near and all(np.allclose(a, b, tolerance, 0) for a, b in pairs)

    def run(formula, routine):
        return case.returned(formula(routine(tall(x)), shape))

    def values():
        return rw.spectrum(given).singular_values

    assert is_accurate(np.asarray(values(), float), [plain.stable_rank, plain.effective_rank]), case
    # Rounding is no noise level, and the fits ignore it.
    sigma = [] if case.spectrum == "rank-deficient" else [lambda *of: plain.mp_fit(*of)[0]]
    fits = {"mp_fit": sigma, "power_law_fit": [], "measure": [plain.effective_rank, *sigma]}
    for name in METRICS:
        formula = getattr(plain, name, lambda s, shape: s)
        judges = [] if name == "spectrum" else fits.get(name, [formula])
        counted = routines if is_accurate(found[-1], judges) else routines[:2]  # in float64
        peers = [partial(run, formula, routine) for routine in counted]
        if name == "stable_rank" and x.ndim == 2 and min(shape) >= 100:
            peers.append(lambda: case.returned(stable_rank_by_arpack(x)))
        yield (
            f"`{name}`",
            values if name == "spectrum" else partial(getattr(rw, name), given),
            peers,
        )
    if is_accurate(gram_values(tall(x)), fits["measure"]):
        yield BARE_GRAM, values, [partial(run, lambda s, shape: s, gram_values)]


def gram_values(x):
    x = x.astype(np.float64, copy=False)
    return np.sqrt(np.abs(np.linalg.eigvalsh(x.mT @ x)))[..., ::-1].copy()


def stable_rank_by_arpack(x):
    x = x if x.dtype.kind == "f" and x.flags.forc else x.astype(np.promote_types("f", x.dtype))
    return np.sum(x * x) / svds(x, 1, return_singular_vectors=False, rng=0)[0] ** 2


def solver_contests(case, x, given):
    routines = decomposers(
        x,
        partial(np.linalg.svd, full_matrices=False),
        lambda t: [part.numpy() for part in torch.linalg.svd(t, full_matrices=False)],
    )

    def working():
        return tall(x).astype(np.promote_types(case.dtype.lstrip("b"), "f"), copy=False)

    def peers(solve):
        return [lambda svd=svd: case.returned(solve(working(), svd)) for svd in routines]

    def at_rank(x, svd):
        return plain.factors(x, *svd(x), case.rank)

    def at_energy(x, svd):
        u, s, vt = svd(x)
        return plain.factors(x, u, s, vt, np.argmax(np.cumsum(s**2) >= 0.99 * np.sum(s**2)) + 1)

    def at_noise(x, svd):
        first = svd(x)
        return plain.factors(x, *first, plain.signal_rank(x, lambda y: first if y is x else svd(y)))

    def every_rank(x, svd):
        u, s, vt = svd(x)
        return u * np.sqrt(s), vt.T * np.sqrt(s), np.cumsum(s[::-1] ** 2) / 2

    yield "`signal_rank`", partial(rw.signal_rank, given), peers(plain.signal_rank)
    if x.ndim > 2:
        return
    sketches = [partial(at_rank, svd=svd) for svd in tuned_sketch(working(), case.rank)]
    sketched = [lambda solve=solve: case.returned(solve(working())) for solve in sketches]
    yield "`rank=`", partial(rw.factorize, given, rank=case.rank), peers(at_rank) + sketched
    yield "`energy=0.99`", partial(rw.factorize, given, energy=0.99), peers(at_energy)
    if min(x.shape) >= 10:
        yield "`factorize(x)`", partial(rw.factorize, given), peers(at_noise)
    yield "`rank_path`", lambda: rw.rank_path(given)[0], peers(every_rank)


def tuned_sketch(x, rank):
    """`torch.svd_lowrank` with the fewest iterations that reach our accuracy, if any do."""

    def sketch(niter, x):
        u, s, v = torch.svd_lowrank(torch.from_numpy(x), min(rank + 8, min(x.shape)), niter)
        return u.numpy(), s.numpy(), v.numpy().T

    def loss(u, v, *_):
        return np.sum((x - u.astype(float) @ v.T) ** 2)

    fit = rw.factorize(x, rank=rank)
    enough = (1 + 1e-6) * loss(fit.u, fit.v) + (10 * np.finfo(x.dtype).eps) ** 2 * np.vdot(x, x)
    for niter in (0, 1, 2, 3, 4, 6, 8):
        if loss(*plain.factors(x, *sketch(niter, x), rank)) <= enough:
            return [partial(sketch, niter)]
    return []


def timed(contests, rounds):
    """{name: (our seconds, the best peer's)}. Each side runs its calls in a row, then rests."""
    contests, best = list(contests), {}
    sides = [[(name, 0, ours) for name, ours, _ in contests]]
    for turn in range(max(len(peers) for _, _, peers in contests)):
        sides.append([(name, 1, peers[turn]) for name, _, peers in contests if turn < len(peers)])
    for side in sides * rounds:
        time.sleep(0.15)  # the last library's threads stop spinning
        for name, who, run in side:
            best[name, who] = min(typical_seconds(run), best.get((name, who), np.inf))
    return {name: (best[name, 0], best[name, 1]) for name, _, _ in contests}


def cell(ours, theirs):
    ratio = f"{theirs / ours:.{1 if theirs < 9.95 * ours else 0}f}x"
    return f"**{ratio}**" if ours > theirs + ALLOWANCE else ratio


def step_contests(case, x, given):
    """The functions of two factors, with a sixteenth of the shorter side as pairs."""
    rng, pairs = np.random.default_rng(0), case.rank
    (u, given_u), (v, given_v) = (case.arranged(rng.normal(size=(side, pairs))) for side in x.shape)
    ours, dtype = (given_u, given_v), np.promote_types(case.dtype.lstrip("b"), "f")

    def peers(formula, *arrays):
        def run():
            return case.returned(formula(*(a.astype(dtype, copy=False) for a in (u, v, *arrays))))

        return [run]

    def product_values(u, v):
        left, right = (np.linalg.qr(side.astype(float), mode="r") for side in (u, v))
        return np.linalg.svdvals(left @ right.T)

    both = partial(plain.both_without_masks, eta=0.5, lam=1.0)
    prune, step = partial(plain.joint_prune, eta=0.5, lam=1.0), {"eta": 1e-6, "lam": 1.0, "mu": 0.1}
    yield "`joint_prune`", partial(rw.joint_prune, *ours, 0.5, 1.0), peers(prune)
    yield "`balance`", partial(rw.balance, *ours), peers(plain.balance)
    yield "`threshold_and_balance`", partial(rw.threshold_and_balance, *ours, 0.5, 1.0), peers(both)
    stepped = partial(rw.factor_step, *ours, given, **step)
    yield "`factor_step`", stepped, peers(partial(plain.step_without_residual, **step), x)
    yield (
        "`from_factors`",
        lambda: rw.Spectrum.from_factors(*ours).singular_values,
        peers(product_values),
    )
    fit = rw.factorize(given, rank=pairs)
    rows, cols = (rng.integers(side, size=x.size // 20) for side in x.shape)
    left, right = np.asarray(fit.u), np.asarray(fit.v)
    gathered = [lambda: case.returned(np.vecdot(left[rows], right[cols]))]
    yield "`predict`", partial(fit.predict, rows, cols), gathered


def grid(contests_of, cases, columns):
    def row(case):
        rounds = 2 if np.prod(case.shape) < 2**21 else 1
        with np.errstate(all="ignore"):  # the peers fit power laws to whatever they get
            times = timed(contests_of(case, *case.arranged(case.values())), rounds)
        cells = [cell(*times[name]) if name in times else "" for name in columns]
        return [case, *cells, duration(times[columns[0]][0])]

    return Table(["input", *columns, f"time of {columns[0]}"], map(row, cases))


def metrics():
    columns = [f"`{name}`" for name in [METRICS[-1], *METRICS[:-1]]]
    return grid(metric_contests, CASES, [*columns, BARE_GRAM])


def solvers():
    columns = ["`signal_rank`", "`factorize(x)`", "`rank=`", "`energy=0.99`", "`rank_path`"]
    return grid(solver_contests, CASES, columns)


def steps():
    cases = [case for case in CASES if len(case.shape) == 2 and case.spectrum == "spiked"]
    names = [
        "factor_step",
        "joint_prune",
        "balance",
        "threshold_and_balance",
        "from_factors",
        "predict",
    ]
    return grid(step_contests, cases, [f"`{name}`" for name in names])
