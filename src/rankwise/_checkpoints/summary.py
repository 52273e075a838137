"""Say in a few sentences what a report shows."""

import math
from collections import Counter
from collections.abc import Iterator
from operator import itemgetter
from statistics import median, median_low

from .jobs import Row
from .layers import BIAS, SCALES, VECTOR
from .lora import DORA, UNSCALED, rank_in
from .names import kind_and_depth
from .planning import ONLY_IN_BASE
from .tensors import BUFFER, OPTIMIZER, TIED

_ROUTINE = {
    VECTOR: ("vector", "vectors"),
    BIAS: ("bias", "biases"),
    BUFFER: ("buffer", "buffers"),
    SCALES: ("tensor of scales", "tensors of scales"),
    OPTIMIZER: ("optimizer tensor", "optimizer tensors"),
    TIED: ("tied weight", "tied weights"),
    ONLY_IN_BASE: ("matrix that only the base has", "matrices that only the base has"),
}
_MOST_REASONS = 5
_MOST_KINDS = 4
_POOR_FIT = 0.1  # of mp_ks; noise of 100 eigenvalues or more stays under it


def summarise(rows: list[Row], skipped: list[Row], names: dict[str, str]) -> Iterator[str]:
    """`names` gives the short name of each row."""
    rows = [row | {"name": names[row["name"]]} for row in rows]
    reasons = Counter(TIED if e["reason"].startswith(TIED) else e["reason"] for e in skipped)
    routine = [_count(reasons[r], *words) for r, words in _ROUTINE.items() if r in reasons]
    passed = f"; passed over {', '.join(routine)}" if routine else ""
    yield f"Measured {_count(len(rows), 'matrix', 'matrices')}{passed}."
    unusual = [reason for reason in reasons if reason not in _ROUTINE]
    for reason in unusual[:_MOST_REASONS]:
        yield f"! Skipped {_some([e for e in skipped if e['reason'] == reason])}: {reason}."
    if rest := sum(reasons[reason] for reason in unusual[_MOST_REASONS:]):
        yield f"! Skipped {rest} more; the JSON report gives every reason."
    if unscaled := [row for row in rows if UNSCALED in row["read_as"]]:
        yield f"! No LoRA scale was found for {_some(unscaled)}: ranks hold, norms assume 1."
    if dora := [row for row in rows if DORA in row["read_as"]]:
        yield (
            f"! DoRA's magnitudes are not applied to {_some(dora)}. For the whole update, merge "
            "the adapter and scan that minus its base."
        )
    is_update = any("near_rounding" in row for row in rows)
    if zero := [row for row in rows if row["hard_rank"] == 0]:
        yield f"- {'Unchanged' if is_update else 'All zero'}: {_some(zero)}."
    total = len(rows)
    if rows := [row for row in rows if row["hard_rank"]]:
        yield from _of_updates(rows, total) if is_update else _of_weights(rows)
    if len(_dense(rows)) < len(rows):
        yield "- The spikes of a LoRA product only echo its rank; read stable and effective rank."


def _dense(rows: list[Row]) -> list[Row]:
    return [row for row in rows if rank_in(row["read_as"]) is None]


def _full_rank(row: Row) -> int:
    rank, side = rank_in(row["read_as"]), min(row["shape"])
    return side if rank is None else min(rank, side)


def _of_weights(rows: list[Row]) -> Iterator[str]:
    if len(rows) > 1:
        low = min(rows, key=lambda row: row["stable_rank"] / _full_rank(row))
        yield (
            f"- Most concentrated: {low['name']}, with stable rank {low['stable_rank']:.1f} of "
            f"{_full_rank(low)}. The median is {median(row['stable_rank'] for row in rows):.1f}."
        )
    dense = _dense(rows)
    if deficient := [row for row in dense if 2 * row["hard_rank"] < min(row["shape"])]:
        yield f"- Under half of full rank: {_some(deficient)}."
    yield from _poor_fits(dense, len(rows))
    fitted = [row for row in rows if not math.isnan(row["pl_alpha"])]
    if len(fitted) > 1:
        alphas = sorted(fitted, key=itemgetter("pl_alpha"))
        heavy, light = (f"{row['pl_alpha']:.2f} ({row['name']})" for row in (alphas[0], alphas[-1]))
        yield f"- Alpha runs from {heavy}, the heaviest tail, to {light}."
    if len(fitted) < len(rows):
        short = [row for row in rows if math.isnan(row["pl_alpha"])]
        yield f"- Tail too short to fit alpha: {_some(short)}."


def _poor_fits(rows: list[Row], total: int) -> Iterator[str]:
    if poor := [row for row in rows if row["mp_ks"] > _POOR_FIT and min(row["shape"]) >= 100]:
        yield (
            f"- In {len(poor)} of {total} the bulk is unlike noise (mp_ks above {_POOR_FIT}), "
            "so the spike count is rough."
        )


def _of_updates(rows: list[Row], total: int) -> Iterator[str]:
    """`rows` are the updates that are not zero, of `total` in all."""
    if faint := [row for row in rows if _is_within_rounding(row)]:
        yield f"- Changed by no more than rounding, as by a cast: {_some(faint)}."
    changed = [row for row in rows if not _is_within_rounding(row)]
    if 0 < len(changed) < total:
        yield f"- Changed: {len(changed)} of {total}, in {_places(changed)}."
    if dense := _dense(changed):
        top = max(dense, key=itemgetter("mp_spikes"))
        spikes = [row["mp_spikes"] for row in dense]
        counts = f"{min(spikes)} to {spike_count(top)} ({top['name']}), median {median_low(spikes)}"
        counts = f"{spike_count(top)} in every changed matrix" if len(set(spikes)) == 1 else counts
        yield f"- Spikes, the directions of an update above its noise: {counts}."
        yield from _poor_fits([row for row in dense if row["mp_sigma"] > 0], len(changed))
    if sized := [row for row in changed if not math.isnan(row["relative_norm"])]:
        most = max(sized, key=itemgetter("relative_norm"))
        yield f"- Changed most: {most['name']}, by {percent(most['relative_norm'])} of its norm."
    if rounded := [row for row in rows if row["near_rounding"]]:
        yield (
            f"~ Near the rounding of the stored weights: {len(rounded)} of {len(rows)}. Hard and "
            "effective rank count that rounding, and weak directions are lost in it; read spikes."
        )


def _is_within_rounding(row: Row) -> bool:
    return bool(row["near_rounding"] and row["mp_sigma"] == 0 and row["mp_spikes"] == 0)


def _places(rows: list[Row]) -> str:
    """Their names if they are few, and otherwise their kinds."""
    places = [row["name"] for row in rows]
    if len(places) > _MOST_KINDS:
        places = list(dict.fromkeys(kind_and_depth(name)[0] for name in places))
    rest = len(places) - _MOST_KINDS
    return ", ".join(places[:_MOST_KINDS]) + (f" and {rest} more" if rest > 0 else "")


def spike_count(row: Row) -> str:
    """The fit takes at most half of a noisy spectrum for spikes; there the count is a bound."""
    is_capped = row["mp_sigma"] > 0 and row["mp_spikes"] == min(row["shape"]) // 2
    return f"{'>=' if is_capped else ''}{row['mp_spikes']}"


def percent(share: float) -> str:
    return (
        f"{share:.0%}"
        if share >= 0.995 or share == 0
        else f"{100 * share:#.2g}%".replace(".%", "%")
    )


def _count(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"


def _some(rows: list[Row]) -> str:
    names = [row["name"] for row in rows]
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"
