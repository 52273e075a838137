"""A report as text for a terminal."""

import math
import shutil
import textwrap
from collections.abc import Iterator

from .jobs import Row
from .names import printable, shorten
from .summary import percent, spike_count, summarise

_HEADINGS = {
    "shape": "shape",
    "stable_rank": "stable",
    "effective_rank": "effective",
    "hard_rank": "hard",
    "mp_spikes": "spikes",
    "mp_ks": "mp_ks",
    "pl_alpha": "alpha",
    "relative_norm": "change",
}
_WEIGHTS = ["shape", "stable_rank", "effective_rank", "hard_rank", "mp_spikes", "mp_ks", "pl_alpha"]
_UPDATES = ["shape", "mp_spikes", "relative_norm", "stable_rank", "effective_rank", "hard_rank"]
_FIRST_TO_GO = ["mp_ks", "hard_rank"]


def render(rows: list[Row], skipped: list[Row], tables: bool = True) -> str:
    """For each source a table and a summary, as wide as the terminal at most."""
    width = max(shutil.get_terminal_size().columns, 40)
    parts = []
    for source in dict.fromkeys(entry.get("source") for entry in [*rows, *skipped]):
        own, left_out = ([e for e in part if e.get("source") == source] for part in (rows, skipped))
        names = shorten([row["name"] for row in own])
        if source is not None:
            parts.append(f"== {printable(source)} ==")
        if own and tables:
            parts.append("\n".join(_table(own, names, width)))
        notes = (printable(note) for note in summarise(own, left_out, names))
        wrapper = textwrap.TextWrapper(width, subsequent_indent="  ", break_on_hyphens=False)
        parts.append("\n".join(map(wrapper.fill, notes)))
    return "\n\n".join(parts)


def _table(rows: list[Row], short: dict[str, str], width: int) -> Iterator[str]:
    """To make room for the names, gaps narrow, then columns go. A name is never cut."""
    keys = _UPDATES if "near_rounding" in rows[0] else _WEIGHTS
    columns = {key: [_HEADINGS[key], *(_cell(row, key) for row in rows)] for key in keys}
    sizes = {key: max(map(len, cells)) for key, cells in columns.items()}
    names = ["name", *(printable(short[row["name"]]) for row in rows)]
    longest = max(map(len, names))
    narrower = [[key for key in keys if key not in _FIRST_TO_GO[:count]] for count in (0, 1, 2)]
    for gap, shown in [(2, keys), *((1, fewer) for fewer in narrower), (2, keys)]:
        room = width - sum(sizes[key] + gap for key in shown)
        if longest <= room:
            break
    room = max(0, min(room, longest))
    for i, name in enumerate(names):
        if len(name) > room:
            yield name
        cells = "".join(columns[key][i].rjust(sizes[key] + gap) for key in shown)
        yield (name if len(name) <= room else "").ljust(room) + cells


def _cell(row: Row, key: str) -> str:
    value = row.get(key, math.nan)
    if key == "shape":
        return "x".join(map(str, value))
    if math.isnan(value):
        return "-"
    if key == "relative_norm":
        return percent(value)
    if key == "mp_spikes":
        return spike_count(row)
    mark = "~" if row.get("near_rounding") and key in ("effective_rank", "hard_rank") else ""
    decimals = {"stable_rank": 1, "effective_rank": 1, "mp_ks": 2, "pl_alpha": 2}.get(key, 0)
    return f"{mark}{value:.{decimals}f}" if value < 1e6 else f"{value:.0e}"
