"""Order, match and shorten the names of tensors."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase

_NUMBER = re.compile(r"([0-9]+)")
_PEFT_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_DEPTH = re.compile(r"(?:^|(?<=[./_]))[0-9]+(?=[./_]|$)")


def natural_key(name: str) -> tuple[list[tuple[int, str]], str]:
    """Sorts layer 2 before layer 10."""
    parts = _NUMBER.split(name)
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if i % 2 else (0, part)
        for i, part in enumerate(parts)
    ], name


def without_numbers(name: str) -> str:
    return _NUMBER.sub("*", name)


def dotted(name: str) -> str:
    """A Flax or Keras name as PyTorch would spell it.

    >>> dotted("conv2d/kernel:0")
    'conv2d.kernel'
    """
    return re.sub(r":[0-9]+(?=$|\[)", "", name).replace("/", ".")


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a shell pattern matches a run of the name's parts. `w[1]` also names an expert."""
    return any(
        fnmatchcase(f".{dotted(name)}.", f"*.{dotted(reading).strip('.')}.*")
        for pattern in patterns
        for reading in {pattern, pattern.replace("[", "[[]")}
    )


def kind_and_depth(name: str) -> tuple[str, tuple[int, ...]]:
    """What repeats from block to block, and which block this is; no depth outside the blocks.

    >>> kind_and_depth("h.11.mlp.fc2.weight")
    ('h.*.mlp.fc2.weight', (11,))
    >>> kind_and_depth("layer3.1.conv2.weight")
    ('layer*.*.conv2.weight', (3, 1))
    """
    name = re.sub(r"\[[0-9]+\]$", "[*]", name)
    name = re.sub(r"(experts?[._])[0-9]+", r"\1*", name)
    block = _DEPTH.search(name)
    if block is None:
        return name, ()
    stages = re.match(r"(?:\.(?:blocks|layers)\.[0-9]+)?", name[block.end() :])
    end = block.end() + (stages.end() if stages else 0)
    depth = tuple(int(digits[:18]) for digits in _NUMBER.findall(name[:end]))
    return without_numbers(name[:end]) + name[end:], depth


def shorten(names: Collection[str]) -> dict[str, str]:
    """Each name without `.weight` and the leading parts that all share, if they stay distinct."""
    short = [re.sub(r"\.weight(?=(\[[0-9*]+\])?$)", "", name) for name in names]
    while len(set(short)) > 1 and all(re.match(r"[^.]+\.[^0-9*]", name) for name in short):
        if len({name.partition(".")[0] for name in short}) > 1:
            break
        short = [name.partition(".")[2] for name in short]
    return dict(zip(names, short if len(set(short)) == len(set(names)) else names, strict=True))


def counterparts(names: Collection[str], others: Collection[str]) -> dict[str, str]:
    """For each name, the same one in `others`, allowing for wrappers on either side."""
    ours = {name: _PEFT_WRAPPER.sub("", name) for name in names}
    in_use_last = sorted(others, key=lambda name: ".original_module." not in name)
    theirs = {_PEFT_WRAPPER.sub("", name): name for name in in_use_last}
    found = _across_a_prefix(set(ours.values()), theirs)
    unwrapped = {name: theirs[found[plain]] for name, plain in ours.items() if plain in found}
    return unwrapped | _across_a_prefix(names, others)


def _across_a_prefix(names: Collection[str], others: Collection[str]) -> dict[str, str]:
    if len(names) == len(others) == 1:
        return dict(zip(names, others, strict=True))
    ours, theirs = set(names) - set(others), set(others) - set(names)
    pairs = [((head, ""), name, rest) for name in ours for head, rest in _cuts(name, theirs)]
    pairs += [(("", head), rest, name) for name in theirs for head, rest in _cuts(name, ours)]
    votes = Counter(prefixes for prefixes, _, _ in pairs)
    winners = [prefixes for prefixes, count in votes.items() if count == max(votes.values())]
    renamed = {name: other for prefixes, name, other in pairs if [prefixes] == winners}
    return renamed | {name: name for name in names if name not in ours}


def _cuts(name: str, endings: set[str]) -> Iterator[tuple[str, str]]:
    for dot in re.finditer("[./]", name):
        if name[dot.end() :] in endings:
            yield name[: dot.end()], name[dot.end() :]
