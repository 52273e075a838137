"""Decide which tensors are weights, and how each is read as a matrix."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from .._arrays.backend import Array, computing_on, namespace
from .._arrays.dtypes import storage_eps, widen
from .._arrays.intake import as_matrices
from .._spectral.spectrum import Spectrum, spectrum_of
from .lora import Pair, pairs_in
from .names import dotted
from .tensors import BUFFER, OPTIMIZER, Tensor

VECTOR = "a vector or a scalar, not a matrix"
BIAS = "a bias, not a weight matrix"
SCALES = "quantisation scales, not a weight"
_STACKED_LORA = "a LoRA pair on a stack of experts; merge the adapter, and scan that minus its base"
_REPARAMETRISED = (
    "reparametrised, as by weight_norm or pruning, so it is not the weight that the layer applies; "
    "remove the reparametrisation first"
)

_FLOAT = re.compile(r"b?float(16|32|64|128)|complex\d+")
_QUANTISED = re.compile(r"q?u?int\d+|float[468](_\w+)?")
_BUFFERS = re.compile(
    r"(\w+_)?mask|masked_bias|(position|token_type)_ids|inv_freq|freqs_cis|(cos|sin)_cached"
    r"|running_(mean|var)|num_batches_tracked|relative_(position_index|coords_table)"
)
_SCALES = re.compile(r"scale|zero|absmax|biases|quant_")
# As Flax and Keras store a kernel, except one of inputs x heads x features.
_OUTPUTS_LAST = re.compile(r"(^|(?<!query)(?<!key)(?<!value)\.)((depth|point)wise_)?kernel$")
_OPTIMIZER = re.compile(r"(^|\.)(optimizer\w*|opt_state)\.|\.exp_avg(_sq)?$")


@dataclass(frozen=True)
class Skip:
    name: str
    reason: str


@dataclass(frozen=True)
class Weight:
    """A tensor, or one matrix of a stack, as a matrix of this shape."""

    name: str
    shape: tuple[int, int]
    tensor: Tensor
    read_as: str = "matrix"
    index: int | None = None
    outputs_last: bool = False

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.tensor,)

    def matrix(self) -> Array:
        x = as_matrices(self.tensor.read(), "it", sparse=True)
        if self.index is not None:
            return x[self.index, ...]
        if x.ndim == 2:
            return x
        with computing_on(x):
            if self.outputs_last:
                return namespace(x).reshape(x, self.shape[::-1]).mT
            return namespace(x).reshape(x, self.shape)

    def spectrum(self) -> Spectrum:
        return spectrum_of(self.matrix(), "it")

    def loaded(self, move: Callable[[Array], Array]) -> "Weight":
        """The same layer, holding `move` of its matrix and no more of the tensor."""
        x = self.tensor.read() if len(self.tensor.shape) == 2 else self.matrix()
        tensor = replace(self.tensor.holding(move(x)), shape=self.shape, lora_scale=None)
        return Weight(self.name, self.shape, tensor, self.read_as)


@dataclass(frozen=True)
class Product:
    """The scaled product of a LoRA pair."""

    name: str
    shape: tuple[int, int]
    pair: Pair

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.pair.up, self.pair.down

    @property
    def read_as(self) -> str:
        return self.pair.read_as

    def factors(self) -> tuple[Array, Array, float]:
        """Wide u and v whose product u v^T is the update, and the eps they were stored with."""
        up, down, scale = self.pair.up.read(), self.pair.down.read(), self.pair.scale()
        xp = namespace(up)
        with computing_on(up):
            u = xp.reshape(widen(up), (self.shape[0], -1)) * (1.0 if scale is None else scale)
            v = xp.reshape(widen(down), (-1, self.shape[1])).mT
        return u, v, max(storage_eps(up), storage_eps(down))

    def matrix(self) -> Array:
        u, v, _ = self.factors()
        with computing_on(u):
            return u @ v.mT

    def spectrum(self) -> Spectrum:
        return product_spectrum(*self.factors())

    def loaded(self, move: Callable[[Array], Array]) -> "Product":
        """The same layer, holding `move` of its factors."""
        return replace(self, pair=self.pair.loaded(move))


def product_spectrum(u: Array, v: Array, eps: float) -> Spectrum:
    try:
        return replace(Spectrum.from_factors(u, v), _eps=eps)
    except ValueError as error:
        raise ValueError(re.sub(r"^[uv] ", "it ", str(error))) from None


Layer = Weight | Product


def layers_in(tensors: Mapping[str, Tensor]) -> Iterator[Layer | Skip]:
    """For every tensor, its matrices or the reason that it has none."""
    quantised = {_parent(t.name) for t in tensors.values() if _QUANTISED.fullmatch(t.dtype)}
    reasons = {name: _unfit(t, quantised, len(tensors) == 1) for name, t in tensors.items()}
    for pair in pairs_in(tensors):
        if {reasons[pair.up.name], reasons[pair.down.name]} <= {None, VECTOR}:
            del reasons[pair.up.name], reasons[pair.down.name]
            shape = pair.up.shape[0], math.prod(pair.down.shape[1:])
            is_stacked = pair.is_stacked
            yield Skip(pair.name, _STACKED_LORA) if is_stacked else Product(pair.name, shape, pair)
    for name, reason in reasons.items():
        if reason is None and _is_reparametrised(name, tensors):
            reason = _REPARAMETRISED
        yield from [Skip(name, reason)] if reason else _weights(tensors[name])


def _is_reparametrised(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """By the names that PyTorch's parametrize, weight_norm, prune and spectral_norm give."""
    stem, _, ending = name.rpartition("_")
    if ending == "v" and "weight" in _leaf(stem) and f"{stem}_g" in tensors:
        return sum(side > 1 for side in tensors[f"{stem}_g"].shape) < 2
    if ending == "orig":
        return f"{stem}_mask" in tensors or f"{stem}_u" in tensors
    return re.search(r"(^|\.)parametrizations\.[^.]+\.original[0-9]*$", name) is not None


