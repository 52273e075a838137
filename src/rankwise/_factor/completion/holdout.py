"""Split the entries, and judge models on the part that they were not fitted to."""

import math
from typing import NamedTuple

import numpy as np

from ..._arrays.backend import Array, DType, like, namespace
from ..._arrays.dtypes import cast, storage_eps, wide_dtype, widen
from ..._arrays.observed import Entries
from ..._linalg.subspace import Tick
from .loss import Loss
from .model import Model

TINY = 100  # entries: with fewer, those that are held out decide little

_MOST_HELD_OUT = 2**16
_SAMPLE = 2**13  # training entries that stand for all of them
_FLOAT32_RESOLVES = 1e-6  # the noise, as a share of the mean square, that dwarfs float32's rounding
_EXACT = 1e-11  # a relative error that is not worth lowering


class Split(NamedTuple):
    """Host positions among the entries."""

    held_out: Array
    sample: Array
    total: int

    @classmethod
    def draw(cls, count: int, random: np.random.Generator) -> "Split":
        """Hold out 5% of the entries, or up to 20% of few. A lone entry serves on both sides."""
        share = max(count // 20, min(count // 10, 2000), min(count // 5, 100), 1)
        size = min(share, _MOST_HELD_OUT)
        drawn = random.choice(count, min(size + _SAMPLE, count), replace=False)
        return cls(np.sort(drawn[:size]), np.sort(drawn[min(size, count - 1) :]), count)

    def training(self, entries: Entries) -> Entries:
        mask = np.ones(self.total, np.bool_)
        mask[self.held_out] = self.total == 1
        return entries.where(like(mask, entries.values, namespace(entries.values).bool))


class Trial(NamedTuple):
    """A model, its ridge, and its squared errors on the held-out entries with their mean."""

    model: Model
    mu: float
    squares: Array
    error: float


class Holdout:
    """The loss on the training entries, and the judge of what it gives.

    The work is done in float32, at twice the speed, until the noise proves too small for that.
    `floor` is the squared error that rounding accounts for.
    """

    def __init__(self, entries: Entries, split: Split, rounding: float, tick: Tick) -> None:
        self.entries, self.split, self.tick = entries, split, tick
        values, xp = entries.values, namespace(entries.values)
        self.mean_square = float(xp.vecdot(values, values)) / len(entries) or 1.0
        self._rounding = rounding
        self._work_in(xp.float32)

    def suit(self, noise: float) -> None:
        """Widen the precision if this noise variance needs it."""
        wide = wide_dtype(self.entries.values)
        if self.dtype != wide and noise < _FLOAT32_RESOLVES * self.mean_square:
            self._work_in(wide)

    def all_entries(self) -> Entries:
        return self.entries.with_values(cast(self.entries.values, self.dtype))

    def judge(self, model: Model, mu: float) -> Trial:
        squares = widen(model.residual(self.held_out)) ** 2
        return Trial(model, mu, squares, float(namespace(squares).mean(squares)))

    def attempt(self, model: Model, mu: float, sweeps: int, lam: float = 0.0) -> Trial:
        return self.judge(self.loss.settle(model, mu, sweeps, lam), mu)

    def is_better(self, trial: Trial, other: Trial, deviations: float) -> bool:
        """Whether `trial` wins by more than rounding, and by this many standard errors."""
        gains = (other.squares - trial.squares) / (other.error + self.floor)
        chance = float(namespace(gains).std(gains)) / math.sqrt(len(self.held_out))
        margin = deviations * chance * (other.error + self.floor) + self.floor
        return other.error - trial.error > margin

    def _work_in(self, dtype: DType) -> None:
        self.dtype = dtype
        entries = self.all_entries()
        self.held_out, self.sample = entries.at(self.split.held_out), entries.at(self.split.sample)
        self.loss = Loss(self.split.training(entries), self.tick)
        computed = max(50 * storage_eps(entries.values), _EXACT)
        self.floor = max(computed**2 * self.mean_square, self._rounding)
