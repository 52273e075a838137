"""The shape of the package: its public names, its layers and what it imports."""

import ast
import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import rankwise as rw

SOURCE = Path(__file__).parent.parent / "src/rankwise"  # a wheel has no Cython files
# Imports run down this list only.
LAYERS = [
    *("__main__", "__init__", "cli", "_commands", "plot", "sklearn"),
    *("_checkpoints", "_factor", "_spectral", "_linalg", "_arrays", "_files", "_text"),
]
ALGORITHMS = {"_factor", "_spectral", "_linalg"}
BACKENDS = {"array_api_compat", "cupy", "cupyx", "dask", "jax", "pandas", "scipy", "torch"}
CYTHON_IMPORT = re.compile(r"^ *((?:from \S+ )?)c?import (\([^)]*\)|.+)", re.MULTILINE)


def test_the_public_names():
    assert sorted(rw.__all__) == sorted(
        """Factorization MPFit PowerLawFit RankPath Report Spectrum balance complete effective_rank
        factor_step factorize hard_rank joint_prune measure mp_fit mp_ks mp_soft_rank power_law_fit
        rank_path scan signal_rank spectrum stable_rank threshold_and_balance""".split()  # noqa: SIM905
    )
    assert all(getattr(rw, name).__doc__ for name in rw.__all__)


def sources():
    """The text of each file, by its path in the package."""
    files = (file for file in SOURCE.rglob("*") if file.suffix in (".py", ".pyx", ".pxd"))
    return {file.relative_to(SOURCE): file.read_text("utf-8") for file in files}


def module_of(file):
    return ".".join(["rankwise", *file.with_suffix("").parts]).removesuffix(".__init__")


def layer_of(module):
    return [*module.split("."), "__init__"][1]


def imports_of(file, text, modules):
    """The full name of each module that a file imports, at any depth of its code."""
    if file.suffix != ".py":
        text = "\n".join(f"{start}import {names}" for start, names in CYTHON_IMPORT.findall(text))
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(["rankwise", *file.parent.parts])
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else base for name in names)


def import_faults(texts):
    graph = {module_of(file): set() for file in texts}
    for file, text in texts.items():
        module = module_of(file)
        for other in imports_of(file, text, graph):
            library = other.partition(".")[0]
            if library == "rankwise":
                graph[module].add(other)
                if LAYERS.index(layer_of(other)) < LAYERS.index(layer_of(module)):
                    yield f"{module} imports {other}, which is above it"
            elif library in BACKENDS and layer_of(module) in ALGORITHMS:
                yield f"{module} imports {other}, a backend"
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield f"a cycle: {error.args[1]}"


def test_imports_run_one_way():
    texts = sources()
    assert {layer_of(module_of(file)) for file in texts} == set(LAYERS)
    assert list(import_faults(texts)) == []


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("_arrays/dtypes.py", "from .._linalg.matrix import Matrix", "above"),
        ("_arrays/dtypes.py", "import rankwise._linalg.matrix", "above"),
        ("_arrays/dtypes.py", "from rankwise._linalg import matrix", "above"),
        ("_linalg/matrix.py", "from .. import _arrays, _spectral", "above"),
        ("_linalg/matrix.py", "from .. import measure", "above"),
        ("_factor/completion/loss.py", "def late():\n    from ... import plot", "above"),
        ("_arrays/_sparse_kernel.pyx", "from rankwise._factor cimport _rescale_kernel", "above"),
        ("_arrays/simd.pxd", "cimport rankwise._factor._rescale_kernel", "above"),
        ("plot.py", "from ._commands.terminal import say", "above"),
        ("_commands/terminal.py", "from .. import cli", "above"),
        ("_arrays/backend.py", "from . import dtypes", "cycle"),
        ("_spectral/ranks.py", "def late():\n    import torch", "backend"),
    ],
)
def test_a_wrong_import_is_caught(file, line, fault):
    texts = sources()
    texts[Path(file)] += f"\n{line}\n"
    assert any(fault in found for found in import_faults(texts))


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
