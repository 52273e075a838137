"""How `scan` reads tensors as matrices, what it skips, and what it leaves as it was."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import reference
import scipy.sparse
import threadpoolctl
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

import rankwise as rw
from rankwise._checkpoints import jobs, workers


def rows(report):
    return {row["name"]: row for row in report.rows}


def reasons(report):
    return {entry["name"]: entry["reason"] for entry in report.skipped}


def assert_measures(row, matrix, rtol=1e-9):
    assert row["shape"] == matrix.shape
    for key, value in reference.ranks_and_norms(matrix.astype(float)).items():
        assert_allclose(row[key], value, rtol, err_msg=key)


def test_a_nested_mapping_on_every_backend(backend, rng):
    shapes = {"fc": (330, 60), "conv": (60, 5, 4, 3), "experts": (2, 60, 60)}
    x = {name: backend.rounded(rng.normal(size=shape)) for name, shape in shapes.items()}
    report = rw.scan({"net": [{name: backend.array(w) for name, w in x.items()}], "step": 3})
    expected = {"conv": x["conv"].reshape(60, 60), "experts[0]": x["experts"][0]}
    expected |= {"experts[1]": x["experts"][1], "fc": x["fc"]}
    assert list(rows(report)) == [f"net.0.{name}" for name in expected]
    for row, matrix in zip(report.rows, expected.values(), strict=True):
        assert list(row) == ["name", "shape", *rw.measure(matrix), "dtype", "read_as"]
        assert {type(value) for value in row.values()} == {str, tuple, float, int}
        assert row["dtype"] == backend.dtype
        assert_measures(row, matrix, backend.accuracy)


def test_lists_and_sparse_matrices(rng):
    w = rng.normal(size=(6, 5))
    report = rw.scan({"a": w.tolist(), "b": scipy.sparse.csr_array(w), "c": [[1, 2], [3]]})
    assert list(rows(report)) == ["a", "b"]
    for row in report.rows:
        assert_measures(row, w)
    assert "not a readable array" in reasons(report)["c"]


@pytest.mark.parametrize(
    ("name", "shape", "arrange"),
    [
        ("conv.weight", (8, 3, 5, 5), lambda w: w.reshape(8, 75)),
        ("dw.weight", (512, 1, 10), lambda w: w.reshape(512, 10)),
        ("ups.0.weight", (32, 20, 16), lambda w: w.reshape(32, 320)),
        ("pos_conv.weight", (8, 6, 128), lambda w: w.reshape(8, 768)),
        ("pos_embed", (1, 20, 30), lambda w: w[0]),
        ("Conv_0.kernel", (3, 3, 4, 8), lambda w: w.reshape(36, 8).T),
        ("params/Conv_0/kernel", (3, 3, 4, 8), lambda w: w.reshape(36, 8).T),
        ("conv2d/kernel:0", (3, 3, 4, 8), lambda w: w.reshape(36, 8).T),
        ("dw/depthwise_kernel:0", (3, 3, 4, 1), lambda w: w.reshape(9, 4).T),
        ("attention/query/kernel", (24, 3, 8), lambda w: w.reshape(24, 24)),
        ("attention.query.kernel", (24, 3, 8), lambda w: w.reshape(24, 24)),
    ],
)
def test_kernels_are_outputs_by_the_rest(rng, name, shape, arrange):
    w = rng.normal(size=shape)
    [row] = rw.scan({name: w}).rows
    assert_measures(row, arrange(w))
    assert "x".join(map(str, shape)) in row["read_as"]


@pytest.mark.parametrize(("name", "shape"), [("mlp.experts.w", (12, 6, 5)), ("w", (12, 20, 30))])
def test_a_stack_gets_a_row_an_expert_and_a_bad_one_costs_only_itself(rng, name, shape):
    w = rng.normal(size=shape)
    w[3, 0, 0] = np.inf
    report, good = rw.scan({name: w}), [i for i in range(12) if i != 3]
    assert list(rows(report)) == [f"{name}[{i}]" for i in good]
    assert reasons(report) == {f"{name}[3]": "holds NaN or infinity"}
    for row, i in zip(report.rows, good, strict=True):
        assert_measures(row, w[i])


def test_every_tensor_has_a_row_or_a_reason(rng, tmp_path):
    square = rng.normal(size=(64, 64))
    unfit = {
        "row": (np.ones((1, 8)), "vector"),
        "broken": (np.where(square > 3, np.nan, square), "NaN"),
        "nothing": (np.ones((0, 4)), "empty"),
        "h.0.attn.bias": (np.tril(np.ones((1, 1, 8, 8))), "buffer"),
        "keep": (square > 0, "buffer"),
        "a.weight": (square.astype(ml_dtypes.float8_e4m3fn), "quantised"),
        "a.weight_scale_inv": (square, "scales"),
        "b.qweight": (square.astype(np.int32), "quantised"),
        "b.scales": (square, "scales"),
        "c.weight": (np.ones((64, 1), np.uint8), "quantised"),
        "optimizer.state.0.exp_avg": (square, "optimizer"),
    }
    tensors = {name: w for name, (w, _) in unfit.items()}
    tensors |= {"dw": rng.normal(size=(512, 1, 10)), "square": square, "zero": 0 * square}
    save_file(tensors, tmp_path / "model.safetensors")
    for report in (rw.scan(tensors), rw.scan(tmp_path)):
        assert list(rows(report)) == ["dw", "square", "zero"]
        assert set(reasons(report)) == set(unfit)
        for name, (_, word) in unfit.items():
            assert word in reasons(report)[name], name


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ({"include": "h.1"}, ["h.1.attn.w", "h.1.mlp.w"]),
        ({"include": "*.mlp.*", "exclude": "h.10"}, ["h.1.mlp.w", "h.2.mlp.w"]),
        ({"include": ["h.2.attn", "wte*"]}, ["h.2.attn.w", "wte"]),
        ({"exclude": ["attn", "h.[12]"]}, ["h.10.mlp.w", "wte"]),
    ],
)
def test_patterns(patterns, expected):
    names = ["wte", *(f"h.{i}.{part}.w" for i in (10, 2, 1) for part in ("mlp", "attn"))]
    assert list(rows(rw.scan(dict.fromkeys(names, np.eye(3)), **patterns))) == expected


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (np.eye(3), {}, TypeError, "for one matrix, use measure"),
        ({}, {}, ValueError, "holds no tensors"),
        ([], {}, ValueError, "list of sources is empty"),
        ({"a.b": np.eye(2), "a": {"b": np.eye(2)}}, {}, ValueError, "two tensors named a.b"),
        ({"w": np.eye(2)}, {"include": "x"}, ValueError, "select no tensor.*look like w"),
        ({"w": np.eye(2)}, {"exclude": 3}, TypeError, "exclude must be a shell pattern"),
    ],
)
def test_bad_arguments(source, options, error, message):
    with pytest.raises(error, match=message):
        rw.scan(source, **options)


@pytest.mark.parametrize(
    ("down", "up"),
    [("q.lora_A.weight", "q.lora_B.weight"), ("q.lora_down.weight", "q.lora_up.weight")],
)
def test_a_lora_pair_on_every_backend(backend, rng, down, up):
    a, b = backend.rounded(rng.normal(size=(4, 60))), backend.rounded(rng.normal(size=(330, 4)))
    tensors = {down: backend.array(a), up: backend.array(b), "q.alpha": backend.array(12.0)}
    [row] = rw.scan(tensors).rows
    assert (row["name"], row["mp_spikes"]) == ("q.lora", 4)
    assert row["read_as"] == "LoRA product of rank 4, scale 3"
    assert_measures(row, 3 * b @ a, backend.accuracy)


def test_lora_pairs_of_every_shape(rng):
    a, b, long = rng.normal(size=(2, 5, 3, 3)), rng.normal(size=(7, 2, 1, 1)), np.ones((1, 10**5))
    report = rw.scan(
        {
            "conv": {"lora_A": a, "lora_B": b},
            "fresh": {"lora_A": a, "lora_B": 0 * b},
            "huge": {"lora_A": long, "lora_B": long.T},  # the product would take 80 GB
            "spoilt": {"lora_A": a, "lora_B": np.nan * b},
        }
    )
    conv, fresh, huge = report.rows
    assert_measures(conv, b.reshape(7, 2) @ a.reshape(2, 45))
    assert (fresh["stable_rank"], fresh["hard_rank"]) == (0, 0)
    assert huge["spectral_norm"] == pytest.approx(1e5)
    assert reasons(report) == {"spoilt.lora": "holds NaN or infinity"}
    assert "No LoRA scale was found" in str(report)


def test_two_of_three_factors_are_no_product():
    factors = {"lora_A": np.ones((2, 5)), "lora_E": np.ones((2, 1)), "lora_B": np.ones((7, 2))}
    assert list(rows(rw.scan({"q": factors}))) == ["q.lora_A", "q.lora_B"]


def test_a_live_module_is_left_as_it_was(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(9, 7), nn.Linear(9, 7))
    model.append(nn.Linear(20, 30, dtype=torch.bfloat16)).append(nn.Linear(4, 4, device="meta"))
    model[3].weight = model[2].weight
    model[2].register_buffer("table", torch.eye(5))
    loss = (model[2].weight ** 2).sum()
    before = {name: w.clone() for name, w in model[:5].state_dict().items()}
    random_state = torch.get_rng_state()

    with torch.autocast("cpu"):
        report = rw.scan(model)

    loss.backward()  # raises if a weight was written to
    assert model.training
    assert torch.equal(random_state, torch.get_rng_state())
    assert all(torch.equal(w, before[name]) for name, w in model[:5].state_dict().items())
    assert list(rows(report)) == ["0.weight", "2.weight", "4.weight"]
    for name, row in rows(report).items():
        assert_measures(row, before[name].flatten(1).double().numpy(), 1e-5)
    assert reasons(report)["3.weight"] == "tied to 2.weight"
    assert "1 tied weight" in " ".join(str(report).split())
    assert "buffer" in reasons(report)["2.table"]
    assert "meta device" in reasons(report)["5.weight"]


def test_a_live_adapter_gives_its_own_scale(torch):
    nn, layer = torch.nn, torch.nn.Module()
    layer.lora_A = nn.ModuleDict({"default": nn.Linear(20, 2, bias=False)})
    layer.lora_B = nn.ModuleDict({"default": nn.Linear(2, 30, bias=False)})
    layer.scaling = {"default": 8.0}
    [row] = rw.scan({"net": nn.ModuleDict({"q": layer})}).rows
    product = layer.lora_B["default"].weight.double() @ layer.lora_A["default"].weight.double()
    assert row["name"] == "net.q.lora"
    assert_measures(row, 8 * product.detach().numpy(), 1e-5)


def test_a_live_convolution_is_known_by_its_class(torch):
    model = torch.nn.Sequential(torch.nn.Conv1d(8, 16, 64), torch.nn.ConvTranspose2d(12, 8, 4))
    for row, layer, axis in zip(rw.scan(model).rows, model, ["outputs", "inputs"], strict=True):
        assert_measures(row, layer.weight.detach().flatten(1).numpy(), 1e-5)
        assert row["read_as"].endswith(f"{axis} x the rest")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_reparametrised_layer_is_not_measured_raw(torch):
    from torch.nn.utils import parametrizations, prune, spectral_norm, weight_norm

    wraps = [weight_norm, spectral_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
    for wrap in [*wraps, parametrizations.weight_norm, parametrizations.spectral_norm]:
        layer = wrap(torch.nn.Linear(6, 5))
        for report in (rw.scan(layer), rw.scan({"fc": layer.state_dict()})):
            assert report.rows == []
            assert sum("reparametrised" in reason for reason in reasons(report).values()) == 1
    lookalikes = dict.fromkeys(["weight_v", "weight_g", "w_orig"], np.eye(3))
    assert len(rw.scan(lookalikes).rows) == 3


@pytest.mark.filterwarnings("ignore")
def test_a_live_quantised_layer_gets_a_reason(torch):
    model = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.LSTM(5, 4))
    report = rw.scan(torch.ao.quantization.quantize_dynamic(model))
    assert list(reasons(report)) == ["0.weight", "1.weight"]
    assert all("quantised" in reason for reason in reasons(report).values())


def test_the_joined_factors_of_experts_are_no_product(torch):
    layer = torch.nn.Module()
    layer.lora_A = torch.nn.ModuleDict({"default": torch.nn.Linear(20, 6, bias=False)})
    layer.lora_B = torch.nn.ModuleDict({"default": torch.nn.Linear(6, 30, bias=False)})
    layer.r = {"default": 2}
    for name, source in {"ffn": layer, "experts.base_layer": layer.state_dict()}.items():
        report = rw.scan({name: source})
        assert report.rows == []
        assert "stack of experts" in reasons(report)[f"{name}.lora"]
    assert len(rw.scan({"experts.0.up": layer.state_dict()}).rows) == 1


@pytest.mark.parametrize(
    ("adapter", "magnitudes"),
    [("", "lora_magnitude_vector"), (".a", "lora_magnitude_vector.a.weight"), ("", "dora_scale")],
)
def test_dora_is_named(adapter, magnitudes):
    pair = {f"lora_A{adapter}.weight": np.eye(2, 5), f"lora_B{adapter}.weight": np.eye(7, 2)}
    report = rw.scan({"k": pair, "q": pair | {magnitudes: np.ones(7)}})
    assert ["DoRA" in row["read_as"] for row in report.rows] == [False, True]
    assert "DoRA's magnitudes are not applied to q.lora" in str(report)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("query", ["att/query/kernel:0"]),
        ("query/kernel", ["att/query/kernel:0"]),
        ("kernel:0", ["att/query/kernel:0"]),
        ("w[1]", ["experts.w[1]"]),
    ],
)
def test_patterns_for_slashes_and_experts(pattern, expected):
    tensors = {"att/query/kernel:0": np.eye(3), "experts.w": np.ones((3, 4, 4))}
    assert list(rows(rw.scan(tensors, include=pattern))) == expected


def test_memory_does_not_grow_with_the_layers(rng, tmp_path):
    w, peaks = rng.normal(size=(20_000, 32)).astype(ml_dtypes.bfloat16), []
    for count in (4, 40):
        save_file({f"l.{i}": w for i in range(count)}, tmp_path / "model.safetensors")
        tracemalloc.start()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(workers, "core_count", lambda: 2)
            assert len(rw.scan(tmp_path).rows) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2 * w.nbytes


def test_a_matrix_too_large_for_memory_is_a_reason():
    report = rw.scan({"vast": np.broadcast_to(1.0, (10**7, 10**7)), "w": np.eye(2)})
    assert list(rows(report)) == ["w"]
    assert "GiB of memory" in reasons(report)["vast"]


def blas_threads():
    return {p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"}


@pytest.fixture
def watched(monkeypatch, rng):
    """Four jobs on two cores, and the BLAS thread counts and workers that they ran with."""
    seen, run_batch = [], jobs.run_batch

    def watch(batch):
        seen.append((blas_threads(), threading.current_thread().name))
        return run_batch(batch)

    monkeypatch.setattr(workers, "run_batch", watch)
    monkeypatch.setattr(workers, "core_count", lambda: 2)
    return {f"w{i}": rng.normal(size=(300, 250)) for i in range(4)}, seen


def test_blas_threads_come_back_when_scans_overlap(watched):
    tensors, seen = watched
    with threadpoolctl.threadpool_limits(2, "blas"):  # this thread now controls them
        expected = rw.scan(tensors)
        assert blas_threads() == {2}
    assert [threads for threads, _ in seen] == [{1}] * 4
    before = blas_threads()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rw.scan, [tensors] * 6)) == [expected] * 6
    assert blas_threads() == before


def test_an_interrupt_restores_blas_and_frees_the_next_scan(watched, monkeypatch):
    def interrupt(batch):
        raise KeyboardInterrupt

    with threadpoolctl.threadpool_limits(2, "blas"), monkeypatch.context() as patch:
        patch.setattr(workers, "run_batch", interrupt)
        with pytest.raises(KeyboardInterrupt):
            rw.scan(watched[0])
        assert blas_threads() == {2}
    assert len(rw.scan(watched[0]).rows) == 4


def test_little_memory_means_fewer_workers(watched, monkeypatch):
    tensors, seen = watched
    monkeypatch.setattr(workers, "total_memory", lambda: 3 * 2**20)
    assert len(rw.scan(tensors).rows) == 4
    assert {worker for _, worker in seen} == {"rankwise_0"}


@pytest.mark.parametrize("shape", [(3, 3, 8, 16), (7, 7, 16, 3), (1, 1, 8, 16), (5, 8, 32)])
def test_a_haiku_kernel_has_its_outputs_last(rng, shape):
    w = rng.normal(size=shape)
    [row] = rw.scan({"net/~/conv_0": {"w": w}}).rows
    expected = w.reshape(-1, shape[-1]).T
    assert row["shape"] == expected.shape
    assert row["spectral_norm"] == pytest.approx(np.linalg.norm(expected, 2))


def test_a_pytorch_kernel_named_w_has_its_outputs_first():
    assert rw.scan({"conv.w": np.ones((16, 8, 3, 3))}).rows[0]["shape"] == (16, 72)


def test_containers_that_hold_themselves_or_each_other():
    shared, doubled = {"w": np.eye(3)}, [1]
    for _ in range(60):
        doubled = ["text", doubled, doubled]
    source = {"a": shared, "b": shared, "log": doubled}
    source["itself"] = source
    assert [row["name"] for row in rw.scan(source).rows] == ["a.w", "b.w"]
