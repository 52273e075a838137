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
    with pytest.raises(ValueError, match=r"the source has fc .*, the base student\.fc"):
        rw.scan(layer, minus={"student": layer, "teacher": layer})


def test_adapters(rng):
    def adapter(rank):
        a, b = rng.normal(size=(rank, 30)), rng.normal(size=(40, rank))
        return {"q.lora_A.weight": a, "q.lora_B.weight": b}, b @ a

    (late, product), model = adapter(4), {"q.weight": rng.normal(size=(40, 30))}
    assert_measures(rw.scan(late, minus=model).rows[0], product)
    assert rw.scan(late, minus=late).rows[0]["hard_rank"] == 0
    for early, earlier_product in (adapter(4), adapter(2)):
        assert_measures(rw.scan(late, minus=early).rows[0], product - earlier_product)


def trained(rng, dtype, share):
    """A base with loud rows and columns, and in float32 its sum with an update of rank 8."""
    base = (
        rng.normal(size=(400, 300)) * rng.lognormal(0, 0.5, 300) * rng.lognormal(0, 0.5, (400, 1))
    )
    update = reference.with_spectrum(rng, base.shape, np.linspace(3, 2, 8))
    update *= share * np.linalg.norm(base) / np.linalg.norm(update)
    base = base.astype(dtype)
    return (base.astype(float) + update).astype(np.float32), base


def verdict(w, base):
    [row] = rw.scan({"w": w}, minus={"w": base}).rows
    return row["mp_spikes"], row["near_rounding"]


@pytest.mark.parametrize(("dtype", "share"), [(ml_dtypes.bfloat16, 1e-2), (np.float16, 1.2e-3)])
def test_widening_does_not_hide_the_rounding(rng, dtype, share):
    w, base = trained(rng, dtype, share)
    w = w.astype(dtype)
    for ours, theirs in [(dtype, dtype), ("f4", "f4"), ("f4", dtype), (dtype, "f8")]:
        assert verdict(w.astype(ours), base.astype(theirs)) == (8, True)


def test_rounding_that_both_ends_share_is_not_charged(backend, rng):
    w, base = trained(rng, ml_dtypes.bfloat16, 1e-3)
    if backend.dtype in ("float32", "float64"):
        w = backend.array(w.astype(float))
    assert verdict(w, base) == (8, False)
    assert verdict(w, base.astype(np.float32)) == (8, False)


@pytest.mark.parametrize("spread", [0, 1, 2])
def test_rounding_that_one_end_holds_is_charged(rng, spread):
    w = rng.normal(size=(300, 300)) * rng.lognormal(0, spread, 300)
    w = (w * rng.lognormal(0, spread, (300, 1))).astype(np.float32)
    assert verdict(w, w.astype(ml_dtypes.bfloat16)) == (0, True)


def test_a_few_flipped_roundings_are_no_spikes(rng):
    w, base = trained(rng, ml_dtypes.bfloat16, 1e-7)
    assert verdict(w.astype(base.dtype), base) == (0, True)


@pytest.mark.parametrize(
    ("base", "shown"),
    [
        ({"model.a": np.eye(3), "model.b": np.eye(3)}, r"model\.a \(3, 3\)"),
        ({"b": np.eye(4), "a": np.eye(4)}, r"a \(4, 4\)"),
    ],
)
def test_an_unrelated_base_is_an_error(base, shown):
    with pytest.raises(ValueError, match=rf"source has module\.a \(3, 3\), the base {shown}\Z"):
        rw.scan({"module.a": np.eye(3), "module.b": np.eye(3)}, minus=base)


def test_matrices_that_only_the_base_has_get_a_reason():
    stack = np.ones((2, 3, 3))
    ours = {"a": np.eye(3), "experts": stack.astype(np.int8)}
    base = {"a": np.eye(3), "experts": stack, "gone": np.eye(3), "bias": np.ones(3)}
    report = rw.scan(ours, minus=base)
    assert report.skipped[1:] == [{"name": "gone", "reason": "only in the base"}]
    assert "1 matrix that only the base has" in str(report)
    assert rw.scan(ours, minus=base, include="a").skipped == []


def test_the_wrappers_of_peft_are_seen_through(rng):
    w = rng.normal(size=(6, 5))
    head = {"original_module.weight": w, "modules_to_save.default.weight": 3 * w}
    wrapped = {"base_model.model": {"head": head, "k.weight": w, "q.base_layer.weight": 2 * w}}
    plain = {f"{name}.weight": w for name in ("head", "k", "q")}
    for ours, base, changes in [(wrapped, plain, [2, 0, 0, 1]), (plain, wrapped, [2 / 3, 0, 0.5])]:
        assert_allclose([row["relative_norm"] for row in rw.scan(ours, minus=base).rows], changes)
    assert rw.scan(wrapped, minus=plain).skipped == []


def test_a_live_convolution_is_paired_with_its_stored_kernel(torch):
    model = torch.nn.Sequential(torch.nn.Conv1d(8, 16, 16, bias=False))
    stored = {"0.weight": 2 * model[0].weight.detach()}
    for ours, base, change in [(model, stored, 0.5), (stored, model, 1)]:
        [row] = rw.scan(ours, minus=base).rows
        assert (row["shape"], row["relative_norm"]) == ((16, 128), pytest.approx(change))


def summary(tuned, base):
    return " ".join(str(rw.scan(tuned, minus=base)).partition("\n\n")[2].split())


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_summary_says_which_layers_changed_and_at_what_rank(rng, dtype):
    names = [f"h.{i}.{kind}" for i in range(3) for kind in ("k", "mlp", "out", "q", "v")]
    base = {name: rng.normal(size=(120, 100)).astype(np.float32) for name in names}
    tuned = {}
    for name, w in base.items():
        rank = {"q": 4, "v": 8}.get(name[-1], 0)
        update = rng.normal(size=(120, rank)) @ rng.normal(size=(rank, 100)) / 10
        tuned[name] = (w + update).astype(dtype)
    text = summary(tuned, base)
    rest = "Unchanged" if dtype is np.float32 else "no more than rounding, as by a cast"
    assert f"{rest}: h.0.k and 8 more. - Changed: 6 of 15, in h.*.q, h.*.v." in text
    assert "above its noise: 4 to 8 (h.0.v), median 4." in text
    assert "unlike noise" not in text


def test_an_update_without_a_bulk_has_a_rough_count(rng):
    base = rng.normal(size=(200, 200))
    heavy = reference.with_spectrum(rng, base.shape, 1 / np.arange(1, 201))
    assert "In 1 of 1 the bulk is unlike noise" in summary({"w": base + heavy}, {"w": base})
    noise = summary({"w": base + rng.normal(size=base.shape)}, {"w": base})
    assert "0 in every changed matrix. - Changed most" in noise
