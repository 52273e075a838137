"""Select the layers of a source, pair them with those of its base, and make their jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from .jobs import Job
from .layers import Layer, Skip, Weight, layers_in
from .names import counterparts, matches, natural_key
from .tensors import Tensor

ONLY_IN_BASE = "only in the base"

_Steps = list[tuple[Layer | Skip, Job | Skip]]  # each entry of a source, and what becomes of it


def plan(
    tensors: Mapping[str, Tensor],
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    base: Mapping[str, Tensor] | None = None,
) -> list[Job | Skip]:
    """What to do with each selected tensor, in natural order."""
    steps = _jobs(tensors) if base is None else _updates(tensors, base)
    return [
        step
        for entry, step in sorted(steps, key=lambda pair: natural_key(pair[0].name))
        if (not include or _is_named(entry, include)) and not _is_named(entry, exclude)
    ]


def _is_named(entry: Layer | Skip, patterns: Sequence[str]) -> bool:
    names = {entry.name, *(t.name for t in (() if isinstance(entry, Skip) else entry.tensors))}
    return any(name in patterns or matches(name, patterns) for name in names)


def _jobs(tensors: Mapping[str, Tensor]) -> _Steps:
    return [(e, e if isinstance(e, Skip) else Job(e)) for e in layers_in(tensors)]


def _updates(tensors: Mapping[str, Tensor], base: Mapping[str, Tensor]) -> _Steps:
    tensors, base = dict(tensors), dict(base)
    twins = counterparts(tensors, base)
    for ours, theirs in twins.items():  # what a live module knows holds for a file's tensor too
        if axis := tensors[ours].first_axis or base[theirs].first_axis:
            tensors[ours] = replace(tensors[ours], first_axis=axis)
            base[theirs] = replace(base[theirs], first_axis=axis)
    entries, bases = list(layers_in(tensors)), {entry.name: entry for entry in layers_in(base)}
    partners = counterparts([entry.name for entry in entries], bases)
    pairs = [(e, bases[partners[e.name]] if e.name in partners else None) for e in entries]
    steps = [(entry, _update(entry, partner)) for entry, partner in pairs]
    taken = {*partners.values(), *(twins.get(e.name) for e in entries if isinstance(e, Skip))}
    layers = [layer for layer in bases.values() if not isinstance(layer, Skip)]
    if not any(isinstance(step, Job) for _, step in steps):
        _refuse_unrelated(pairs, layers)
    left = [layer for layer in layers if taken.isdisjoint([layer.name, layer.tensors[0].name])]
    return steps + [(layer, Skip(layer.name, ONLY_IN_BASE)) for layer in left]


def _update(entry: Layer | Skip, base: Layer | Skip | None) -> Job | Skip:
    if isinstance(entry, Skip):
        return entry
    if isinstance(base, Skip):
        return Skip(entry.name, f"in the base: {base.reason}")
    if base is None or type(base) is not type(entry):
        is_weight = isinstance(entry, Weight)
        return Skip(entry.name, "not in the base") if is_weight else Job(entry, True)
    if base.shape != entry.shape:
        return Skip(entry.name, f"its shape is {entry.shape}, but {base.shape} in the base")
    return Job(entry, True, base)


def _refuse_unrelated(
    pairs: list[tuple[Layer | Skip, Layer | Skip | None]], bases: list[Layer]
) -> None:
    """For when no update can be measured. Tensors that are unfit keep their reasons instead."""
    ours = [(entry, base) for entry, base in pairs if not isinstance(entry, Skip)]
    if not ours or any(isinstance(base, Skip) for _, base in ours):
        return
    entry, partner = ours[0]
    other = partner if isinstance(partner, Weight) else next(iter(bases), None)
    theirs = f"{other.name} {other.shape}" if other else "no matrix"
    raise ValueError(
        "no matrix has the same name and shape in the base: "
        f"the source has {entry.name} {entry.shape}, the base {theirs}"
    )
