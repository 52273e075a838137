"""From the pairs that the search found to a path of ranks, each with its ridge, and a choice."""

import math

import numpy as np

from ..._arrays.backend import namespace
from ..._arrays.dtypes import widen
from .annealing import weights_of
from .holdout import TINY, Holdout, Trial
from .loss import rotated
from .model import Model
from .search import Found

_SWEEPS = 3  # after a change of mu, or the loss of a pair
_MOST_MU_STEPS = 12
_NEGLIGIBLE = 1e-3  # a gain in the held-out error, or a ridge beside the data's own curvature
_SURE, _LIKELY = 2.0, 1.5  # standard errors
_FADED = 1e-2  # of the price of a pair that fits noise: the ridge is removing this one


class Explorer:
    """Fits on the training entries, from `found`. `mu` is the ridge, or None to choose it."""

    def __init__(
        self, holdout: Holdout, found: Found, mu: float | None, random: np.random.Generator
    ) -> None:
        self.holdout, self.loss, self.found = holdout, holdout.loss, found
        self.mu, self.random, self.noise = mu, random, found.noise
        self.noise_price = found.noise * sum(map(math.sqrt, self.loss.shape)) ** 2 / 4
        self.faded = _FADED * self.noise_price

    def start(self, most: int, offsets_optional: bool) -> Trial:
        """The pairs that were found, without the offsets if those add nothing."""
        holdout, loss = self.holdout, self.loss
        model = rotated(self.found.model.leading(min(self.found.rank, most)))
        if model.rank < self.found.rank:
            self._count_as_noise(model)
        mu = self._prior_mu(model)
        if not offsets_optional:
            return self._tuned(holdout.attempt(model, mu, _SWEEPS))
        bare = model.without_offsets(weights_of(loss.row_counts), weights_of(loss.col_counts))
        plain = holdout.attempt(bare, self._prior_mu(bare), _SWEEPS)
        if self._needs_offsets(model, plain.model):
            return self._tuned(holdout.attempt(model, mu, _SWEEPS))
        if not holdout.is_better(holdout.judge(model, mu), plain, 0.0):
            return self._tuned(plain)
        shifted = holdout.attempt(model, mu, _SWEEPS)
        plain = holdout.attempt(plain.model, plain.mu, _SWEEPS)
        halved = shifted.error < plain.error / 2 - holdout.floor  # few entries never pass the test
        return self._tuned(shifted if halved or holdout.is_better(shifted, plain, 1.0) else plain)

    def _needs_offsets(self, shifted: Model, plain: Model) -> bool:
        """Where the held-out entries cannot tell: few in all, or none in a column that differs."""
        if self.loss.count < TINY and shifted.rank == 0:
            return True
        xp, values = namespace(plain.u), self.holdout.sample.values
        u, v = shifted.factors()
        u, v = widen(xp.concat([u, -plain.u], axis=1)), widen(xp.concat([v, plain.v], axis=1))
        gaps = xp.sum((v @ (u.mT @ u)) * v, axis=1) / u.shape[0]  # mean square, by column
        return bool(xp.max(gaps) > max(100 * self.noise, float(xp.var(values)) / 4))

    def by_error(self, start: Trial, most: int) -> tuple[Trial, list[Trial]]:
        """The chosen stage, and the stages on both sides of `start` up to where they get worse.

        `start` has the evidence of all the training entries, so another must win clearly.
        """
        holdout, stages, best = self.holdout, [start], start
        if not self.found.at_rest:  # any stage would win, just by sweeping on
            most = start.model.rank
        while stages[0] is best and (rank := best.model.rank) < most:
            glance = self.found.clear and best is start
            larger = min(rank + 1 if glance else _next_rank(rank), most)
            trial = self._grown(best, larger, tuned=not glance)
            if trial.model.rank <= rank:
                break
            stages.insert(0, trial)
            if self._gains(trial, best) and (best is start or holdout.is_better(trial, best, 1.0)):
                best = trial
        if not holdout.is_better(best, start, _SURE if self.found.clear else _LIKELY):
            best = start
        while stages[-1].model.rank and not holdout.is_better(best, stages[-1], _SURE):
            stages.append(self._thinned(stages[-1]))
            if not holdout.is_better(best, stages[-1], 0.0):
                best = stages[-1]
        return best, stages

    def by_rank(self, start: Trial, rank: int) -> Trial:
        trial = start if start.model.rank == rank else self._grown(start, rank, tuned=True)
        if trial.model.rank == 0 < rank and self.mu is None and self.loss.count < TINY:
            # So few entries make all of x look like noise. The user knows better.
            size = self.holdout.mean_square**0.25
            model = trial.model.grown(rank, size, self.random)
            return self.holdout.attempt(model, _NEGLIGIBLE * size**2, 4 * _SWEEPS)
        return trial

    def by_lam(self, start: Trial, lam: float, most: int) -> Trial:
        """Add pairs until one is not worth lam."""
        trial, rank = start, start.model.rank
        while trial.model.rank == rank < most and np.all(self.loss.prices(trial.model) > lam):
            rank = min(_next_rank(rank), most)
            grown = self._grown(trial, rank, tuned=False)
            worth = np.sum(self.loss.prices(grown.model) > lam)
            if worth <= trial.model.rank:
                break
            # Pairs that cancel each other all look worth lam, but do not lower the objective.
            thinned = self.holdout.attempt(
                self.loss.prune(grown.model, lam), grown.mu, _SWEEPS, lam
            )
            if self._objective(thinned, lam) >= self._objective(trial, lam):
                break
            trial = self._tuned(grown)
        if np.all(self.loss.prices(trial.model) > lam):
            return trial
        model = self.loss.prune(trial.model, lam)
        self._count_as_noise(model)
        mu = max(trial.mu, self._prior_mu(model))
        return self._tuned(self.holdout.attempt(model, mu, _SWEEPS, lam))

    def _objective(self, trial: Trial, lam: float) -> float:
        model, xp = trial.model, namespace(trial.model.u)
        residual = widen(model.residual(self.holdout.split.training(self.holdout.all_entries())))
        ridge = trial.mu * model.squared_norm
        return (float(xp.sum(residual**2)) + ridge) / 2 + 2 * lam * model.rank

    def lambdas(self, stages: list[Trial]) -> list[float]:
        """For stages of falling rank, a lam at which each keeps its pairs and gains no other."""
        lambdas, dropped = [], self.noise_price
        for stage in stages:
            if stage.model.rank:
                weakest = float(self.loss.prices(stage.model)[-1])
                lambdas.append(math.sqrt(min(dropped, weakest / 2)) * math.sqrt(weakest))
                dropped = weakest
            else:
                lambdas.append(2 * max(dropped, self.noise_price))
        return np.minimum.accumulate(lambdas[::-1])[::-1].tolist()

    def _grown(self, trial: Trial, rank: int, tuned: bool) -> Trial:
        """With new pairs up to `rank`, less those that the ridge removes."""
        size = (self.noise_price / self.loss.count) ** 0.25
        model, mu = trial.model.grown(rank, size, self.random), trial.mu
        if self.mu is None and not trial.model.rank:
            per_line = (self.loss.count / length for length in self.loss.shape)
            mu = math.sqrt(self.found.noise) * sum(map(math.sqrt, per_line))  # the noise's own s_1
        trial = self.holdout.attempt(model, mu, _SWEEPS if self.found.clear else 2 * _SWEEPS)
        trial = self._tuned(trial) if tuned else trial
        return self.holdout.judge(self.loss.prune(trial.model, self.faded), trial.mu)

    def _thinned(self, trial: Trial) -> Trial:
        """The next stage down: lam rises past the weakest pair."""
        model = self.loss.prune(trial.model, (1 + 1e-5) * float(self.loss.prices(trial.model)[-1]))
        return self.holdout.attempt(model.leading(trial.model.rank - 1), trial.mu, _SWEEPS - 1)

    def _count_as_noise(self, model: Model) -> None:
        """To a model with too few pairs, the rest of the signal is noise."""
        residual = model.residual(self.holdout.sample)
        self.noise = max(self.noise, float(namespace(residual).mean(residual**2)))

    def _prior_mu(self, model: Model) -> float:
        """The ridge of a normal prior with the variance of these factors."""
        if self.mu is not None:
            return self.mu
        if model.rank == 0:
            return 0.0
        return self.noise * model.rank * sum(self.loss.shape) / model.squared_norm

    def _tuned(self, trial: Trial) -> Trial:
        if self.mu is not None or not self._ridge_matters(trial):
            return trial
        trial = self._walked(trial, 2.0, _MOST_MU_STEPS)
        return trial if self.found.clear else self._walked(trial, math.sqrt(2), 1)

    def _walked(self, first: Trial, factor: float, most_steps: int) -> Trial:
        """Move mu up, or else down, for as long as the held-out error falls."""
        trial = first
        for step in (factor, 1 / factor):
            for _ in range(most_steps):
                other = self.holdout.attempt(trial.model, trial.mu * step, _SWEEPS)
                # Beside a clear gap the prior is right, unless the entries say otherwise.
                at_gap = self.found.clear and trial.model.rank <= self.found.rank
                doubted = at_gap and not self.holdout.is_better(other, trial, _SURE)
                if doubted or not self._gains(other, trial):
                    break
                trial = other
            if trial is not first:
                break
        return trial

    def _gains(self, trial: Trial, other: Trial) -> bool:
        return trial.error < (1 - _NEGLIGIBLE) * other.error - self.holdout.floor

    def _ridge_matters(self, trial: Trial) -> bool:
        """Whether mu shrinks the weakest pair noticeably, in the lines with the fewest entries."""
        if trial.model.rank == 0:
            return False
        xp, model = namespace(trial.model.u), trial.model
        sides = (self.loss.rows, model.v), (self.loss.cols, model.u)
        curvature = min(
            float(np.quantile(lines.counts, 0.02)) * float(xp.min(xp.mean(other**2, axis=0)))
            for lines, other in sides
        )
        return trial.mu > _NEGLIGIBLE * curvature


def _next_rank(rank: int) -> int:
    return 2 * rank + 6
