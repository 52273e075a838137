"""Small files whose headers claim absurd sizes, opened by a process with little memory."""

import io
import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import rankwise as rw

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")

CHILD = """
import json, resource, sys
from pathlib import Path
import rankwise as rw

paths = list(Path(sys.argv[1]).iterdir())
if any(path.suffix == ".pt" for path in paths):
    import torch
readers = {".fit": rw.Factorization.load, ".report": rw.Report.load}
rw.scan({"w": [[1, 0], [0, 1]]})
cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

def outcome(path):
    try:
        result = readers.get(path.suffix, rw.scan)(path)
    except ValueError as error:
        return str(error)
    return " ".join([repr(result), *(entry["reason"] for entry in getattr(result, "skipped", []))])

print(json.dumps({path.name: outcome(path) for path in paths}))
"""
DAMAGED = "^cannot read .* truncated or damaged"
NESTED = b"[" * 100_000


def assert_outcomes(folder, files):
    """`files` gives, for each name, the bytes and a pattern for the one line that they cause."""
    for name, (content, _) in files.items():
        (folder / name).write_bytes(content)
    command = [sys.executable, "-W", "error", "-c", CHILD, folder]
    outcomes = json.loads(subprocess.check_output(command, timeout=60))
    for name, (_, pattern) in files.items():
        assert re.search(pattern, outcomes[name]), name
        assert "\n" not in outcomes[name]


def safetensors(tensors, size, **metadata):
    entries = {
        name: {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}
        for name, shape in tensors.items()
    }
    header = json.dumps({"__metadata__": metadata, **entries}).encode()
    return len(header).to_bytes(8, "little") + header


def npy(shape, descr="<f4"):
    file, header = io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + bytes(64)


def npz(content, compression=zipfile.ZIP_STORED, claimed=None):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("experts.npy", content)
        archive.filelist[0].file_size = claimed or len(content)
    return file.getvalue()


def test_safetensors_and_indexes(tmp_path):
    index = {"metadata": {"total_size": 10**30}, "weight_map": {"w": "vast.safetensors"}}
    files = {
        "header.safetensors": ((2**62).to_bytes(8, "little") + b"{}", DAMAGED),
        "vast.safetensors": (safetensors({"w": [10**6, 10**6]}, 4 * 10**12), DAMAGED),
        "wraps.safetensors": (safetensors({"w": [2**32, 2**32]}, 0), DAMAGED),
        "empty.safetensors": (safetensors({"w": [10**9, 0, 10**9]}, 0), "empty$"),
        "vast.index.json": (json.dumps(index).encode(), DAMAGED),
        "nested.index.json": (NESTED, "not JSON with a weight_map"),
    }
    assert_outcomes(tmp_path, files)


def test_numpy(tmp_path):
    arrays = {
        "vast": npy((10**6, 10**6)),
        "wraps": npy((2**32, 2**32)),
        "no-integer": npy((10**30, 2)),
        "negative": npy((-2, -2)),
        "item": npy((2, 2), "<U500000000"),
        "header": b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}",
        "unclosed": b"\x93NUMPY\x01\x00\x04\x00{'a(",
    }
    files = {f"{name}.npy": (content, DAMAGED) for name, content in arrays.items()}
    files |= {f"{name}.npz": (npz(content), "damaged: ") for name, content in arrays.items()}
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        content = npz(npy((10**9, 64, 64)), compression, claimed=2**60)
        files[f"directory{compression}.npz"] = content, "damaged: too few bytes"
    assert_outcomes(tmp_path, files)


def test_an_array_that_compresses_well_is_still_read(tmp_path):
    np.savez_compressed(tmp_path / "eye.npz", w=np.eye(400))
    assert (tmp_path / "eye.npz").stat().st_size < 400 * 400 * 8 / 200
    assert rw.scan(tmp_path / "eye.npz").rows[0]["hard_rank"] == 400


def test_pytorch(tmp_path, torch):
    def saved(content, **options):
        torch.save(content, file := io.BytesIO(), **options)
        return file.getvalue()

    old = saved({"w": torch.ones(257, 259)}, _use_new_zipfile_serialization=False)
    side, vast = b"M\x01\x01", b"\x8a\x06" + (10**12).to_bytes(6, "little")  # as pickled
    circle = []
    circle.append(circle)
    files = {
        "old.pt": (old.replace(side, vast, 1), DAMAGED),
        "circle.pt": (saved({"w": torch.eye(2), "log": circle}), "rows: 1"),
        "small.pt": (saved({"w": torch.ones(1).expand(300, 300)}), "rows: 1"),
    }
    for i, shape in enumerate([(10**12, 2), (10**9, 20, 20), (4, 10**4, 10**4, 1000)]):
        files[f"{i}.pt"] = saved({"experts": torch.ones(1).expand(shape)}), "too few bytes"
    assert_outcomes(tmp_path, files)


def test_saved_results(tmp_path):
    def fit(rows, pairs, lam="0"):
        scalars = dict.fromkeys(["mu", "loss", "objective", "energy", "converged", "set_by"], "0")
        metadata = {"format": "rankwise.Factorization", "version": "1", "lam": lam, **scalars}
        return safetensors({"u": [rows, pairs], "v": [0, pairs]}, 4 * rows * pairs, **metadata)

    report = json.loads(rw.scan({"w": np.eye(2)}).to_json())
    report["rows"][0]["shape"] = [10**30, 10**30]
    files = {
        "sound.fit": (fit(5, 0), "rank 0"),
        "vast.fit": (fit(10**12, 1), "^cannot load"),
        "header.fit": ((2**62).to_bytes(8, "little") + b"{}", "^cannot load"),
        "number.fit": (fit(5, 0, "9" * 400), "^cannot load"),
        "nested.fit": (fit(5, 0, NESTED.decode()), "^cannot load"),
        "vast.report": (json.dumps(report).encode(), "rows: 1"),  # a shape there is only a label
    }
    assert_outcomes(tmp_path, files)
