"""Checkpoints as users save them, whole or broken."""

import argparse
import collections
import json
import subprocess
import sys

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import reference
from safetensors.numpy import save_file

import rankwise as rw

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n"


@pytest.fixture
def tensors(rng):
    shapes = {"h.10.w": (40, 30), "h.2.w": (8, 3, 3, 3), "h.2.b": (8,), "experts": (3, 20, 30)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def save(tensors, path, request, **options):
    if path.suffix == ".safetensors":
        save_file(tensors, path)
    elif path.suffix == ".npz":
        np.savez_compressed(path, **tensors)
    elif path.suffix == ".npy":
        np.save(path, tensors["h.10.w"])
    else:
        torch = request.getfixturevalue("torch")
        torch.save({name: torch.from_numpy(w) for name, w in tensors.items()}, path, **options)
    return path


def shard(tensors, folder, request, stem="model", suffix=".safetensors"):
    homes = {name: f"{stem}-{i}{suffix}" for i, name in enumerate(tensors)}
    for name, home in homes.items():
        save({name: tensors[name]}, folder / home, request)
    index = folder / f"{stem}{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": homes}))
    return index


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.pt", "pytorch_model.bin"])
def test_a_file_gives_what_its_arrays_give(tensors, tmp_path, request, name):
    path = save(tensors, tmp_path / name, request)
    (tmp_path / "training_args.bin").write_bytes(b"not weights")
    assert rw.scan(path) == rw.scan(str(tmp_path)) == rw.scan(tensors)


def test_the_pytorch_format_from_before_zip(tensors, tmp_path, request):
    path = save(tensors, tmp_path / "old.bin", request, _use_new_zipfile_serialization=False)
    assert rw.scan(path) == rw.scan(tensors)


@pytest.mark.parametrize("dtype", [">f4", "float16", "complex64", "uint8"])
def test_npy(rng, tmp_path, dtype):
    w = np.asfortranarray(rng.uniform(0, 100, (40, 30)).astype(dtype))
    np.save(tmp_path / "w.npy", w)
    [row] = rw.scan(tmp_path / "w.npy").rows
    expected = reference.singular_values(w.astype(complex)).sum()
    assert (row["name"], row["nuclear_norm"]) == ("w", pytest.approx(expected, rel=1e-5))


@pytest.mark.parametrize(("stem", "suffix"), [("model", ".safetensors"), ("pytorch_model", ".bin")])
def test_shards_follow_their_index(tensors, tmp_path, request, stem, suffix):
    index = shard(tensors, tmp_path, request, stem, suffix)
    save({"stale": np.eye(3)}, tmp_path / f"other{suffix}", request)
    report = rw.scan(tmp_path)
    assert report == rw.scan(index) == rw.scan(tensors)
    assert [row["name"] for row in report.rows[-2:]] == ["h.2.w", "h.10.w"]

    (tmp_path / f"{stem}-1{suffix}").unlink()
    with pytest.raises(FileNotFoundError, match=f"{stem}-1{suffix} is missing"):
        rw.scan(tmp_path)


def test_shards_need_no_index_but_must_be_one_model(tensors, tmp_path, request):
    shard(tensors, tmp_path, request).unlink()
    assert rw.scan(tmp_path) == rw.scan(tensors)
    save_file(tensors, tmp_path / "later.safetensors")
    with pytest.raises(ValueError, match="give them as separate sources"):
        rw.scan(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not JSON"), ('{"weight_map": {"w": "../w.safetensors"}}', "outside its folder")],
)
def test_a_bad_index(tmp_path, text, cause):
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        rw.scan(tmp_path)


def test_a_folder_of_checkpoints_points_to_them(tensors, tmp_path):
    (tmp_path / "step-5").mkdir()
    save_file(tensors, tmp_path / "step-5" / "model.safetensors")
    with pytest.raises(FileNotFoundError, match=r"holds no weight files.*step-5"):
        rw.scan(tmp_path)


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.npy", "m.pt"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><html>", "web page"),
    ],
    ids=["half", "start", "empty", "pointer", "page"],
)
def test_a_broken_file_is_one_line(tensors, tmp_path, request, name, damage, cause):
    path = save(tensors, tmp_path / name, request)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"\Acannot read .*{name}: .*{cause}.*\Z"):
        rw.scan(path)


def test_bfloat16_needs_no_pytorch(rng, tmp_path):
    w = rng.normal(size=(40, 30)).astype(ml_dtypes.bfloat16)
    save_file({"w": w}, tmp_path / "m.safetensors")
    code = "import sys, rankwise; "
    code += "print(rankwise.scan(sys.argv[1]).rows[0]['nuclear_norm']); "
    code += "assert 'torch' not in sys.modules"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path])
    assert float(printed) == pytest.approx(reference.singular_values(w.astype(float)).sum())


