"""`minus`: the update of each layer, and the rounding around it."""

import ml_dtypes
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rankwise as rw


def assert_measures(row, update, rtol=1e-9):
    for key, value in reference.ranks_and_norms(update).items():
        assert_allclose(row[key], value, rtol, err_msg=key)


@pytest.mark.parametrize("shape", [(60, 330), (4, 3)])
@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_the_update_on_every_backend(backend, rng, shape, scale):
    base = backend.rounded(scale * rng.normal(size=shape))
    w = backend.rounded(base + 0.1 * scale * reference.spiked(rng, shape, [9, 5]))
    for stored_base in (backend.array(base), base.astype(backend.dtype)):
        [row] = rw.scan({"w": backend.array(w)}, minus={"w": stored_base}).rows
        assert_measures(row, w - base, backend.accuracy)
        expected = np.linalg.norm(w - base) / np.linalg.norm(base)
        assert row["relative_norm"] == pytest.approx(expected, rel=backend.accuracy)
        assert row["mp_spikes"] == reference.bulk_fit(w - base)["mp_spikes"]
        assert row["near_rounding"] is False


def test_widening_comes_before_subtracting():
    w, base = (np.diag(values).astype(np.float16) for values in ([6e4, 1], [-6e4, 2.0**-14]))
    [row] = rw.scan({"w": w}, minus={"w": base}).rows
    assert row["nuclear_norm"] == pytest.approx(12e4 + 1 - 2.0**-14, rel=1e-12)


@pytest.mark.parametrize(
    ("dtype", "is_near"), [(ml_dtypes.bfloat16, True), (np.float32, False), (np.float64, False)]
)
def test_a_merged_adapter_shows_its_rank(rng, dtype, is_near):
    """Loud columns round more coarsely than the rest, and that is no spike."""
    base = (rng.normal(size=(400, 300)) * rng.lognormal(0, 0.7, 300)).astype(dtype)
    update = reference.with_spectrum(rng, base.shape, np.linspace(4, 2, 8))
    report = rw.scan({"w": (base.astype(float) + update).astype(dtype)}, minus={"w": base})
    [row] = report.rows
    assert (row["mp_spikes"], row["near_rounding"]) == (8, is_near)
    assert row["hard_rank"] > 200 if is_near else row["hard_rank"] == 8
    assert ("Near the rounding" in str(report)) == is_near
    assert str(report).split()[:3] == ["name", "shape", "spikes"]


def test_a_cast_alone_is_no_update(rng):
    base = rng.standard_t(3, size=(400, 300)).astype(np.float32)
    [row] = rw.scan({"w": base.astype(ml_dtypes.bfloat16)}, minus={"w": base}).rows
    assert (row["mp_spikes"], row["near_rounding"]) == (0, True)


def test_tensors_are_paired_by_name_across_a_wrapper(rng):
    w = rng.normal(size=(6, 5))
    base = {"same": w, "moved": w, "grown": w[:4], "packed": w.astype(np.int8), "bad": w * np.nan}
    tuned = dict.fromkeys([*base, "new"], w) | {"moved": 3 * w}
    for prefix, report in [
        ("model.", rw.scan({"model": tuned}, minus=base)),
        ("", rw.scan(tuned, minus={"module": base})),
    ]:
        moved, same = report.rows
        assert_measures(moved, 2 * w)
        assert (same["hard_rank"], same["relative_norm"], same["mp_spikes"]) == (0, 0, 0)
        assert "Unchanged: same" in str(report)
        reasons = {entry["name"].removeprefix(prefix): entry["reason"] for entry in report.skipped}
        assert reasons.pop("packed").startswith("in the base: quantised")
        assert reasons == {
            "bad": "its base holds NaN or infinity",
            "grown": "its shape is (6, 5), but (4, 5) in the base",
            "new": "not in the base",
        }


def test_an_ambiguous_prefix_is_not_guessed():
    layer = {"fc": np.eye(3)}
    report = rw.scan(layer, minus={"student": layer, "teacher": layer})
    assert report.skipped == [{"name": "fc", "reason": "not in the base"}]


def test_adapters(rng):
    def adapter(rank):
        a, b = rng.normal(size=(rank, 30)), rng.normal(size=(40, rank))
        return {"q.lora_A.weight": a, "q.lora_B.weight": b}, b @ a

    (late, product), model = adapter(4), {"q.weight": rng.normal(size=(40, 30))}
    assert_measures(rw.scan(late, minus=model).rows[0], product)
    assert rw.scan(late, minus=late).rows[0]["hard_rank"] == 0
    for early, earlier_product in (adapter(4), adapter(2)):
        assert_measures(rw.scan(late, minus=early).rows[0], product - earlier_product)
