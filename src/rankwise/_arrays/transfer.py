"""Move arrays from host memory to a GPU, in the dtype that they have."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import array_api_compat as compat
import numpy as np

from .._text import first_line
from .backend import Array, is_on_cpu
from .sparse import is_sparse


@dataclass(frozen=True)
class Transfer:
    """The two halves of a move, so that one array can be read while another is worked on."""

    stage: Callable[[Array], Array]
    """Read an array into host memory that the device can fetch from. Safe in any thread."""
    send: Callable[[Array], Array]
    """Copy a staged array to the device, on the current stream of the calling thread."""


def is_on_host(value: Any) -> bool:
    """For an array of any library, dense or sparse."""
    if is_sparse(value):  # CuPy's have a `device`, but it raises
        return not compat.is_cupy_array(getattr(value, "data", None))
    return not hasattr(value, "device") or is_on_cpu(value)


def as_device(value: Any) -> str:
    """The name of a device, given as text or as a `torch.device`."""
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", str(value)):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {value!r}")
    return str(value)


def transfer_to(device: str) -> Transfer | None:
    """None for the CPU. Without CuPy or that GPU, an error of one line says what is missing."""
    if device == "cpu":
        return None
    try:
        import cupy
    except ImportError as error:
        if error.name != "cupy":
            raise ImportError(f"device {device} needs CuPy, which fails: {_cause(error)}") from None
        advice = "the 'cuda12' or 'cuda13' extra: pip install cupy-cuda12x, or cupy-cuda13x"
        raise ModuleNotFoundError(f"device {device} needs CuPy, {advice}", name="cupy") from None
    if not cupy.cuda.is_available():
        raise RuntimeError(f"device {device} needs an NVIDIA GPU and its driver; CuPy finds none")
    count, number = cupy.cuda.runtime.getDeviceCount(), device.partition(":")[2]
    index = int(number) if number else cupy.cuda.Device().id
    if index >= count:
        raise ValueError(f"there is no device {device}; the last GPU is cuda:{count - 1}")
    try:
        with cupy.cuda.Device(index):  # CUDA's libraries load at their first use
            cupy.linalg.eigvalsh(cupy.eye(2) @ cupy.eye(2)).get()
    except Exception as error:
        raise RuntimeError(f"CuPy cannot compute on device {device}: {_cause(error)}") from None
    return Transfer(partial(_pinned, index), partial(_sent, index))


def _pinned(index: int, x: Array) -> Array:
    import cupy
    import cupyx

    order = "F" if x.flags.f_contiguous else "C"
    with cupy.cuda.Device(index):  # or a new thread would claim memory on GPU 0
        staged = cupyx.empty_pinned(x.shape, x.dtype if x.dtype.isnative else x.dtype.name, order)
    np.copyto(staged, x)
    return staged


def _sent(index: int, staged: Array) -> Array:
    import cupy

    with cupy.cuda.Device(index):
        return cupy.asarray(staged, blocking=True)


def _cause(error: BaseException) -> str:
    """CuPy wraps the cause in a page of advice."""
    return first_line(error.__cause__ or error)
