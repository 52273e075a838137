"""Pictures of spectra, reports and rank paths. They need matplotlib, the `plot` extra.

Each function draws on `ax`, or on a new pyplot figure, and returns the axes.
"""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

import numpy as np

from ._arrays.backend import to_host
from ._checkpoints.figures import FIGURE, as_metric, matplotlib
from ._checkpoints.jobs import Row
from ._checkpoints.names import kind_and_depth, matches, shorten
from ._checkpoints.report import Report
from ._checkpoints.scan import Patterns, as_patterns
from ._factor.result import RankPath
from ._spectral.laws import bulk_cdf
from ._spectral.marchenko_pastur import mp_fit
from ._spectral.power_law import power_law_fit
from ._spectral.spectrum import Spectrum, spectrum
from ._text import printable

__all__ = ["by_checkpoint", "by_depth", "histogram", "path", "tail"]

_DATA, _FIT, _MUTED, _ROUNDING = "#0072B2", "#D55E00", "#B0B7BF", "#FBF3D5"
_MARKERS = "os^Dv<>PX*"
_MOST_LINES = 20


def histogram(w: Any, /, *, title: str | None = None, ax: Any = None) -> Any:
    """The eigenvalues of a matrix or `Spectrum`, with the fitted bulk and the spikes."""
    values, e = _eigenvalues(w)
    fit, ax = mp_fit(values), _axes(ax, title, "eigenvalue", "eigenvalues in each bin")
    spikes, sigma = int(fit.spikes), float(fit.sigma)
    # Spikes can lie decades above the bulk, and then only a log axis shows both.
    is_log = not 0 < e[0] <= 4 * float(fit.upper)
    count = int(np.clip(2 * math.sqrt(e.size), 10, 80))
    if is_log:
        low = max(e[-1], np.quantile(e, 0.05) / 10)
        edges = np.geomspace(low / 1.05, e[0] * 1.05, count + 1)
        ax.set_xscale("log")
    else:
        edges = np.linspace(min(e[-1], float(fit.lower)), max(e[0], float(fit.upper)), count + 1)
    hidden = min(values.shape) - int(np.count_nonzero(e >= edges[0]))
    labels = [f"bulk ({hidden} more off the left)" if hidden else "bulk", f"spikes: {spikes}"]
    ax.hist([e[spikes:], e[:spikes]], edges, stacked=True, color=[_MUTED, _DATA], label=labels)
    pointers = {"color": _DATA, "transform": ax.get_xaxis_transform(), "zorder": 0.9}
    crowd = e[min(spikes, 10, e.size - 1)]
    lone = e[:spikes][e[:spikes] > 2 * crowd]  # their bars are easy to miss
    ax.plot(lone, [0.06] * lone.size, "v", **pointers)
    if sigma > 0:
        aspect = min(values.shape) / max(values.shape)
        expected = (min(values.shape) - spikes) * np.diff(bulk_cdf(edges / sigma**2, aspect))
        label = f"Marchenko-Pastur: sigma {sigma:.3g}, KS {float(fit.ks):.2f}"
        ax.stairs(expected, edges, color=_FIT, linewidth=1.6, label=label)
        ax.axvline(float(fit.upper), color=_FIT, linestyle=":", label="edge of the bulk")
    _mark_rounding(ax, values, e)
    ax.set_ylim(top=1.4 * ax.get_ylim()[1])
    ax.legend(loc="upper left", ncols=2, fontsize="small", framealpha=1)
    return ax


def tail(w: Any, /, *, title: str | None = None, ax: Any = None) -> Any:
    """How many eigenvalues lie at or above each, on log axes, with the fitted power law."""
    values, e = _eigenvalues(w)
    fit, ax = power_law_fit(values), _axes(ax, title, "eigenvalue", "eigenvalues at or above")
    size, counts = int(fit.tail_size), np.arange(1, e.size + 1)
    shown = max(size, int(np.count_nonzero(e >= np.median(e) / 30)))  # the rest lies flat
    rest = "below the tail" if size else "tail too short to fit"
    if shown > size:
        ax.loglog(e[size:shown], counts[size:shown], ".", color=_MUTED, label=rest)
    if size:
        alpha, ends = float(fit.alpha), e[[size - 1, 0]]
        ax.loglog(e[:size], counts[:size], ".", color=_DATA, label=f"tail: {size} eigenvalues")
        label = f"alpha {alpha:.2f} ± {float(fit.stderr):.2f}, KS {float(fit.ks):.3f}"
        ax.loglog(ends, size * (ends / ends[0]) ** (1 - alpha), color=_FIT, label=label)
        ax.axvline(ends[0], color=_FIT, linestyle=":", label=f"xmin {ends[0]:.3g}")
    _mark_rounding(ax, values, e)
    ax.set_ylim(0.7, 1.5 * e.size)
    ax.legend(loc="lower left", fontsize="small", framealpha=1)
    return ax


