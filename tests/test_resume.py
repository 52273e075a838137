"""A scan with -o survives a kill, and continues only as the same scan."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from models import assert_same, model, saved

import rankwise as rw
from rankwise._checkpoints import workers
from rankwise._commands import scanning
from rankwise.cli import main

JOURNAL = Path("r.json.resume")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and permissions")


@pytest.fixture(autouse=True)
def folders(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = model(rng)
    del tensors["q.alpha"]
    tensors |= {f"q.lora_{side}.weight": tensors.pop(f"q.lora_{side}") for side in "AB"}
    for name in ("m", "base"):
        saved(tensors, Path(name))
    Path("m/adapter_config.json").write_text('{"lora_alpha": 8}')


@pytest.fixture
def measured(monkeypatch):
    """The names of the matrices that this process measures."""
    names, run_batch = [], workers.run_batch

    def watched(jobs):
        names.extend(job.name for job in jobs)
        return run_batch(jobs)

    monkeypatch.setattr(workers, "run_batch", watched)
    return names


def scan(line):
    return main(["scan", *line.split(), "-o", "r.json"])


def unfinished(line):
    """Run a scan whose disk fills up as it writes the report."""

    def disk_full(descriptor):
        raise OSError("no space left")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", disk_full)
        assert scan(line) == 1


def kept_names():
    lines = JOURNAL.read_text().splitlines()[1:] if JOURNAL.exists() else []
    return {json.loads(line)[1]["name"] for line in lines if line.endswith("}]")}


@posix
@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT"])
@pytest.mark.usefixtures("children_hear_ctrl_c")
def test_a_killed_scan_continues_where_it_was(rng, measured, how):
    names = [f"h.{i}" for i in range(60)]
    saved({name: rng.normal(size=(400, 300)).astype("float16") for name in names}, Path("long"))
    Path("r.json").write_text("old")
    command = [sys.executable, "-m", "rankwise", "scan", "long", "-o", "r.json", "--resume"]
    kept = set()
    for _ in range(2):
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen(command, stderr=subprocess.PIPE, env=env) as child:
            while len(kept_names()) < len(kept) + 3 and child.poll() is None:
                time.sleep(0.002)
            child.send_signal(getattr(signal, how))
            said = child.stderr.read()
        assert child.returncode == (130 if how == "SIGINT" else -signal.SIGKILL)
        assert (b"--resume continues" in said) == (how == "SIGINT")
        assert Path("r.json").read_text() == "old"
        assert kept < kept_names()
        kept = kept_names()
    assert scan("long --resume") == 0
    assert sorted(measured) == sorted(set(names) - kept) != []
    assert_same(rw.Report.load("r.json"), rw.scan("long"))
    assert sorted(os.listdir()) == ["base", "long", "m", "r.json"]


@pytest.mark.parametrize("zeros", [False, True], ids=["kill", "power cut"])
def test_a_file_cut_short_anywhere_still_resumes(zeros):
    unfinished("m base")
    content, expected = JOURNAL.read_bytes(), rw.scan(["m", "base"])
    first = content.index(b"\n")
    for length in (0, 5, first - 1, first, first + 1, first + 99, len(content) - 1):
        JOURNAL.write_bytes(content[:length] + (bytes(len(content) - length) if zeros else b""))
        unfinished("m base --resume")
        assert scan("m base --resume") == 0
        assert_same(rw.Report.load("r.json"), expected)


def rewrite(path):
    """Other values of the same size."""
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[:-4] + bytes(4))


@pytest.mark.parametrize(
    ("change", "line", "cause"),
    [
        (lambda: rewrite("m/model.safetensors"), "m --minus base", "safetensors has changed"),
        (lambda: rewrite("base/model.safetensors"), "m --minus base", "safetensors has changed"),
        (lambda: os.remove("m/adapter_config.json"), "m --minus base", "LoRA scale"),
        (lambda: shutil.copytree("m", "copy"), "copy --minus base", "started on"),
        (list, "m base --minus base", "order of the sources"),
        (list, "m", "started with --minus base"),
        (list, "m --minus base --include fc", "started with no --include"),
        (list, "m --minus base --exclude fc", "started with no --exclude"),
    ],
)
def test_another_scan_is_not_resumed(capsys, measured, change, line, cause):
    unfinished("m --minus base")
    before = JOURNAL.read_bytes()
    change()
    capsys.readouterr()
    assert scan(f"{line} --resume") == 1
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message
    assert (JOURNAL.read_bytes(), Path("r.json").exists()) == (before, False)
    unfinished(line)  # it starts over, and can itself be resumed
    measured.clear()
    assert scan(f"{line} --resume") == 0
    assert set(measured) <= {"broken"}


def test_the_format_and_the_spelling_of_a_path_may_differ(measured):
    unfinished("m")
    measured.clear()
    assert scan("./m/ --resume --format csv") == 0
    assert measured == ["broken"]  # a reason is no row: it is found again
    assert Path("r.json").read_text() == rw.scan("m").to_csv()


def test_without_the_flag_everything_is_measured_again(capsys, measured):
    unfinished("m")
    first = sorted(measured)
    measured.clear()
    assert scan("m") == 0
    assert sorted(measured) == first
    assert "with --resume, 9 of 10 matrices" in capsys.readouterr().err


@posix
def test_a_scan_that_ends_leaves_the_rows_of_a_later_one(monkeypatch, measured):
    def meanwhile(*args):
        monkeypatch.setattr(scanning, "_write", write)
        unfinished("base")
        write(*args)

    write = scanning._write
    monkeypatch.setattr(scanning, "_write", meanwhile)
    assert scan("m") == 0
    measured.clear()
    assert scan("base --resume") == 0
    assert measured == ["broken"]


@posix
@pytest.mark.parametrize("replaced", ["m", "base"])
def test_a_file_replaced_during_a_scan_gives_no_row(rng, monkeypatch, replaced):
    """As when training overwrites its latest checkpoint."""
    newer, run_batch = saved(model(rng), Path("newer")) / "model.safetensors", workers.run_batch

    def overtaken(jobs):
        with suppress(FileNotFoundError):
            newer.replace(f"{replaced}/model.safetensors")
        return run_batch(jobs)

    monkeypatch.setattr(workers, "run_batch", overtaken)
    report = rw.scan("m", minus="base", include="fc")
    assert report.rows == []
    assert [entry["reason"] for entry in report.skipped] == ["its file changed during the scan"] * 2


def test_a_file_of_that_name_is_never_overwritten(capsys):
    JOURNAL.write_text("notes")
    assert scan("m") == 1
    assert "is in the way" in capsys.readouterr().err
    assert JOURNAL.read_text() == "notes"


@posix
def test_the_rows_are_as_private_as_the_report():
    Path("r.json").touch(0o600)
    unfinished("m")
    assert JOURNAL.stat().st_mode & 0o777 == 0o600


def test_version_1_of_the_file(capsys):
    np.save("w.npy", np.eye(2))
    path = Path("w.npy").absolute()
    plan = json.dumps([[["w", [2, 2], [str(path)], None], None]])
    header = {
        "format": "rankwise scan journal",
        "version": 1,
        "rankwise": version("rankwise"),
        "options": {"--include": [], "--exclude": [], "--minus": []},
        "files": {str(path): [160, path.stat().st_mtime_ns]},
        "plan": hashlib.sha256(plan.encode()).hexdigest(),
    }
    row = json.loads(rw.scan(path).to_json())["rows"][0] | {"stable_rank": 1.25}
    JOURNAL.write_text(json.dumps(header | {"rankwise": "0.0"}) + "\n" + json.dumps([0, row]))
    assert scan("w.npy --resume") == 1
    assert "another release, rankwise 0.0" in capsys.readouterr().err
    JOURNAL.write_text(json.dumps(header) + "\n" + json.dumps([0, row]))
    assert scan("w.npy --resume") == 0
    assert json.loads(Path("r.json").read_text())["rows"] == [row]
