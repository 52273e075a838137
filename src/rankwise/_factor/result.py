"""What the solvers return."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, overload

from .._arrays.backend import Array, as_result, computing_on, namespace
from .._arrays.intake import as_indices, as_number
from .._arrays.observed import products
from .storage import read_fields, write_fields


@dataclass(frozen=True, eq=False, repr=False)
class Factorization:
    """x as u v^T, with the active pairs only, each balanced.

    From `complete`, x_ij is (u_i . v_j + row_offsets_i) col_scales_j + col_offsets_j, without the
    terms that are None. Its errors are over the observed entries, each divided by its scale.
    """

    u: Array
    """Shape (m, rank)."""
    v: Array
    """Shape (n, rank)."""
    lam: float
    """The penalty on the number of pairs."""
    mu: float
    """The ridge penalty."""
    loss: float
    """|x - u v^T|_F^2 / 2."""
    objective: float
    """loss + mu (|u|_F^2 + |v|_F^2) / 2 + 2 lam rank."""
    energy: float
    """The share of |x|_F^2 that u v^T explains: 1 - 2 loss / |x|_F^2."""
    converged: bool
    """Whether the solver met its tolerance."""
    set_by: str
    """What set the rank, in words."""
    row_offsets: Array = None
    """Shape (m,)."""
    col_offsets: Array = None
    """Shape (n,). They include the mean."""
    col_scales: Array = None
    """Shape (n,), with a geometric mean of 1."""
    held_out_error: float | None = None
    """The root-mean-square error on the held-out entries, before they joined the fit."""
    empty_rows: Array = None
    """The positions of the rows with no observed entry. Each is predicted as the mean row."""
    empty_cols: Array = None
    """The same for the columns."""
    path: "RankPath | None" = None
    """The stages that `complete` chose from, fitted without the held-out entries. Not saved."""

    @property
    def rank(self) -> int:
        return int(self.u.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of x."""
        return int(self.u.shape[0]), int(self.v.shape[0])

    def to_dense(self) -> Array:
        """u v^T, with any offsets and scales."""
        with computing_on(self.u):
            return self._restored(self.u @ self.v.mT, lambda a: a[:, None], lambda a: a)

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
            f"{self.energy:.2%} of the energy kept, loss {self.loss:.6g}"
            f"{''.join(f', {note}' for note in self._notes())})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class RankPath(Sequence[Factorization]):
    """One `Factorization` for each lam, in rising order of lam. The rank never rises."""

    _stages: tuple[Factorization, ...]

    @property
    def lambdas(self) -> list[float]:
        return [stage.lam for stage in self]

    @property
    def ranks(self) -> list[int]:
        return [stage.rank for stage in self]

    @property
    def losses(self) -> list[float]:
        return [stage.loss for stage in self]

    def select(self, *, max_loss: float) -> Factorization:
        """The stage of lowest rank whose loss is at most `max_loss`; of several, the best fit."""
        max_loss = as_number(max_loss, "max_loss")
        within = [stage for stage in self if stage.loss <= max_loss]
        if not within:
            raise ValueError(
                f"no stage has a loss within max_loss={max_loss:g}: the lowest is "
                f"{min(self.losses):g}. Raise max_loss, or start from a smaller lam or more pairs"
            )
        return min(within, key=lambda stage: (stage.rank, stage.loss))

    def __len__(self) -> int:
        return len(self._stages)

    @overload
    def __getitem__(self, index: int) -> Factorization: ...
    @overload
    def __getitem__(self, index: slice) -> "RankPath": ...
    def __getitem__(self, index: int | slice) -> "Factorization | RankPath":
        if isinstance(index, slice):
            return RankPath(self._stages[index])
        return self._stages[index]

    def __repr__(self) -> str:
        lines = [
            f"{stage.lam:>12.5g}{stage.rank:>7}{stage.loss:>13.6g}{stage.energy:>9.2%}"
            f"{_remark(stage)}"
            for stage in self
        ]
        if len(lines) > 24:
            lines[10:-10] = [f"{'...':>12}"]
        heading = f"{'lam':>12}{'rank':>7}{'loss':>13}{'energy':>9}"
        if any(stage.held_out_error is not None for stage in self):
            heading += f"{'mu':>12}{'held-out error':>16}"
        return "\n".join([f"RankPath of {len(self)} stages", heading, *lines])


def _remark(stage: Factorization) -> str:
    if stage.held_out_error is not None:  # such a stage is only ever run far enough to be judged
        return f"{stage.mu:>12.4g}{stage.held_out_error:>16.5g}"
    return "" if stage.converged else "  not converged"
