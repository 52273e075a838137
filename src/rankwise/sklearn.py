"""scikit-learn estimators that find their own rank."""

import warnings
from typing import Any, Self

import numpy as np

from ._arrays.backend import Array
from ._arrays.intake import as_count
from ._arrays.lines import lines_of
from ._arrays.missing import as_entries, masked_as_nan
from ._arrays.sparse import is_sparse
from ._factor.completion.solve import complete
from ._factor.solve import factorize
from ._spectral.verdict import MIN_SIDE

try:
    from sklearn.base import (
        BaseEstimator,
        ClassNamePrefixFeaturesOutMixin,
        OneToOneFeatureMixin,
        TransformerMixin,
    )
    from sklearn.utils import check_random_state
    from sklearn.utils.extmath import svd_flip
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError:
    raise ImportError(
        "rankwise.sklearn needs the 'sklearn' extra: pip install 'scikit-learn>=1.6'"
    ) from None

__all__ = ["AdaptiveSVD", "LowRankImputer"]

_FLOATS = [np.float64, np.float32]


class AdaptiveSVD(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Principal components, as many as stand above the noise.

    Dense input is centred; sparse input is not. `n_components`, or `energy` (the share of the
    variance to keep), sets the count instead, and `max_rank` caps it. Where `rank_`, the count
    that was found, is under `min_components`, that many are kept, so that later steps get input.
    Under 10 samples or features, noise cannot be told from signal, and every component is kept.

    Fitting sets `n_components_`, `rank_`, `components_`, `singular_values_`,
    `explained_variance_ratio_` and `mean_`.

    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 40)) + rng.normal(size=(200, 40))
    >>> AdaptiveSVD().fit_transform(X).shape
    (200, 3)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        energy: float | None = None,
        max_rank: int | None = None,
        min_components: int = 1,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.energy = energy
        self.max_rank = max_rank
        self.min_components = min_components
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of X, which has one sample in each row."""
        X = validate_data(self, X, accept_sparse=("csr", "csc"), dtype=_FLOATS)
        least = min(as_count(self.min_components, "min_components"), *X.shape)
        if self.n_components is not None:
            if self.energy is not None:
                raise ValueError("give at most one of n_components and energy")
            if as_count(self.n_components, "n_components") > min(X.shape):
                raise ValueError(
                    f"n_components={self.n_components} is more than n_samples={X.shape[0]} "
                    f"or n_features={X.shape[1]}"
                )
        self.mean_ = np.zeros(X.shape[1], X.dtype)
        if not is_sparse(X):
            self.mean_ += X.mean(axis=0, dtype=np.float64)
            X = X - self.mean_
            X -= X.mean(axis=0, dtype=np.float64)  # the rounding of a large mean is no component
        rank, seed = self.n_components, _seed(self.random_state)
        if rank is None and self.energy is None and min(X.shape) < MIN_SIDE:
            rank = min(X.shape)
        fit = factorize(X, rank=rank, energy=self.energy, max_rank=self.max_rank, seed=seed)
        self.rank_ = fit.rank
        if fit.rank < least:
            fit = factorize(X, rank=least, seed=seed)
        lengths = np.linalg.norm(fit.v, axis=0)
        shares = (lengths / lengths[:1]) ** 4
        # X may have fewer directions than were asked for: the rest are arbitrary, and empty.
        asked = min(self.n_components or 0, X.shape[1] if self.max_rank is None else self.max_rank)
        missing = max(0, max(least, asked) - fit.rank)
        spare = np.random.default_rng(seed).normal(size=(X.shape[1], missing)).astype(X.dtype)
        directions = np.linalg.qr(np.hstack([fit.v / lengths, spare]))[0]
        self.n_components_ = self._n_features_out = directions.shape[1]
        self.components_ = svd_flip(None, directions.T, u_based_decision=False)[1]
        self.singular_values_ = np.pad(lengths**2, (0, missing))
        self.explained_variance_ratio_ = np.pad(fit.energy * shares / shares.sum(), (0, missing))
        return self

    def transform(self, X: Any) -> Array:
        """The scores of the samples, of shape (n_samples, n_components_)."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse=("csr", "csc"), dtype=_FLOATS, reset=False)
        if is_sparse(X):
            return X @ self.components_.T - self.mean_ @ self.components_.T
        return (X - self.mean_) @ self.components_.T

    def inverse_transform(self, X: Any) -> Array:
        """The samples that these scores stand for: the input, less its noise."""
        check_is_fitted(self)
        X = check_array(X, dtype=_FLOATS, ensure_min_features=0)
        if X.shape[1] != self.n_components_:
            raise ValueError(f"X has {X.shape[1]} columns, for {self.n_components_} components")
        return X @ self.components_ + self.mean_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class LowRankImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Fill each NaN from the other values in its row. The arguments are those of `complete`.

    A row is modelled as `scores @ components_ * scale_ + mean_`, with the scores from a ridge
    regression, of penalty `mu_`, on its observed values. Fitting sets those attributes,
    `n_components_` and `held_out_error_`.
    """

    def __init__(
        self,
        *,
        lam: float | None = None,
        rank: int | None = None,
        max_rank: int | None = None,
        mu: float | None = None,
        scale: bool | None = None,
        random_state: Any = 0,
    ) -> None:
        self.lam = lam
        self.rank = rank
        self.max_rank = max_rank
        self.mu = mu
        self.scale = scale
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn how the columns of X vary together."""
        X = validate_data(self, masked_as_nan(X), dtype=_FLOATS, ensure_all_finite="allow-nan")
        options = self.get_params()
        fit = complete(X, offsets="columns", seed=_seed(options.pop("random_state")), **options)
        if len(fit.empty_cols):
            names = getattr(self, "feature_names_in_", np.arange(X.shape[1]))[fit.empty_cols]
            warnings.warn(
                f"the columns {names.tolist()} have no observed value, and are filled with the "
                "mean of the other columns",
                RuntimeWarning,
                stacklevel=2,
            )
        self.components_ = fit.v.T
        self.scale_ = np.ones_like(fit.col_offsets) if fit.col_scales is None else fit.col_scales
        self.mean_ = fit.v @ fit.u.mean(axis=0) * self.scale_ + fit.col_offsets
        self.n_components_, self.mu_, self.held_out_error_ = fit.rank, fit.mu, fit.held_out_error
        return self

    def transform(self, X: Any) -> Array:
        """A copy of X with every NaN filled, and nothing else changed."""
        check_is_fitted(self)
        X = validate_data(
            self,
            masked_as_nan(X),
            dtype=_FLOATS,
            ensure_all_finite="allow-nan",
            reset=False,
            copy=True,
        )
        (holed,) = np.nonzero(np.isnan(X).any(axis=1))
        if len(holed):
            rows = X[holed]
            X[holed] = np.where(np.isnan(rows), self._predict(rows.astype(np.float64)), rows)
        return X

    def _predict(self, rows: Array) -> Array:
        v = self.components_.T.astype(np.float64)
        scores = np.zeros((len(rows), self.n_components_))
        if self.n_components_:
            entries = as_entries((rows - self.mean_) / self.scale_, "X")
            # A row with fewer values than pairs needs some ridge, to get the smallest scores.
            ridge = max(self.mu_, 1e-8 * np.mean(v**2))
            scores = lines_of(entries).solve(v, np.zeros(len(v)), scores + ridge)
        return scores @ v.T * self.scale_ + self.mean_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _seed(random_state: Any) -> int:
    if isinstance(random_state, (int, np.integer)):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))
