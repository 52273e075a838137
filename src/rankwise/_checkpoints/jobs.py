"""One matrix to measure. A job reads its own tensors, and hands back only a row or a reason."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .._arrays.backend import Array, computing_on, namespace, to_host
from .._arrays.blocks import spans
from .._arrays.difference import Difference
from .._spectral.measure import measure
from .._spectral.spectrum import Spectrum, spectrum
from .._text import first_line
from .layers import Layer, Product, Skip, Weight
from .stamps import Stamp
from .tensors import Tensor
from .update import update_of

Row = dict[str, Any]
Finished = Generator[tuple[int, Row | Skip], None, None]  # each job's position and result

_SMALL, _BATCH = 2**16, 2**19  # entries of a matrix that is worth stacking, and of a stack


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
    def tensors(self) -> list[Tensor]:
        """All that the job reads."""
        layers = [layer for layer in (self.layer, self.base) if layer]
        alphas = [layer.pair.alpha for layer in layers if isinstance(layer, Product)]
        return [tensor for layer in layers for tensor in layer.tensors] + [*filter(None, alphas)]

    @property
    def files(self) -> list[Stamp]:
        return [tensor.file for tensor in self.tensors if tensor.file]

    def loaded(self, move: Callable[[Array], Array], *, files: bool = True) -> "Job":
        """The same job, holding `move` of its arrays in host memory and, with `files`, on disk."""

        def load(layer: Layer) -> Layer:
            first = layer.tensors[0]
            return layer.loaded(move) if first.on_host and (files or not first.file) else layer

        return Job(load(self.layer), self.is_update, self.base and load(self.base))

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
        return long * short * (short + 64) + 3 * short**3 + 2**22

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
            if not self.is_update:
                return self.row(_numbers(self.layer.spectrum()))
            update = update_of(self.layer, self.base)
            size = {"relative_norm": update.relative_norm, "near_rounding": update.near_rounding}
            return self.row(_numbers(update.spectrum) | size)
        except Exception as error:  # one bad tensor never stops a scan
            return Skip(self.name, first_line(error).removeprefix("it "))

    def row(self, metrics: Row) -> Row:
        layer, values = self.layer, {key: _finite(value) for key, value in metrics.items()}
        how = {"dtype": layer.tensors[0].dtype, "read_as": layer.read_as}
        return {"name": layer.name, "shape": layer.shape, **values, **how}


def batches(jobs: Sequence[Job]) -> Iterator[list[int]]:
    """The positions of the jobs, with small matrices of one shape and dtype together."""
    alike = defaultdict(list)
    for index, job in enumerate(jobs):
        is_plain = isinstance(job.layer, Weight) and job.on_host and not job.is_update
        if is_plain and math.prod(job.layer.shape) <= _SMALL:
            alike[job.layer.shape, job.layer.tensors[0].dtype].append(index)
        else:
            yield [index]
    for (shape, _), indices in alike.items():
        most = min(_BATCH // math.prod(shape), 256)
        yield from (indices[part] for part in spans(len(indices), most))


def run_batch(jobs: Sequence[Job]) -> list[Row | Skip]:
    """As one stack, which spares Python's overhead; one by one if any of them is bad."""
    if len(jobs) > 1:
        with suppress(Exception):
            matrices = [job.layer.matrix() for job in jobs]
            with computing_on(matrices[0]):
                columns = _numbers(spectrum(namespace(matrices[0]).stack(matrices)))
            return [job.row({k: v[i] for k, v in columns.items()}) for i, job in enumerate(jobs)]
    return [job() for job in jobs]


def _numbers(values: Spectrum) -> Row:
    return {key: to_host(value).tolist() for key, value in measure(values).items()}


def _finite(value: float) -> float:
    """JSON has one mark for no number. Always the same NaN object, so equal rows compare equal."""
    return value if math.isfinite(value) else math.nan


def restored(row: Row) -> Row:
    """A row that has been through JSON or a pickle, as it was before."""
    rows, columns = map(operator.index, row["shape"])
    values = {key: math.nan if v is None or v != v else v for key, v in row.items()}
    return values | {"shape": (rows, columns)}
