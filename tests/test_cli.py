"""The command line, in this process where it can be, and as a child where signals matter."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import rankwise as rw
from rankwise.cli import main

COMMAND = [sys.executable, "-m", "rankwise"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


@pytest.fixture(autouse=True)
def checkpoints(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (200, 1000):
        tensors = {f"h.{i}.{kind}": rng.normal(size=(40, 30)) for i in (0, 1) for kind in "qv"}
        save_file(tensors | {"norm": np.ones(30)}, f"step-{step}.safetensors")


@pytest.fixture
def run(capsys):
    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_each_format_goes_to_the_terminal_or_a_file(run, tmp_path):
    report = rw.scan("step-200.safetensors")
    texts = {"table": f"{report}\n", "json": report.to_json(), "csv": report.to_csv()}
    for form, text in texts.items():
        assert run(f"scan step-200.safetensors --format {form}")[:2] == (0, text)
        status, out, err = run(f"scan step-200.safetensors -o report.{form}")
        assert (status, out, (tmp_path / f"report.{form}").read_text()) == (0, "", text)
        assert err.startswith("Measured 4 matrices")


def test_checkpoints_come_in_the_order_of_training(run):
    line = "scan step-1000.safetensors step-200.safetensors --minus step-200.safetensors"
    rows = json.loads(run(f"{line} --include q --exclude h.0 --format json")[1])["rows"]
    assert [(row["source"], row["name"], row["hard_rank"]) for row in rows] == [
        ("step-200.safetensors", "h.1.q", 0),
        ("step-1000.safetensors", "h.1.q", 30),
    ]


def test_a_final_checkpoint_does_not_upset_the_order(run):
    np.savez("final.npz", w=np.eye(2))
    out = run("scan step-1000.safetensors step-200.safetensors final.npz --format json")[1]
    sources = dict.fromkeys(row["source"] for row in json.loads(out)["rows"])
    assert list(sources) == ["step-200.safetensors", "step-1000.safetensors", "final.npz"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required"),
        ("scan step-200.safetensors --format xml", "invalid choice"),
        ("scan step-200.safetensors typo.npz", "no such file or folder: typo.npz"),
        ("scan kept.json", "must end in one of"),
        ("scan typo\x1b[2J.npz -o kept.json", r"typo\x1b[2J.npz"),
        ("scan step-200.safetensors -o nowhere/r.json", "no folder nowhere"),
        ("scan step-200.safetensors -o .", "directory"),
        ("scan step-200.safetensors -o step-1000.safetensors", "name of a weight file"),
        ("scan step-200.safetensors --resume", "--resume needs -o"),
        ("scan step-200.safetensors --device tpu -o kept.json", "'cuda:N'"),
        ("scan step-200.safetensors --device cuda:999 -o kept.json", "device cuda:999"),
        ("plot tail step-200.safetensors q -o p.png", "name one of the 2 matrices"),
        ("plot tail step-200.safetensors norm -o p.png", "a vector"),
        ("plot depth step-200.safetensors --metric rank -o p.png", "choose from stable_rank"),
        ("plot depth step-200.safetensors -o kept.json", "picture format"),
        ("plot depth kept.json -o p.png", "not a report"),
        ("plot checkpoints step-200.safetensors -o p.png", "several sources"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(run, tmp_path, line, cause):
    (tmp_path / "kept.json").write_text("{}")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, err = run(line)
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("depth saved.json --metric pl_alpha", "pl_alpha"),
        ("checkpoints step-200.safetensors step-1000.safetensors", "step-1000.safetensors"),
        ("histogram step-200.safetensors h.0.q", "Marchenko-Pastur"),
        ("tail step-200.safetensors h.0.q --minus step-1000.safetensors", "minus its base"),
        ("path step-200.safetensors h.0.q --minus step-1000.safetensors", "loss"),
    ],
)
def test_each_plot(run, tmp_path, line, text):
    rw.scan("step-200.safetensors").save("saved.json")
    assert run(f"plot {line} -o p.svg") == (0, "", "")
    assert text in (tmp_path / "p.svg").read_text("utf-8")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rankwise", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rankwise.cli" in imported
    assert not imported & {"torch", "matplotlib", "huggingface_hub", "ml_dtypes", "tqdm", "pandas"}
    assert not imported & {"cupy", "dask", "distributed"}


def test_a_name_outside_the_encoding_of_the_terminal():
    np.savez("m.npz", **{"w\u00e9": np.eye(2)})
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"w\xe9" in subprocess.check_output([*COMMAND, "scan", "m.npz"], env=ascii_only)


@posix
def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "scan", "step-200.safetensors"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@posix
@pytest.mark.usefixtures("children_hear_ctrl_c")
def test_ctrl_c_under_the_progress_bar_keeps_the_old_report(tmp_path):
    import termios

    np.lib.format.open_memmap("long.npy", "w+", np.float16, (6000, 6000))[0] = 1
    (tmp_path / "r.json").write_text("old")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command, shown = [*COMMAND, "scan", "long.npy", "-o", "r.json"], b""
    with subprocess.Popen(command, stderr=terminal) as child:
        os.close(terminal)
        while b"0%|" not in shown:
            shown += os.read(screen, 4096)
        child.send_signal(signal.SIGINT)
    assert child.returncode == 130
    assert os.read(screen, 4096).split()[-2:] == [b"rankwise:", b"interrupted"]
    os.close(screen)
    assert (tmp_path / "r.json").read_text() == "old"
