"""Without the optional packages the main job runs, and every other names what to install."""

import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

BARE = """
import sys

class Missing:
    def find_spec(name, *_):
        optional = "cupy dask distributed huggingface_hub jax matplotlib pandas scipy sklearn torch"
        if name in optional.split():
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Missing)
"""
COMMAND = "from rankwise.cli import main; sys.exit(main())"


@pytest.fixture
def bare(tmp_path):
    save_file({"h.0.w": np.eye(3)}, tmp_path / "m.safetensors")
    (tmp_path / "m.pt").write_bytes(b"PK")

    def run(code, arguments=""):
        command = [sys.executable, "-c", BARE + code, *arguments.split()]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    return run


def test_the_main_jobs_need_no_extra(bare):
    assert "h.0.w" in bare(COMMAND, "scan m.safetensors").stdout
    code = "import numpy as np, rankwise as rw; x = np.outer(range(30), range(20)); "
    assert bare(code + "print(rw.factorize(x).rank, rw.complete(x).rank)").stdout == "1 1\n"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("scan owner/name", "the 'hub' extra"),
        ("scan m.pt", "PyTorch 2.6 or later"),
        ("scan m.safetensors --device cuda", "the 'cuda12' or 'cuda13' extra"),
        ("scan m.safetensors --scheduler inproc://nowhere", "the 'dask' extra"),
        ("plot depth m.safetensors -o depth.png", "the 'plot' extra"),
        ("plot histogram m.safetensors -o bulk.png", "the 'plot' extra"),
    ],
)
def test_a_command_names_its_extra_in_one_line(bare, arguments, advice):
    done = bare(COMMAND, arguments)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert f"{advice}: pip install " in line
