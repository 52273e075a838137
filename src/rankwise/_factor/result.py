"""What the solvers return."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, overload

from .._arrays.backend import Array, as_result, computing_on, namespace
from .._arrays.blocks import block_entries, spans
from .._arrays.intake import as_indices, as_number
from .storage import read_fields, write_fields


@dataclass(frozen=True, eq=False, repr=False)
class Factorization:
    """x as u v^T, with the active pairs only, each balanced."""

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

    @property
    def rank(self) -> int:
        return int(self.u.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of x."""
        return int(self.u.shape[0]), int(self.v.shape[0])

    def to_dense(self) -> Array:
        """u v^T."""
        with computing_on(self.u):
            return self.u @ self.v.mT

    def predict(self, rows: Any, cols: Any) -> Array:
        """The entries of u v^T at (rows, cols), which broadcast against each other."""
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
            parts = spans(rows.shape[0], block_entries(self.u) // max(self.rank, 1))
            entries = [self._entries(rows[part], cols[part]) for part in parts]
            return as_result(xp.reshape(xp.concat(entries or [self._entries(rows, cols)]), shape))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. An existing file is replaced whole or not at all."""
        write_fields(path, {field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file from `save`. The factors come back as NumPy arrays."""
        return cls(**read_fields(path))

    def _entries(self, rows: Array, cols: Array) -> Array:
        xp = namespace(self.u)
        return xp.sum(xp.take(self.u, rows, axis=0) * xp.take(self.v, cols, axis=0), axis=1)

    def __repr__(self) -> str:
        m, n = self.shape
        return (
            f"Factorization({m} x {n}, rank {self.rank} set by {self.set_by}, "
            f"{self.energy:.2%} of the energy kept, loss {self.loss:.6g}"
            f"{'' if self.converged else ', not converged'})"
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
            f"{'' if stage.converged else '  not converged'}"
            for stage in self
        ]
        if len(lines) > 24:
            lines[10:-10] = [f"{'...':>12}"]
        heading = f"{'lam':>12}{'rank':>7}{'loss':>13}{'energy':>9}"
        return "\n".join([f"RankPath of {len(self)} stages", heading, *lines])
