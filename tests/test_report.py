"""A report as JSON, CSV, a data frame and a table."""

import csv
import io
import json
import math

import numpy as np
import pytest

import rankwise as rw

VERSION_1 = """{"version": 1, "rows": [{"source": "a", "name": "fc.weight", "shape": [3, 2],
"stable_rank": 1.25, "effective_rank": 1.9, "hard_rank": 2, "mp_soft_rank": 1.0, "mp_ks": 0.4,
"mp_sigma": 0.9, "mp_spikes": 0, "pl_alpha": null, "pl_xmin": null, "pl_ks": null,
"frobenius_norm": 2.2, "spectral_norm": 2.0, "nuclear_norm": 3.0, "dtype": "float32",
"read_as": "matrix"}], "skipped": [{"source": "a", "name": "fc.bias", "reason": "a vector"}]}"""


@pytest.fixture
def report(rng):
    return rw.scan({"a": rng.normal(size=(40, 30)), "tiny": np.eye(2), "b": np.ones(3)})


def test_json_is_strict_and_loses_nothing(report, tmp_path):
    report.save(tmp_path / "r.json")
    content = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert list(content) == ["version", "rows", "skipped"]
    assert content["rows"][1]["pl_alpha"] is None
    assert rw.Report.load(tmp_path / "r.json") == report


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens(tmp_path, encoding):
    (tmp_path / "r.json").write_text(VERSION_1, encoding)
    report = rw.Report.load(tmp_path / "r.json")
    assert report.rows[0]["shape"] == (3, 2)
    assert math.isnan(report.rows[0]["pl_alpha"])
    assert json.loads(report.to_json()) == json.loads(VERSION_1)
    assert "Tail too short to fit alpha: fc." in str(report)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1[:50], "truncated"),
        ('{"version": 2}', "version 2 needs a newer rankwise"),
        ('{"model_type": "gpt2"}', "not a report"),
        ('{"version": 1, "rows": [3], "skipped": []}', "not a report"),
        *(
            (VERSION_1.replace("[3, 2]", shape), "not a report")
            for shape in ("[3.5, 2]", '"32"', "[Infinity, 2]")
        ),
    ],
)
def test_other_files_are_refused(tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(ValueError, match=f"r.json: .*{cause}"):
        rw.Report.load(tmp_path / "r.json")


def test_pandas_and_csv_hold_the_rows(report):
    pandas = pytest.importorskip("pandas")
    frame = report.to_pandas()
    assert frame.iloc[0].to_dict() == report.rows[0]
    read = pandas.read_csv(io.StringIO(report.to_csv()))
    pandas.testing.assert_frame_equal(read, frame.assign(shape=["40x30", "2x2"]))


def test_several_sources(rng):
    early, late = ({"w": rng.normal(size=(5, 4)), "b": np.ones(5)} for _ in range(2))
    together = rw.scan([early, late])
    assert together == rw.Report.combine({"source 1": rw.scan(early), "source 2": rw.scan(late)})
    assert [next(iter(row.items())) for row in together.rows[1:]] == [("source", "source 2")]


@pytest.mark.parametrize(
    "name", ["=1+1", "+1", "-1", "@A1", " =1", "1.10", "a;=1", 'a,"b\n\x1b[2J']
)
def test_names_stay_text(name):
    report = rw.scan({name: np.eye(2), name + " ": np.full((2, 2), np.nan)})
    _, [cell, *_] = csv.reader(io.StringIO(report.to_csv()))
    spelt = name.replace("\n", r"\n").replace("\x1b", r"\x1b")
    assert cell == (spelt if name[0] == "a" else f"'{name}")
    assert spelt in str(report)
    assert all(line.isprintable() for line in str(report).split("\n"))


@pytest.mark.parametrize("length", [1, 22, 28, 36, 60])
def test_the_table_fits_80_columns_and_cuts_no_name(rng, monkeypatch, length):
    monkeypatch.setenv("COLUMNS", "80")
    names = [f"{i}{'x' * length}" for i in range(3)]
    report = rw.scan(
        {f"model.encoder.n{name}.weight": rng.normal(size=(330, 60)) for name in names}
    )
    text = str(report)
    assert max(map(len, text.splitlines())) <= 80
    for name, row in zip(names, report.rows, strict=True):
        cells = text.partition(f"\nn{name}")[2].split()
        assert cells[:3] == ["330x60", f"{row['stable_rank']:.1f}", f"{row['effective_rank']:.1f}"]


def test_the_summary_says_what_to_notice(rng):
    noise = rng.normal(size=(60, 60))
    tensors = {"noise": noise, "flat": noise[:, :2] @ noise[:2], "dead": 0 * noise, "b": noise[0]}
    summary = " ".join(str(rw.scan(tensors | {"bad": np.inf * noise})).split())
    for sentence in [
        "Measured 3 matrices; passed over 1 vector.",
        "Skipped bad: holds NaN or infinity.",
        "All zero: dead.",
        "Most concentrated: flat,",
        "Under half of full rank: flat.",
    ]:
        assert sentence in summary


def test_long_names_go_under_the_heading_of_their_block(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    names = [f"decoder.block.{i}.layer.0.SelfAttention.{part}" for i in (0, 1) for part in "kq"]
    lines = str(rw.scan(dict.fromkeys([*names, "shared"], np.eye(3)))).splitlines()
    block = ["layer.0.SelfAttention.k", "layer.0.SelfAttention.q"]
    expected = ["decoder.block.0", *block, "decoder.block.1", *block, "shared"]
    assert [line.split()[0] for line in lines[1:8]] == expected


def test_steps_stay_numbers(report, tmp_path):
    run = rw.Report.combine({0: report, np.int64(200): report, 1000: report})
    assert sorted({row["source"] for row in run.rows}) == [0, 200, 1000]
    run.save(tmp_path / "r.json")
    assert rw.Report.load(tmp_path / "r.json") == run
    assert "== 0 ==" in str(run)
    assert run.to_csv().splitlines()[-1].startswith("1000,")
    assert rw.Report.combine({"a": run}).rows[0]["source"] == "a 0"


def test_a_lora_product_is_judged_against_its_rank():
    pair = {"lora_A": np.eye(8, 128), "lora_B": np.eye(128, 8)}
    adapter = {"q": pair, "v": pair | {"lora_A": np.eye(8, 128) * (np.arange(128) < 5)}}
    assert "v.lora, with stable rank 5.0 of 8." in str(rw.scan(adapter))
    text = str(rw.scan(adapter, minus={"q.weight": np.eye(128)}))
    assert "above its noise" not in text
    assert "only echo its rank" in text


def test_wide_and_combining_characters_keep_the_columns():
    names = {"abcdefg": "abcdefg", "\u6ce8\u610f": "wide", "e\u0301": "e"}  # and as many columns
    table = str(rw.scan(dict.fromkeys(names, np.eye(3)))).partition("\n\n")[0]
    for name, narrow in names.items():
        table = table.replace(name, narrow)
    assert len(set(map(len, table.splitlines()))) == 1


def test_the_repr_points_to_the_table(report):
    assert repr(report) == "Report(rows: 2, skipped: 1; print it for the table)"
