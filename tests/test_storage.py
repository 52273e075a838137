"""`Factorization.save` and `load`."""

import os
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import rankwise as rw

SCALARS = ["rank", "lam", "mu", "loss", "objective", "energy", "converged", "set_by"]
VERSION_1 = {
    "format": "rankwise.Factorization",
    "version": "1",
    "lam": "0.5",
    "mu": "0.0",
    "loss": "0.25",
    "objective": "1.25",
    "energy": "0.9",
    "converged": "true",
    "set_by": '"lam=0.5"',
}
TENSORS = {"u": np.array([[1.0], [2.0]]), "v": np.array([[3.0]])}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "fit.safetensors"


@pytest.fixture
def fit(rng):
    return rw.factorize(rng.normal(size=(16, 13)), rank=3)


def test_every_stage_reads_back_equal(backend, rng, file):
    for stage in rw.rank_path(backend.array(rng.normal(size=(16, 13))), mu=0.1, max_rank=3):
        stage.save(file)
        loaded = rw.Factorization.load(file)
        assert_array_equal(loaded.u, backend.host(stage.u), strict=True)
        assert_array_equal(loaded.v, backend.host(stage.v), strict=True)
        assert [getattr(loaded, name) for name in SCALARS] == [getattr(stage, n) for n in SCALARS]


def test_memory_order_and_an_overflowed_loss_survive(fit, file):
    odd = replace(fit, u=np.asfortranarray(fit.u), v=fit.v[::-1], loss=np.inf)
    odd.save(str(file))
    loaded = rw.Factorization.load(str(file))
    assert_array_equal(loaded.u, odd.u)
    assert_array_equal(loaded.v, odd.v)
    assert loaded.loss == np.inf


def test_version_1_opens(file):
    save_file(TENSORS, file, VERSION_1)
    loaded = rw.Factorization.load(file)
    assert loaded.to_dense().tolist() == [[3], [6]]
    assert [getattr(loaded, n) for n in SCALARS] == [1, 0.5, 0, 0.25, 1.25, 0.9, True, "lam=0.5"]


def test_a_failed_save_keeps_the_old_file(fit, file, monkeypatch):
    def disk_full(descriptor):
        raise OSError("disk full")

    file.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="disk full"):
        fit.save(file)
    assert [(path, path.read_bytes()) for path in file.parent.iterdir()] == [(file, b"old")]


def test_saving_through_a_link_keeps_the_link_and_the_permissions(fit, file):
    link = file.with_name("link")
    file.touch(0o600)
    link.symlink_to(file)
    fit.save(link)
    assert link.is_symlink()
    assert file.stat().st_mode & 0o777 == 0o600
    assert rw.Factorization.load(file).rank == 3


def test_a_missing_folder_is_named(fit, file):
    with pytest.raises(FileNotFoundError, match=r"inner\.safetensors"):
        fit.save(file / "inner.safetensors")


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        (TENSORS, None, "not written by Factorization.save"),
        (TENSORS, VERSION_1 | {"version": "99"}, "needs a newer rankwise"),
        (TENSORS, {"format": VERSION_1["format"], "version": "1"}, "lacks the field 'lam'"),
        (TENSORS | {"v": np.ones((1, 2))}, VERSION_1, "mismatched shapes"),
    ],
)
def test_other_files_are_refused(file, tensors, metadata, message):
    save_file(tensors, file, metadata)
    with pytest.raises(ValueError, match=f"fit.safetensors: .*{message}"):
        rw.Factorization.load(file)


def test_a_truncated_file_is_refused(fit, file):
    fit.save(file)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cannot load .*fit\.safetensors"):
        rw.Factorization.load(file)


OPTIONAL = {
    "row_offsets": np.array([1.0, 0.0]),
    "col_offsets": np.array([10.0]),
    "col_scales": np.array([2.0]),
    "empty_rows": np.array([1]),
    "empty_cols": np.zeros(0, np.int64),
}


def test_version_1_opens_with_its_optional_fields(file):
    save_file(TENSORS | OPTIONAL, file, VERSION_1 | {"held_out_error": "0.75"})
    loaded = rw.Factorization.load(file)
    assert loaded.to_dense().tolist() == [[18], [22]]
    assert (loaded.held_out_error, loaded.empty_rows.tolist()) == (0.75, [1])


@pytest.mark.usefixtures("jax_viewed")
def test_a_completion_reads_back_equal(backend, rng, file):
    x = np.outer(rng.normal(size=16), rng.normal(size=13)) + 5
    x[3] = np.nan
    fit = rw.complete(backend.array(x), offsets="both", scale=True)
    fit.save(file)
    loaded = rw.Factorization.load(file)
    for name in ("u", "v", *OPTIONAL):
        assert_array_equal(getattr(loaded, name), backend.host(getattr(fit, name)), strict=True)
    assert (repr(loaded), loaded.path) == (repr(fit), None)


def test_offsets_of_the_wrong_length_are_refused(file):
    save_file(TENSORS | {"row_offsets": np.ones(3)}, file, VERSION_1)
    with pytest.raises(ValueError, match="row_offsets of shape"):
        rw.Factorization.load(file)