def by_depth(
    report: Report,
    metric: str = "stable_rank",
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    title: str | None = None,
    ax: Any = None,
) -> Any:
    """A metric against the block number, one line for each kind of layer.

    `metric` is a key of the rows or a heading of the table, and `include` and `exclude` are
    patterns as in `scan`. Matrices outside the numbered blocks, such as embeddings, are left out.
    Experts give their median. Several sources differ by the style of their lines.
    """
    metric, rows = _select(report, metric, include, exclude)
    places = [kind_and_depth(row["name"]) for row in rows]
    depths = sorted({depth for _, depth in places if depth})
    if not depths:
        raise ValueError("no name holds a block number, as in layers.3.mlp, to plot against")
    is_flat = all(len(depth) == 1 for depth in depths)
    position = {depth: depth[0] if is_flat else i for i, depth in enumerate(depths)}
    points = [
        (kind, row.get("source"), position[depth], row[metric])
        for row, (kind, depth) in zip(rows, places, strict=True)
        if depth
    ]
    ax = _lines(points, _axes(ax, title, "block", _label(metric, rows)))
    if is_flat:
        ax.xaxis.get_major_locator().set_params(integer=True)
    else:
        _name_ticks(ax, [".".join(map(str, depth)) for depth in depths])
    return ax


def by_checkpoint(
    report: Report,
    metric: str = "stable_rank",
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    title: str | None = None,
    ax: Any = None,
) -> Any:
    """A metric against the source, one line for each kind of layer: its median over the blocks.

    The report comes from a scan of several sources, or from `Report.combine`. The other arguments
    are those of `by_depth`.
    """
    metric, rows = _select(report, metric, include, exclude)
    if any("source" not in row for row in rows):
        raise ValueError("a plot by checkpoint needs a report of several sources")
    position = {source: i for i, source in enumerate(dict.fromkeys(row["source"] for row in rows))}
    points = [
        (kind_and_depth(row["name"])[0], None, position[row["source"]], row[metric]) for row in rows
    ]
    ax = _lines(points, _axes(ax, title, "checkpoint", f"median {_label(metric, rows)}"))
    _name_ticks(ax, _distinct_parts([str(source) for source in position]))
    return ax


def path(stages: RankPath, /, *, title: str | None = None, ax: Any = None) -> Any:
    """The loss at each rank along a `RankPath`."""
    if not isinstance(stages, RankPath):
        raise TypeError(f"stages must come from rank_path, not be {type(stages).__name__}")
    ax = _axes(ax, title, "rank", "loss")
    ax.plot(stages.ranks, stages.losses, "o-", color=_DATA, markersize=5 if len(stages) < 60 else 2)
    ax.xaxis.get_major_locator().set_params(integer=True)
    top = max(stages.losses)
    visible = [loss for loss in stages.losses if loss > 1e-6 * top]
    if visible and min(stages.losses) < top / 30:  # linear near 0, which an exact fit reaches
        ax.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(min(visible))), linscale=0.3)
    if min(stages.losses) <= 1e-6 * top:
        ax.set_ylim(bottom=0)
    return ax


def _axes(ax: Any, title: str | None, x: str, y: str) -> Any:
    if ax is None:
        _, ax = matplotlib("pyplot").subplots(**FIGURE)
    ax.set(xlabel=x, ylabel=y)
    if title is not None:
        _as_text([ax.set_title(printable(title))])
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    ax.set_axisbelow(True)
    return ax


def _as_text(labels: Iterable[Any]) -> None:
    """A dollar sign in a name starts no formula."""
    for label in labels:
        label.set(parse_math=False, usetex=False)


def _eigenvalues(w: Any) -> tuple[Spectrum, Any]:
    """The spectrum, and on the host its positive eigenvalues."""
    values = spectrum(w)
    if len(values.shape) > 2:
        raise ValueError(f"w must be one matrix, not a stack of shape {values.shape}")
    e = np.asarray(to_host(values.eigenvalues), float)
    if not 0 < e[0] < math.inf:
        raise ValueError("nothing to plot: the eigenvalues are all zero, or out of range")
    return values, e[e > 0]


def _mark_rounding(ax: Any, values: Spectrum, e: Any) -> None:
    """Shade what the fits take for rounding, where that is more than the odd eigenvalue."""
    floor, (left, right) = e[0] * float(values._floor[0]) ** 2, ax.get_xlim()
    if floor > max(left, np.quantile(e, 0.2)):
        ax.axvspan(left, floor, color=_ROUNDING, zorder=0, label="within rounding")
        ax.set_xlim(left, right)


