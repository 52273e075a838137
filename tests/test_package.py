"""The shape of the package: its public names, its layers and what it imports."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import rankwise as rw

SOURCE = Path(rw.__file__).parent
# Imports run down this list only.
LAYERS = ["_checkpoints", "_factor", "_spectral", "_linalg", "_arrays", "_files", "_text"]


def test_the_public_names():
    assert sorted(rw.__all__) == sorted(
        """Factorization MPFit PowerLawFit RankPath Report Spectrum balance complete effective_rank
        factor_step factorize hard_rank joint_prune measure mp_fit mp_ks mp_soft_rank power_law_fit
        rank_path scan signal_rank spectrum stable_rank threshold_and_balance""".split()  # noqa: SIM905
    )
    assert all(getattr(rw, name).__doc__ for name in rw.__all__)


def imported_layers(file):
    package = file.relative_to(SOURCE).parts[:-1]
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = package[: len(package) - node.level + 1]
            yield (*base, *(node.module or node.names[0].name).split("."))[0]


@pytest.mark.parametrize("depth", range(len(LAYERS)), ids=LAYERS)
def test_imports_run_one_way(depth):
    files = [*SOURCE.glob(f"{LAYERS[depth]}/**/*.py"), *SOURCE.glob(f"{LAYERS[depth]}.py")]
    assert files
    for file in files:
        assert set(imported_layers(file)) <= set(LAYERS[depth:]), file


def test_no_optional_library_is_imported_unasked():
    code = "import sys, rankwise as rw; rw.factorize([[1]], rank=1); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "rankwise._factor._rescale_kernel" in loaded
    heavy = {"cupy", "dask", "jax", "matplotlib", "pandas", "scipy", "sklearn", "torch"}
    assert not heavy & set(loaded)


@pytest.mark.parametrize("code", ["import rankwise", "import rankwise.cli"])
def test_starting_up_loads_no_array_library(code):
    command = [sys.executable, "-c", f"{code}, sys; print(*sys.modules)"]
    assert "numpy" not in subprocess.check_output(command, text=True).split()


def test_type_checkers_see_the_names_that_load_lazily():
    nodes = ast.walk(ast.parse((SOURCE / "__init__.py").read_text("utf-8")))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.level]
    declared = {name.name: f"rankwise.{node.module}" for node in imports for name in node.names}
    assert declared == {name: getattr(rw, name).__module__ for name in rw.__all__}


def test_the_example_prints_ranks_and_a_path(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"fc.weight": np.diag([2.0, 1.0]), "fc.bias": np.ones(2)}, file)
    example = Path(__file__).parent.parent / "examples/model_ranks.py"
    lines = subprocess.check_output([sys.executable, example, file], text=True).splitlines()
    assert lines[1].split()[:7] == ["fc.weight", "2", "x", "2", "1.2", "1.9", "2"]
    path = [[round(float(cell), 9) for cell in line.split()[1:3]] for line in lines[-3:]]
    assert path == [[2, 0], [1, 0.5], [0, 2.5]]
