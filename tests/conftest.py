"""The backend matrix: the `backend` fixture runs a test on every array library and precision."""

import importlib
import os
import signal
import tracemalloc
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

import array_api_compat as compat
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# JAX compiles every operation for every shape; unoptimised code compiles twice as fast.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Beside array-api-compat, the estimator checks of scikit-learn 1.6 refuse to import without this.
if any(found.version.startswith("1.6.") for found in distributions(name="scikit-learn")):
    os.environ.setdefault("SCIPY_ARRAY_API", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

LIBRARIES = {
    "numpy": "numpy",
    "numpy-no-kernel": "numpy",
    "strict": "array_api_strict",
    "strict-device1": "array_api_strict",
    "strict-no-float64": "array_api_strict",
    "torch": "torch",
    "torch-viewed": "torch",
    "jax": "jax",
    "jax-no-float64": "jax",
    "jax-viewed-no-float64": "jax",
    "cupy": "cupy",
}
MATRIX = [
    (name, dtype)
    for name in LIBRARIES
    for dtype in ("float32", "float64")
    if not (name.endswith("no-float64") and dtype == "float64")
]


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        default="",
        metavar="NAMES",
        help="backends whose absence is a failure, not a skip: any of strict,torch,jax,cupy",
    )


def required(config):
    return {name for name in config.getoption("--require").split(",") if name}


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):  # the workers share the cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if unknown := required(config) - set(LIBRARIES):
        raise pytest.UsageError(f"--require: unknown backend {', '.join(sorted(unknown))}")


def load(config, name):
    """Import a backend's library, or skip (fail, if it is required) with the reason."""
    try:
        library = importlib.import_module(LIBRARIES[name])
        if name == "cupy":
            library.zeros(1)  # the wheel imports without a GPU
    except (ImportError, RuntimeError) as error:
        needed = required(config) & {name, name.partition("-")[0]}
        (pytest.fail if needed else pytest.skip)(f"{LIBRARIES[name]} is not usable: {error}")
    return library


@dataclass
class Backend:
    name: str
    xp: Any
    device: Any
    dtype: str

    @property
    def has_float64(self):
        return not self.name.endswith("no-float64")

    @property
    def wide(self):
        return "float64" if self.has_float64 else "float32"

    @property
    def accuracy(self):
        """The documented bound on the metrics."""
        if not self.has_float64:
            return 1e-3
        return 1e-9 if self.dtype == "float64" else 1e-5

    @property
    def eps(self):
        return float(np.finfo(self.dtype).eps)

    def rounded(self, values):
        """The values that `array` stores, in float64: the input of a reference."""
        return np.asarray(values).astype(self.dtype).astype(np.float64)

    def array(self, values, dtype=None):
        return self.xp.asarray(np.array(values, dtype=dtype or self.dtype), device=self.device)

    def host(self, result, dtype=None):
        """A result as NumPy, having checked that it stayed in the namespace and on the device."""
        assert compat.array_namespace(result) is self.xp
        assert compat.device(result) == self.device
        if self.name == "cupy":
            result = result.get()
        elif self.name.startswith("strict"):
            result = result.to_device(self.xp.Device())
        values = np.asarray(result)
        assert dtype is None or values.dtype == dtype
        return values


@pytest.fixture(params=MATRIX, ids="-".join)
def backend(request, monkeypatch):
    name, dtype = request.param
    library = load(request.config, name)
    if name == "numpy-no-kernel":
        monkeypatch.setattr("rankwise._arrays.backend.KERNEL_ARRAY", None)
        # The same wrappers that CuPy arrays go through.
        monkeypatch.setattr("rankwise._arrays.backend.NUMPY", compat.array_namespace(np.zeros(1)))
    # Unless viewed as NumPy, PyTorch and JAX run their own code, as they do on a GPU.
    monkeypatch.setattr("rankwise._arrays.host.ENABLED", "viewed" in name)
    if name.startswith("jax"):
        library.config.update("jax_enable_x64", name == "jax")
        library = library.numpy
    probe = library.zeros(1)
    if name.startswith("strict-"):
        probe = library.zeros(1, device=library.Device(name[7:].replace("-", "_")))
    return Backend(name, compat.array_namespace(probe), compat.device(probe), dtype)


@pytest.fixture
def jax_viewed(backend, monkeypatch):
    """For `complete`, whose shapes change at every stage: JAX would compile for minutes."""
    if backend.name.startswith("jax"):
        monkeypatch.setattr("rankwise._arrays.host.ENABLED", True)


@pytest.fixture
def torch(request):
    return load(request.config, "torch")


@pytest.fixture
def strict(request):
    return load(request.config, "strict")


@pytest.fixture
def peak_memory():
    """A function that runs another, and returns the most bytes that it held at once."""

    def run(work):
        tracemalloc.start()
        try:
            work()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return run


@pytest.fixture
def children_hear_ctrl_c():
    """A background job ignores SIGINT, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
