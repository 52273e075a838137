"""Each picture holds the numbers that it claims to show."""

import io
import sys

import numpy as np
import pytest
import reference
from matplotlib import pyplot
from numpy.testing import assert_allclose

import rankwise as rw
from rankwise import plot


@pytest.fixture(autouse=True)
def no_window():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def legend(ax):
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)  # drawing is what parses the text
    return [text.get_text() for text in ax.get_legend().get_texts()]


def blocks(ranks):
    """Matrices whose every rank is known."""
    return {name: np.diag(np.arange(9) < rank).astype(float) for name, rank in ranks.items()}


@pytest.mark.parametrize(("strengths", "scale"), [([2.5, 2], "linear"), ([50, 5], "log")])
def test_the_histogram_and_its_bulk_count_every_eigenvalue(rng, strengths, scale):
    ax = plot.histogram(reference.spiked(rng, (600, 200), strengths))
    bulk, spikes = (bars.datavalues for bars in ax.containers)
    law = ax.patches[-1].get_data().values
    assert (bulk.sum(), spikes.sum(), ax.get_xscale()) == (198, 2, scale)
    assert np.abs(np.cumsum(bulk - law)).max() < 6
    assert "spikes: 2" in legend(ax)


def test_the_tail_lies_on_its_line(backend):
    e = np.arange(1, 61) ** -0.5
    ax = plot.tail(backend.array(np.diag(np.sqrt(60 * e))))
    points, line = ax.lines[:2]
    assert_allclose(points.get_xydata(), np.c_[e, np.arange(1, 61)], 1e-3)
    slope = np.divide(*np.diff(np.log(line.get_xydata()), axis=0)[0, ::-1])
    assert slope == pytest.approx(-60 / np.log(e / e[-1]).sum(), rel=1e-3)


def test_rounding_is_shown_for_what_it_is(rng):
    x = reference.with_spectrum(rng, (60, 60), [3, 2, 1]).astype(np.float32)
    assert {"spikes: 3", "within rounding"} < set(legend(plot.histogram(x)))
    assert "tail too short to fit" in legend(plot.tail(x))


def test_depth_has_a_line_for_each_kind():
    ranks = {"h.10.q.weight": 3, "h.2.q.weight": 1, "h.2.fc1.weight": 5, "embed.weight": 9}
    ranks |= {f"h.2.experts.{i}.w": rank for i, rank in enumerate([2, 4, 9])}
    ax = plot.by_depth(rw.scan(blocks(ranks)), "hard_rank")
    lines = dict(zip(legend(ax), (line.get_xydata().tolist() for line in ax.lines), strict=True))
    assert lines == {"experts.*.w": [[2, 4]], "fc1": [[2, 5]], "q": [[2, 1], [10, 3]]}


def test_stages_are_laid_end_to_end():
    ax = plot.by_depth(rw.scan(blocks({"layer1.0.c": 1, "layer1.1.c": 2, "layer2.0.c": 3})))
    assert [label.get_text() for label in ax.get_xticklabels()] == ["1.0", "1.1", "2.0"]
    assert ax.lines[0].get_ydata().tolist() == [1, 2, 3]


def test_checkpoints_give_the_median_of_a_kind():
    ranks = {"run/9/model": [1, 2, 9], "run/10/model": [3, 5, 6]}
    models = {step: blocks({f"h.{i}.q": r for i, r in enumerate(ranks[step])}) for step in ranks}
    ax = plot.by_checkpoint(rw.Report.combine({step: rw.scan(m) for step, m in models.items()}))
    assert ax.lines[0].get_ydata().tolist() == [2, 5]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["9", "10"]


def test_the_path(rng):
    stages = rw.rank_path(reference.spiked(rng, (30, 20), [9, 5]))
    points = plot.path(stages).lines[0].get_xydata()
    assert_allclose(points, np.c_[stages.ranks, stages.losses])


def test_names_stay_text(rng):
    broken_formula = r"_$\nope{$"
    report = rw.scan(blocks({f"h.0.{broken_formula}": 1, "h.0.a\x1b": 2}))
    both = rw.Report.combine({broken_formula: report, "b": report})
    for draw in (plot.by_depth, plot.by_checkpoint):
        assert legend(draw(both, title=broken_formula))[:2] == [broken_formula, r"a\x1b"]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.histogram(np.zeros((4, 3))), "all zero"),
        (lambda: plot.tail(np.ones((2, 4, 3))), "one matrix"),
        (lambda: plot.by_depth(rw.scan(blocks({"fc": 1}))), "block number"),
        (lambda: plot.by_depth(rw.scan(blocks({"h.0.q": 1})), "name"), "no metric 'name'"),
        (lambda: plot.by_depth(rw.scan(blocks({f"0.k{i}": 1 for i in range(21)}))), "too many"),
    ],
)
def test_what_cannot_be_drawn(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()


def test_without_matplotlib_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        plot.histogram(np.eye(3))


def test_long_labels_stay_distinct():
    kinds = [f"layer.{part}Attention.relative_attention_bias" for part in ("0.Self", "1.EncDec")]
    names = [f"{side}.block.0.{kind}" for side in ("decoder", "encoder") for kind in kinds]
    assert len(set(legend(plot.by_depth(rw.scan(blocks(dict.fromkeys(names, 1))))))) == 4


def test_steps_label_the_checkpoints():
    report = rw.scan(blocks({"h.0.q": 1}))
    ax = plot.by_checkpoint(rw.Report.combine({200: report, 1000: report}))
    assert [label.get_text() for label in ax.get_xticklabels()] == ["200", "1000"]


def test_a_heading_of_the_table_names_its_metric():
    base = blocks({"h.0.q": 4, "h.1.q": 1})
    report = rw.scan(blocks({"h.0.q": 5, "h.1.q": 5}), minus=base)
    assert_allclose(plot.by_depth(report, "change").lines[0].get_ydata(), [0.5, 2])
    assert_allclose(plot.by_depth(report, "hard").lines[0].get_ydata(), [1, 4])
    with pytest.raises(ValueError, match="change is measured against a base"):
        plot.by_depth(rw.scan(base), "change")