def _select(
    report: Report, metric: str, include: Patterns, exclude: Patterns
) -> tuple[str, list[Row]]:
    """The key of the metric, and the rows to draw."""
    if not isinstance(report, Report):
        raise TypeError(f"report must come from scan, not be {type(report).__name__}")
    include, exclude = as_patterns(include, "include"), as_patterns(exclude, "exclude")
    rows = [
        row
        for row in report.rows
        if (not include or matches(row["name"], include)) and not matches(row["name"], exclude)
    ]
    if not rows:
        raise ValueError("nothing to plot: no row is selected")
    if not any(isinstance(row.get(metric), (int, float)) for row in rows):
        metric = as_metric(metric, has_base=any("relative_norm" in row for row in rows))
    if not all(isinstance(row.get(metric), (int, float)) for row in rows):
        raise ValueError(f"not every row holds {metric}")
    return metric, rows


def _label(metric: str, rows: list[Row]) -> str:
    is_of_update = "near_rounding" in rows[0]
    return printable(metric) + (" of the update" if is_of_update else "")


def _lines(points: Sequence[tuple[str, str | None, int, float]], ax: Any) -> Any:
    """One line for each (kind, source), through the median of the values at each position."""
    lines: dict[tuple[str, str | None], dict[int, list[float]]] = defaultdict(dict)
    for kind, source, x, y in points:
        lines[kind, source].setdefault(x, []).extend([] if math.isnan(y) else [y])
    kinds = list(dict.fromkeys(kind for kind, _ in lines))
    sources = list(dict.fromkeys(source for _, source in lines))
    if len(kinds) > _MOST_LINES:
        raise ValueError(
            f"{len(kinds)} kinds of layer are too many to tell apart; select at most "
            f"{_MOST_LINES} with include or exclude"
        )

    def look(kind: str) -> dict[str, Any]:
        i = kinds.index(kind)
        return {"color": f"C{i % 10}", "marker": _MARKERS[(i + i // 10) % 10], "markersize": 4}

    def fade(source: str | None) -> dict[str, Any]:
        age = len(sources) - 1 - sources.index(source)
        return {"linestyle": ("-", "--", "-.", ":")[min(age, 3)], "alpha": 1 - age / len(sources)}

    for (kind, source), values in lines.items():
        xs = sorted(values)
        ys = [median(values[x] or [math.nan]) for x in xs]
        ax.plot(xs, ys, **look(kind), **fade(source))
    line = matplotlib("lines").Line2D
    handles, labels = [line([], [], **look(kind)) for kind in kinds], _kind_labels(kinds)
    if len(sources) > 1:
        handles += [line([], [], color="black", **fade(source)) for source in sources]
        labels += _distinct_parts([str(source) for source in sources])
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False, "fontsize": "small"}
    legend = ax.legend(handles, ["."] * len(handles), **place)
    for text, label in zip(legend.get_texts(), _clipped(labels), strict=True):
        text.set_text(label)  # given to `legend`, a leading underscore could hide it
    _as_text(legend.get_texts())
    return ax


def _kind_labels(kinds: list[str]) -> list[str]:
    """Without the name of the blocks, if all kinds lie in the same blocks."""
    labels = list(shorten(kinds).values())
    cuts = [label.partition("*.") for label in labels]
    within = [rest.lstrip("*.") for _, _, rest in cuts]
    is_shared = len({head for head, _, _ in cuts}) == 1 and len(set(within)) == len(within)
    return within if is_shared and all(within) else labels


def _distinct_parts(sources: list[str]) -> list[str]:
    """Paths without the folders and file name that all of them share."""
    parts = [source.rstrip("/").split("/") for source in sources]
    for end in (0, -1):
        while all(len(p) > 1 and p[end] == parts[0][end] for p in parts):
            parts = [p[1:] if end == 0 else p[:-1] for p in parts]
    return ["/".join(p) for p in parts]


def _name_ticks(ax: Any, labels: list[str]) -> None:
    step = -(-len(labels) // 16)
    shown = _clipped(labels[::step])
    is_crowded = sum(len(label) + 2 for label in shown) > 72
    slant = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    ax.set_xticks(range(0, len(labels), step), shown, parse_math=False, usetex=False, **slant)


def _clipped(labels: list[str]) -> list[str]:
    """Long labels lose their middle. Those that differ only there are wrapped instead."""
    whole = [printable(label) for label in labels]
    cut = [label if len(label) <= 44 else f"{label[:16]}...{label[-25:]}" for label in whole]
    return [
        short if cut.count(short) == 1 else textwrap.fill(label, 44)
        for label, short in zip(whole, cut, strict=True)
    ]
