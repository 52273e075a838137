"""`AdaptiveSVD` and `LowRankImputer`."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from rankwise.sklearn import AdaptiveSVD, LowRankImputer


@parametrize_with_checks([AdaptiveSVD(), LowRankImputer()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.fixture
def samples(rng):
    return rng.normal(size=(300, 4)) @ rng.normal(size=(4, 30)) + rng.normal(0, 0.1, (300, 30)) + 50


@pytest.fixture
def cancer():
    return load_breast_cancer(as_frame=True)


def with_holes(rng, table):
    return table + np.where(rng.random(table.shape) < 0.2, np.nan, 0)


def test_svd_finds_the_rank_and_equals_pca(samples):
    ours, pca = AdaptiveSVD().fit(samples[:200]), PCA(4, svd_solver="full").fit(samples[:200])
    assert ours.n_components_ == ours.rank_ == 4
    for name in ("components_", "singular_values_", "explained_variance_ratio_", "mean_"):
        assert_allclose(getattr(ours, name), getattr(pca, name), 1e-6, 1e-8)
    scores = ours.transform(samples[200:])
    assert_allclose(scores, pca.transform(samples[200:]), 0, 1e-6)
    assert_allclose(ours.inverse_transform(scores), pca.inverse_transform(scores))
    assert_allclose(ours.transform(scipy.sparse.csr_array(samples[200:])), scores, 0, 1e-9)


def test_sparse_input_is_not_centred(samples):
    x = scipy.sparse.csr_array(samples)
    expected = TruncatedSVD(3, algorithm="arpack").fit(x).singular_values_
    assert_allclose(AdaptiveSVD(3).fit(x).singular_values_, expected, 1e-6)


def test_svd_options(samples):
    assert AdaptiveSVD(energy=0.6).fit(samples).n_components_ == PCA(0.6).fit(samples).n_components_
    assert AdaptiveSVD(max_rank=2).fit(samples).n_components_ == 2
    with pytest.raises(ValueError, match="n_components=31 is more than"):
        AdaptiveSVD(31).fit(samples)
    with pytest.raises(ValueError, match="at most one of n_components and energy"):
        AdaptiveSVD(2, energy=0.5).fit(samples)


@pytest.mark.parametrize("least", [0, 1])
def test_noise_keeps_the_least_components(rng, least):
    x = rng.normal(size=(200, 20))
    svd = AdaptiveSVD(min_components=least).fit(x)
    assert (svd.rank_, svd.transform(x).shape) == (0, (200, least))
    assert svd.inverse_transform(svd.transform(x)).shape == x.shape


def test_too_few_features_keep_every_component(samples):
    assert AdaptiveSVD().fit(samples[:, :9]).n_components_ == 9


def test_new_rows_are_filled_and_observed_values_kept(rng, cancer):
    table = cancer.data.to_numpy()
    holed = with_holes(rng, table)
    imputer, new = LowRankImputer().fit(holed[:400]), holed[400:].copy()
    filled, hidden = imputer.transform(new), np.isnan(new)
    assert_array_equal(new, holed[400:])
    assert_array_equal(filled[~hidden], new[~hidden])
    errors = (filled - table[400:]) / table.std(axis=0)
    assert np.sqrt(np.mean(errors[hidden] ** 2)) < 0.5  # column means give 1


def test_a_row_is_a_ridge_regression(rng, samples):
    imputer, row = LowRankImputer(mu=3).fit(samples), with_holes(rng, samples[0])
    seen, v = ~np.isnan(row), imputer.components_.T
    target = ((row - imputer.mean_) / imputer.scale_)[seen]
    scores = np.linalg.solve(v[seen].T @ v[seen] + 3 * np.eye(4), v[seen].T @ target)
    expected = v @ scores * imputer.scale_ + imputer.mean_
    assert_allclose(imputer.transform([row])[0, ~seen], expected[~seen])


def test_an_empty_row_gets_the_means(samples):
    filled = LowRankImputer().fit(samples).transform(np.full((1, 30), np.nan))
    assert_allclose(filled[0], samples.mean(axis=0), 0, 0.02)


def test_an_empty_column_is_kept_and_named(samples):
    frame = pd.DataFrame(samples).add_prefix("c").assign(c3=np.nan)
    with pytest.warns(RuntimeWarning, match=r"\['c3'\] have no observed value"):
        assert np.isfinite(LowRankImputer().fit_transform(frame)).all()


def test_a_pipeline_keeps_names_and_classifies(rng, cancer):
    frame = with_holes(rng, cancer.data).set_axis(range(1000, 1569))
    steps = LowRankImputer(), StandardScaler(), AdaptiveSVD(), LogisticRegression()
    pipeline = make_pipeline(*steps).set_output(transform="pandas")
    assert cross_val_score(pipeline, frame, cancer.target, cv=3).mean() > 0.94
    filled = pipeline.fit(frame, cancer.target)[0].transform(frame)
    assert filled.columns.equals(frame.columns)
    assert filled.index.equals(frame.index)
    assert pipeline[:-1].transform(frame).columns[0] == "adaptivesvd0"
    with pytest.raises(ValueError, match="feature names should match"):
        pipeline.predict(frame[frame.columns[::-1]])


def test_without_scikit_learn_the_extra_is_named():
    code = "import sys; sys.modules['sklearn'] = None; import rankwise.sklearn"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs the 'sklearn' extra" in run.stderr.splitlines()[-1]


def test_a_large_mean_is_no_component(rng):
    X = rng.normal(size=(500, 3)) @ rng.normal(size=(3, 100)) + 100
    assert AdaptiveSVD().fit(X.astype("float32")).n_components_ == 3


def test_as_many_components_as_were_asked_for(rng):
    X = rng.normal(size=(50, 3)) @ rng.normal(size=(3, 20))
    model = AdaptiveSVD(5).fit(X)
    assert_allclose(model.components_ @ model.components_.T, np.eye(5), atol=1e-12)
    assert_allclose(model.inverse_transform(model.transform(X)), X, atol=1e-10)
    assert AdaptiveSVD().fit_transform(np.ones((20, 12))).shape == (20, 1)


def test_masked_entries_are_filled(rng):
    X = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 40))
    masked = np.ma.masked_equal(np.where(rng.random(X.shape) < 0.2, -999, X), -999)
    assert_allclose(LowRankImputer().fit_transform(masked), X, atol=1e-4)


def test_rows_with_fewer_values_than_pairs(rng):
    X = rng.normal(size=(300, 4)) @ rng.normal(size=(4, 20))
    new = np.where(rng.random((100, 20)) < 0.9, np.nan, X[200:])
    filled = LowRankImputer().fit(X[:200]).transform(new)
    assert np.linalg.norm(filled - X[200:]) < np.linalg.norm(X[200:])
