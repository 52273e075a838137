"""One matrix to measure. A job reads its own tensors, and hands back only a row or a reason."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._arrays.backend import Array
from .._arrays.dtypes import is_integral
from .._spectral.measure import measure
from .._spectral.spectrum import Spectrum
from .layers import Layer, Product, Skip, Weight, layers_in
from .names import counterparts, first_line, matches, natural_key
from .tensors import Tensor
from .update import Difference, update_of

Row = dict[str, Any]


@dataclass(frozen=True)
class Job:
    layer: Layer
    is_update: bool = False
    base: Layer | None = None

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def on_host(self) -> bool:
        return all(tensor.on_host for tensor in self.layer.tensors)

    @property
    def _sides(self) -> tuple[int, int]:
        """The shape of the tall matrix that is decomposed."""
        if isinstance(self.layer, Product):
            return sum(self.layer.shape), self.layer.pair.down.shape[0]
        return max(self.layer.shape), min(self.layer.shape)

    @property
    def cost(self) -> int:
        """In proportion to the time: the Gram matrix, its eigenvalues, and the fits."""
        long, short = self._sides
        return long * short * (short + 64) + 3 * short**3 + 2**25

    @property
    def memory(self) -> int:
        """The bytes that the Gram route needs: three square matrices and a block of rows."""
        long, short = self._sides
        return 8 * short * (3 * short + min(long, 4096) * (3 if self.is_update else 1))

    def spectrum(self) -> Spectrum:
        return (
            update_of(self.layer, self.base).spectrum if self.is_update else self.layer.spectrum()
        )

    def matrix(self) -> Array:
        if self.base is None:
            return self.layer.matrix()
        return Difference(self.layer.matrix(), self.base.matrix())[:, :]

    def __call__(self) -> Row | Skip:
        try:
            return self._row()
        except Exception as error:  # one bad tensor never stops a scan
            return Skip(self.name, first_line(error).removeprefix("it "))

    def _row(self) -> Row:
        layer, flags = self.layer, {}
        if self.is_update:
            update = update_of(layer, self.base)
            values, relative_norm = update.spectrum, _finite(update.relative_norm)
            flags = {"relative_norm": relative_norm, "near_rounding": update.near_rounding}
        else:
            values = layer.spectrum()
        metrics = {
            key: int(value) if is_integral(value) else _finite(float(value))
            for key, value in measure(values).items()
        }
        how = {"dtype": layer.tensors[0].dtype, "read_as": layer.read_as}
        return {"name": layer.name, "shape": layer.shape, **metrics, **flags, **how}


def _finite(value: float) -> float:
    """JSON has one mark for no number. Always the same NaN object, so equal rows compare equal."""
    return value if math.isfinite(value) else math.nan


def plan(
    tensors: Mapping[str, Tensor],
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    base: Mapping[str, Tensor] | None = None,
) -> list[Job | Skip]:
    """What to do with each selected tensor, in natural order."""
    entries = sorted(layers_in(tensors), key=lambda entry: natural_key(entry.name))
    steps = _jobs(entries) if base is None else _updates(entries, list(layers_in(base)))
    return [
        step
        for entry, step in zip(entries, steps, strict=True)
        if (not include or _is_named(entry, include)) and not _is_named(entry, exclude)
    ]


def _is_named(entry: Layer | Skip, patterns: Sequence[str]) -> bool:
    names = {entry.name, *(t.name for t in (() if isinstance(entry, Skip) else entry.tensors))}
    return any(name in patterns or matches(name, patterns) for name in names)


def _jobs(entries: list[Layer | Skip]) -> Iterator[Job | Skip]:
    return (entry if isinstance(entry, Skip) else Job(entry) for entry in entries)


def _updates(entries: list[Layer | Skip], bases: list[Layer | Skip]) -> Iterator[Job | Skip]:
    by_name = {base.name: base for base in bases}
    partners = counterparts([entry.name for entry in entries], by_name)
    for entry in entries:
        base = by_name[partners[entry.name]] if entry.name in partners else None
        if isinstance(entry, Skip):
            yield entry
        elif isinstance(base, Skip):
            yield Skip(entry.name, f"in the base: {base.reason}")
        elif base is None or type(base) is not type(entry):
            is_weight = isinstance(entry, Weight)
            yield Skip(entry.name, "not in the base") if is_weight else Job(entry, True)
        elif base.shape != entry.shape:
            yield Skip(entry.name, f"its shape is {entry.shape}, but {base.shape} in the base")
        else:
            yield Job(entry, True, base)