class Trap:
    """Loading this with pickle creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_training_checkpoint_is_read_and_its_code_never_runs(torch, tmp_path):
    model, sprung = torch.nn.Linear(5, 4), tmp_path / "sprung"
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    extras = {"args": argparse.Namespace(lr=1), "best": np.float64(0.5), "trap": Trap(sprung)}
    content = {"model": model.state_dict(), "opt": optimizer.state_dict(), "epoch": 3, **extras}
    torch.save(content | {"history": [[1, 0.9], [2, 0.5]]}, tmp_path / "last.pt")
    report = rw.scan(tmp_path / "last.pt")
    assert report.rows == rw.scan({"model": model}).rows
    reasons = {entry["name"]: entry["reason"] for entry in report.skipped}
    assert "optimizer" in reasons["opt.state.0.momentum_buffer"]
    assert "never loaded" in reasons["trap"]

    torch.save(content, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(model, tmp_path / "whole.pt")
    np.save(tmp_path / "objects.npy", np.array([Trap(sprung)]))
    for name, cause in {
        "old.pt": "weights only",
        "whole.pt": "state_dict",
        "objects.npy": "pickled",
    }.items():
        with pytest.raises(ValueError, match=cause):
            rw.scan(tmp_path / name)
    np.savez(tmp_path / "objects.npz", trap=np.full((2, 2), Trap(sprung)))
    assert "not an array of numbers" in rw.scan(tmp_path / "objects.npz").skipped[0]["reason"]
    assert not sprung.exists()


class Settings(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__.update(items)


def test_settings_of_any_container_do_not_hide_the_weights(torch, tmp_path):
    model, sprung = torch.nn.Linear(5, 4, bias=False), tmp_path / "sprung"
    content = {
        "model": Settings(**model.state_dict()),
        "config": Settings(lr=1, inner=Settings(trap=Trap(sprung))),
        "history": collections.defaultdict(list, loss=[1.0]),
        "recent": [collections.deque([1]), collections.deque([1, 2], maxlen=5)],
        "plain": [torch.device("cpu"), torch.float16, {1, 2}, torch.nn.ReLU],
    }
    torch.save(content, tmp_path / "last.pt")
    report = rw.scan(tmp_path / "last.pt")
    assert report.rows == rw.scan({"model": model}).rows
    assert [entry["name"] for entry in report.skipped] == ["config.inner.trap"]
    assert not sprung.exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_an_intact_file_is_not_called_damaged(torch, tmp_path):
    model, old = torch.nn.Linear(5, 4), {"_use_new_zipfile_serialization": False}
    torch.jit.script(model).save(tmp_path / "0.pt")
    torch.save(model.state_dict(), tmp_path / "1.pt", pickle_protocol=4)
    torch.save({"args": argparse.Namespace()}, tmp_path / "2.pt", **old)
    for i, cause in enumerate(["is TorchScript", "pickle protocol 4", "before PyTorch 1.6"]):
        with pytest.raises(ValueError, match=cause) as caught:
            rw.scan(tmp_path / f"{i}.pt")
        assert "damaged" not in str(caught.value)


def test_a_missing_shard_is_noticed_without_an_index(tmp_path):
    for i in (1, 3):
        save_file({f"w{i}": np.eye(2)}, tmp_path / f"model-0000{i}-of-00003.safetensors")
    with pytest.raises(FileNotFoundError, match="only 2 of the 3 shards"):
        rw.scan(tmp_path)
    save_file({"w2": np.eye(2)}, tmp_path / "model-00002-of-00003.safetensors")
    assert len(rw.scan(tmp_path).rows) == 3


def test_a_folder_may_mix_the_numpy_formats(tmp_path):
    np.save(tmp_path / "a.npy", np.eye(2))
    np.savez(tmp_path / "b.npz", b=np.eye(2))
    assert [row["name"] for row in rw.scan(tmp_path).rows] == ["a", "b"]


def test_the_configuration_tells_the_joined_factors_of_experts(tmp_path):
    pair = {"lora_A.weight": np.eye(8, 30), "lora_B.weight": np.eye(40, 8)}
    factors = {f"{layer}.{name}": w for layer in ("ffn", "q") for name, w in pair.items()}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    config = {"lora_alpha": 16, "r": 2, "rank_pattern": {"q": 8}, "target_parameters": ["ffn.w"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    report = rw.scan(tmp_path)
    assert [row["name"] for row in report.rows] == ["q.lora"]
    assert "stack of experts" in report.skipped[0]["reason"]


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({"lora_alpha": 16}, [4, 4]),
        ({"lora_alpha": 16, "use_rslora": True}, [8, 8]),
        ({"lora_alpha": 16, "alpha_pattern": {"v_proj": 2}}, [4, 0.5]),
    ],
)
def test_an_adapter_is_scaled_by_its_configuration(rng, tmp_path, config, scales):
    a, b = rng.normal(size=(4, 30)), rng.normal(size=(40, 4))
    layers = [f"base_model.model.h.0.{name}" for name in ("q_proj", "v_proj")]
    factors = {f"{n}.lora_{side}.weight": w for n in layers for side, w in (("A", a), ("B", b))}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    norms = [row["frobenius_norm"] for row in rw.scan(tmp_path).rows]
    assert norms == pytest.approx(np.multiply(scales, np.linalg.norm(b @ a)))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub's client that serves tmp_path, and the files asked of it."""
    fetched = []

    def download(repo, name, revision):
        fetched.append((repo, revision, name))
        return tmp_path / name

    def listing(repo, revision):
        return [path.name for path in tmp_path.iterdir()]

    def cached(repo, name, revision):
        return str(tmp_path / name) if (tmp_path / name).exists() else None

    monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    return fetched


def test_only_the_weights_are_fetched(tensors, tmp_path, request, hub):
    shard(tensors, tmp_path, request)
    wanted = {("owner/name", "step9", path.name) for path in tmp_path.iterdir()}
    for name in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"):
        (tmp_path / name).touch()
    assert rw.scan("owner/name@step9") == rw.scan(tensors)
    assert set(hub) == wanted


def test_without_a_connection_the_cache_serves(tensors, tmp_path, hub, monkeypatch):
    def offline(repo, revision):
        raise ConnectionError("no route\nand advice")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    with pytest.raises(OSError, match=r"\Aowner/name is no file .* failed: no route\Z"):
        rw.scan("owner/name")
    save_file(tensors, tmp_path / "model.safetensors")
    assert rw.scan("owner/name") == rw.scan(tensors)


@pytest.mark.parametrize("path", ["runs/typo", "a/m.safetensors", "./a/b", "a/b/c", "gpt2", ""])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, hub, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        rw.scan(path)