def _parent(name: str) -> str:
    return dotted(name).rpartition(".")[0]


def _leaf(name: str) -> str:
    return dotted(name).rpartition(".")[2]


def _unfit(tensor: Tensor, quantised: set[str], is_alone: bool) -> str | None:
    """Why a tensor is no weight matrix. `quantised` names the layers that hold such weights."""
    name, shape, dtype, leaf = tensor.name, tensor.shape, tensor.dtype, _leaf(tensor.name)
    if tensor.unfit:
        return tensor.unfit
    if _OPTIMIZER.search(dotted(name)):
        return OPTIMIZER
    is_causal_mask = leaf == "bias" and len(shape) == 4 and shape[:2] == (1, 1)
    if not is_alone and (is_causal_mask or _BUFFERS.fullmatch(leaf) or dtype == "bool"):
        return BUFFER
    if 0 in shape:
        return "empty"
    is_data = is_alone and "int" in dtype and "weight" not in leaf  # it has no scales to miss
    if _QUANTISED.fullmatch(dtype) and len(shape) > 1 and not is_data:  # 4-bit packs as (n, 1)
        return f"quantised or an index ({dtype}); scales are not applied, so it is not measured"
    if sum(side > 1 for side in shape) < 2:
        return VECTOR
    if not (_FLOAT.fullmatch(dtype) or "int" in dtype or dtype == "bool"):
        return f"not an array of numbers ({dtype})"
    if _SCALES.search(leaf) and (_parent(name) in quantised or re.match("weight_|scales$", leaf)):
        return SCALES
    return BIAS if leaf == "bias" or leaf.endswith("proj_bias") else None


def _weights(tensor: Tensor) -> Iterator[Weight]:
    name, shape, axis = tensor.name, tensor.shape, tensor.first_axis
    stored = "x".join(map(str, shape))
    if len(shape) == 2:
        yield Weight(name, (shape[0], shape[1]), tensor)
    elif axis is None and _is_stack(name, shape):
        for i in range(shape[0]):
            yield Weight(f"{name}[{i}]", (shape[1], shape[2]), tensor, f"slice of {stored}", i)
    elif _OUTPUTS_LAST.search(dotted(name)) or (axis is None and _is_haiku_kernel(name, shape)):
        rows = next(side for side in reversed(shape) if side > 1)  # depthwise ends in 1
        matrix = rows, math.prod(shape) // rows
        read_as = f"convolution {stored}, last axis x the rest"
        yield Weight(name, matrix, tensor, read_as, outputs_last=True)
    else:
        rows = next(side for side in shape if side > 1)
        read_as = f"convolution {stored}, {axis or 'first axis'} x the rest"
        read_as = read_as if shape[0] > 1 else f"matrix stored as {stored}"
        yield Weight(name, (rows, math.prod(shape) // rows), tensor, read_as)


def _is_haiku_kernel(name: str, shape: tuple[int, ...]) -> bool:
    """Haiku calls it `w`, as anyone might, so the short axes of the window must come first too."""
    is_kernel = _leaf(name) == "w" and (len(shape) > 3 or "conv" in name.lower())
    return is_kernel and max(shape[:-2]) < max(shape[2:])


def _is_stack(name: str, shape: tuple[int, ...]) -> bool:
    """Three axes are experts or a 1-D convolution. The name decides, or else the kernel's size."""
    if len(shape) != 3 or 1 in shape:
        return False
    if "conv" in name.lower():
        return False
    if re.search("expert|moe", name.lower()):
        return True
    return _leaf(name) != "kernel" and shape[2] >= 16 and shape[2] >= min(shape[0], 64)
