"""What the solvers return."""

import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self, overload
from weakref import WeakValueDictionary

import numpy as np

from .._arrays.backend import Array, as_result, computing_on, namespace
from .._arrays.data_frames import filled_frame, fitted_columns, is_data_frame
from .._arrays.dtypes import cast, working_dtype
from .._arrays.host import Exported, exported, through_numpy
from .._arrays.intake import as_indices, as_number, as_real_matrix, check_together
from .._arrays.missing import masked_as_nan
from .._arrays.observed import products
from .storage import read_fields, write_fields


@dataclass(frozen=True, eq=False, repr=False)
class Factorization:
    """x as u v^T, with the active pairs only, each balanced. `to_dense()` is that matrix.

    u, v       shapes (m, rank) and (n, rank)
    lam, mu    the penalty on the number of pairs, and the ridge penalty
    loss       |x - u v^T|_F^2 / 2
    objective  loss + mu (|u|_F^2 + |v|_F^2) / 2 + 2 lam rank
    energy     the share of |x|_F^2 that u v^T explains: 1 - 2 loss / |x|_F^2
    converged  whether the solver met its tolerance
    set_by     what set the rank, in words

    From `complete`, x_ij is (u_i . v_j + row_offsets_i) col_scales_j + col_offsets_j, without the
    terms that are None. Its errors are over the observed entries, each divided by its scale.

    row_offsets     shape (m,)
    col_offsets     shape (n,); they include the mean
    col_scales      shape (n,), with a geometric mean of 1
    held_out_error  the root-mean-square error on the held-out entries, before they joined the fit
    empty_rows      the positions of rows with no observed entry; each is predicted as the mean row
    empty_cols      the same for the columns
    path            the stages that were compared, fitted without the held-out entries; not saved
    """

    u: Array
    v: Array
    lam: float
    mu: float
    loss: float
    objective: float
    energy: float
    converged: bool
    set_by: str
    row_offsets: Array = None
    col_offsets: Array = None
    col_scales: Array = None
    held_out_error: float | None = None
    empty_rows: Array = None
    empty_cols: Array = None
    path: "RankPath | None" = None

    @property
    def rank(self) -> int:
        """The number of pairs."""
        return int(self.u.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of x."""
        return int(self.u.shape[0]), int(self.v.shape[0])

    def to_dense(self) -> Array:
        """u v^T, with any offsets and scales."""
        with computing_on(self.u):
            return self._restored(self.u @ self.v.mT, lambda a: a[:, None], lambda a: a)

    @through_numpy
    def predict(self, rows: Any, cols: Any) -> Array:
        """The entries of `to_dense()` at (rows, cols), which broadcast against each other."""
        xp = namespace(self.u)
        with computing_on(self.u):
            rows = as_indices(rows, "rows", self.shape[0], self.u)
            cols = as_indices(cols, "cols", self.shape[1], self.u)
            try:
                rows, cols = xp.broadcast_arrays(rows, cols)
            except (ValueError, RuntimeError):
                shapes = f"{tuple(rows.shape)} and {tuple(cols.shape)}"
                raise ValueError(f"rows and cols must have matching shapes, got {shapes}") from None
            shape, rows, cols = rows.shape, xp.reshape(rows, (-1,)), xp.reshape(cols, (-1,))
            entries = products(self.u, self.v, rows, cols)
            entries = self._restored(
                entries, lambda a: xp.take(a, rows), lambda a: xp.take(a, cols)
            )
            return as_result(xp.reshape(entries, shape))

    def fill(self, x: Any, /) -> Any:
        """A copy of the dense x that was fitted, with a prediction for each missing entry.

        Observed entries are kept, and a column without any stays missing. A pandas data frame
        keeps its labels. If only its `select_dtypes("number")` was fitted, it keeps its other
        columns as well.

        >>> from rankwise import complete
        >>> x = np.outer([1.0, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5])
        >>> x[2, 1] = np.nan
        >>> complete(x, rank=1, mu=0, offsets="none").fill(x)[2].round(3)
        array([ 3.,  6.,  9., 12., 15.])
        """
        if is_data_frame(x):
            fitted = fitted_columns(x, self.shape)
            return filled_frame(x, fitted, self.fill(as_real_matrix(fitted, "x")))
        x = as_real_matrix(masked_as_nan(x), "x")
        if tuple(x.shape) != self.shape:
            raise ValueError(f"x has shape {tuple(x.shape)}, but the fit has {self.shape}")
        check_together(x, self.u, ("x", "the factors"))
        with computing_on(x):
            xp, x = namespace(x), cast(x, working_dtype(x))
            missing = xp.isnan(x)
            holes = missing & ~xp.all(missing, axis=0)
            return xp.where(holes, cast(self.to_dense(), x.dtype), x)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. An existing file is replaced whole or not at all."""
        write_fields(path, {field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file from `save`. The factors come back as NumPy arrays."""
        return cls(**read_fields(path))

    def _restored(
        self, entries: Array, of_row: Callable[[Array], Array], of_col: Callable[[Array], Array]
    ) -> Array:
        """Entries of u v^T, changed in place into those of x."""
        if self.row_offsets is not None:
            entries += of_row(self.row_offsets)
        if self.col_scales is not None:
            entries *= of_col(self.col_scales)
        if self.col_offsets is not None:
            entries += of_col(self.col_offsets)
        return entries

    def _notes(self) -> Iterator[str]:
        if self.held_out_error is not None:
            yield f"held-out error {self.held_out_error:.4g}"
        if self.col_offsets is not None:
            yield "column offsets" if self.row_offsets is None else "row and column offsets"
        if self.col_scales is not None:
            yield "column scales"
        for lines, name in ((self.empty_rows, "row"), (self.empty_cols, "column")):
            if lines is not None and (count := lines.shape[0]):
                yield f"{count} empty {name}{'s' if count > 1 else ''}"
        if not self.converged:
            yield "not converged"

    def __repr__(self) -> str:
        m, n = self.shape
        return (
            f"Factorization({m} x {n}, rank {self.rank} set by {self.set_by}, "
            f"{_percent(self.energy)} of the energy kept, loss {self.loss:.6g}"
            f"{''.join(f', {note}' for note in self._notes())})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class RankPath(Exported, Sequence[Factorization]):
    """One `Factorization` for each lam, in rising order of lam. The rank never rises.

    It is a sequence of them, and prints as a table.
    """

    _stages: Sequence[Factorization]

    @property
    def lambdas(self) -> list[float]:
        """The lam of each stage."""
        return list(self._columns[0])

    @property
    def ranks(self) -> list[int]:
        """The rank of each stage."""
        return list(self._columns[1])

    @property
    def losses(self) -> list[float]:
        """The loss of each stage."""
        return list(self._columns[2])

    def select(self, *, max_loss: float) -> Factorization:
        """The stage of lowest rank whose loss is at most `max_loss`; of several, the best fit."""
        if not (isinstance(max_loss, float | np.floating) and max_loss == math.inf):
            max_loss = as_number(max_loss, "max_loss")
        if not self:
            raise ValueError("the path has no stages")
        stages = zip(self.ranks, self.losses, range(len(self)), strict=True)
        within = [stage for stage in stages if stage[1] <= max_loss]
        if not within:
            raise ValueError(
                f"no stage has a loss within max_loss={max_loss:g}: the lowest is "
                f"{min(self.losses):g}. Raise max_loss, or start from a smaller lam or more pairs"
            )
        return self[min(within)[-1]]

    def __len__(self) -> int:
        return len(self._stages)

    @overload
    def __getitem__(self, index: int) -> Factorization: ...
    @overload
    def __getitem__(self, index: slice) -> "RankPath": ...
    def __getitem__(self, index: int | slice) -> "Factorization | RankPath":
        if isinstance(index, slice):
            return RankPath(self._stages[index], _export=self._export)
        if not -len(self) <= index < len(self):
            raise IndexError(f"a path of {len(self)} stages has no stage {index}")
        index = operator.index(index) % len(self)
        if (stage := self._in_use.get(index)) is None:
            stage = self._in_use[index] = exported(self._stages[index], self._export)
        return stage

    @cached_property
    def _columns(self) -> list[tuple[Any, ...]]:
        rows = [(stage.lam, stage.rank, stage.loss) for stage in self._stages]
        return list(zip(*rows, strict=True)) or [(), (), ()]

    @cached_property
    def _in_use(self) -> WeakValueDictionary[int, Factorization]:
        """While a caller holds a stage, it stays the same object."""
        return WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {"_stages": self._stages, "_export": self._export}

    def __repr__(self) -> str:
        stages = list(self._stages)  # each pass over them may build them anew
        lines = [
            f"{stage.lam:>12.5g}{stage.rank:>7}{stage.loss:>13.6g}{_percent(stage.energy):>9}"
            f"{_remark(stage)}"
            for stage in stages
        ]
        if len(lines) > 24:
            lines[10:-10] = [f"{'...':>12}"]
        heading = f"{'lam':>12}{'rank':>7}{'loss':>13}{'energy':>9}"
        if any(stage.held_out_error is not None for stage in stages):
            heading += f"{'mu':>12}{'held-out error':>16}"
        title = f"RankPath of {len(self)} stage{'' if len(self) == 1 else 's'}"
        return "\n".join([title, heading, *lines])


def _percent(energy: float) -> str:
    """A large mean holds nearly all the energy, and that is not yet an exact fit."""
    return ">99.99%" if 0.9999 < energy < 1 - 1e-10 else f"{energy:.2%}"


def _remark(stage: Factorization) -> str:
    if stage.held_out_error is not None:  # such a stage is only ever run far enough to be judged
        return f"{stage.mu:>12.4g}{stage.held_out_error:>16.5g}"
    return "" if stage.converged else "  not converged"
