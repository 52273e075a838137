"""A report as text for a terminal."""

import math
import re
import shutil
import textwrap
from collections.abc import Iterator

from .._text import printable, width_of
from .jobs import Row
from .names import shorten
from .summary import percent, spike_count, summarise

HEADINGS = {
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
# After the first number, after the last number, and before the last part.
_CUTS = [re.compile(rf"({head})\.(.+)") for head in (r".*?\b[0-9]+", r".*\b[0-9]+", ".+")]


def render(rows: list[Row], skipped: list[Row], tables: bool = True) -> str:
    """For each source a table and a summary, as wide as the terminal at most."""
    width = max(shutil.get_terminal_size().columns, 40)
    parts = []
    for source in dict.fromkeys(entry.get("source") for entry in [*rows, *skipped]):
        own, left_out = ([e for e in part if e.get("source") == source] for part in (rows, skipped))
        names = shorten([row["name"] for row in own])
        if source is not None:
            parts.append(f"== {printable(str(source))} ==")
        if own and tables:
            parts.append("\n".join(_table(own, names, width)))
        notes = (printable(note) for note in summarise(own, left_out, names))
        wrapper = textwrap.TextWrapper(width, subsequent_indent="  ", break_on_hyphens=False)
        parts.append("\n".join(map(wrapper.fill, notes)))
    return "\n\n".join(parts)


def _table(rows: list[Row], short: dict[str, str], width: int) -> Iterator[str]:
    """Long names narrow the gaps, and then go under headings. A name is never cut."""
    keys = _UPDATES if "near_rounding" in rows[0] else _WEIGHTS
    columns = [[HEADINGS[key], *(_cell(row, key) for row in rows)] for key in keys]
    sizes = [max(map(len, cells)) for cells in columns]
    names = ["name", *(printable(short[row["name"]]) for row in rows)]
    gap = 2 if max(map(width_of, names)) + sum(sizes) + 2 * len(keys) <= width else 1
    room = max(width - sum(sizes) - gap * len(keys), len("name"))
    entries = _under_headings(names, room)
    room = max(width_of(name) for _, name in entries if width_of(name) <= room)
    previous = ""
    for (heading, name), *cells in zip(entries, *columns, strict=True):
        if heading not in ("", previous):
            yield heading
        spare = room - width_of(name)
        if spare < 0:
            yield name
        numbers = "".join(cell.rjust(size + gap) for cell, size in zip(cells, sizes, strict=True))
        yield (name + " " * spare if spare >= 0 else " " * room) + numbers
        previous = heading


def _under_headings(names: list[str], room: int) -> list[tuple[str, str]]:
    """(heading, rest) of each name, by the first way to cut that lets nearly all fit."""
    if max(map(width_of, names)) <= room:
        return [("", name) for name in names]
    for cut in _CUTS:
        found = [(cut.fullmatch(name) or _CUTS[-1].fullmatch(name), name) for name in names]
        entries = [(m[1], f"  {m[2]}") if m else ("", name) for m, name in found]
        if 10 * sum(width_of(rest) > room for _, rest in entries) <= len(entries):
            break
    return entries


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
