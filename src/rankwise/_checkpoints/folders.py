"""Find the weights among the files of a folder or a hub repository, and read them as one."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from .formats import READERS, read_file
from .lora import with_adapter_config
from .names import natural_key
from .tensors import Tensor

INDEX = ".index.json"
USUAL_FILES = [
    stem + suffix + index
    for suffix in READERS
    for stem in ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
    for index in ("", INDEX)
]

_SHARD = re.compile(r"(.*-)[0-9]+(-of-([0-9]+)\..*)")
_NUMPY = (".npz", ".npy")  # unlike other formats, these are no second copy of one model
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)[_0-9]*\.")


def weight_files(names: Collection[str]) -> list[str]:
    """Of the files in one folder, those that hold the model once: an index, or weight files."""
    names = sorted(
        (n for n in names if n[0] != "." and not _TRAINER_STATE.match(n)), key=natural_key
    )
    for suffix in READERS:
        for name in USUAL_FILES:
            if name in names and name.removesuffix(INDEX).endswith(suffix):
                return [name]
        for ending in (suffix + INDEX, _NUMPY if suffix in _NUMPY else suffix):
            if found := [name for name in names if name.endswith(ending)]:
                return found
    return []


def shards_of(index: Path) -> dict[str, str]:
    """The file of each tensor, relative to the folder of the index."""
    try:
        shards = dict(json.loads(index.read_bytes())["weight_map"])
        paths = [PurePosixPath(name) for name in set(shards.values())]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(f"cannot read {index}: it is not JSON with a weight_map") from None
    for path in paths:
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"cannot read {index}: the shard {path} lies outside its folder")
    return shards


def read_path(path: Path) -> list[Tensor]:
    """The tensors of a file, an index of shards or a folder."""
    if not path.is_dir():
        return _read_together([path])
    if files := _weights_in(path):
        _check_complete(files)
        return _read_together(files)
    holders = sorted((p.name for p in path.iterdir() if _weights_in(p)), key=natural_key)
    advice = f"; give its subfolders instead, such as {path / holders[0]}" if holders else ""
    raise FileNotFoundError(f"{path} holds no weight files{advice}")


def _weights_in(folder: Path) -> list[Path]:
    names = [path.name for path in folder.glob("*") if not path.is_dir()]
    return [folder / name for name in weight_files(names)]


def _check_complete(files: list[Path]) -> None:
    """Without an index, only the names of shards say how many there are."""
    shards = filter(None, (_SHARD.fullmatch(file.name) for file in files))
    for (start, end, total), count in Counter(shard.groups() for shard in shards).items():
        if count < int(total):
            raise FileNotFoundError(
                f"{files[0].parent} holds only {count} of the {int(total)} shards {start}*{end}; "
                "fetch the rest, or give the files as separate sources"
            )


def _read_together(files: list[Path]) -> list[Tensor]:
    homes: dict[str, Path] = {}
    tensors = []
    for file in files:
        for tensor in _read_shards(file) if file.name.endswith(INDEX) else read_file(file):
            if homes.setdefault(tensor.name, file) != file:
                raise ValueError(
                    f"{homes[tensor.name]} and {file} both hold {tensor.name}, so they are not "
                    "shards of one model; give them as separate sources"
                )
            tensors.append(tensor)
    return with_adapter_config(tensors, files[0].parent)


def _read_shards(index: Path) -> Iterator[Tensor]:
    shards = shards_of(index)
    missing = set(shards)
    for shard in sorted(set(shards.values())):
        if not (index.parent / shard).exists():
            raise FileNotFoundError(f"{index.parent / shard} is missing; {index.name} lists it")
        for tensor in read_file(index.parent / shard):
            if shards.get(tensor.name, shard) == shard:
                missing.discard(tensor.name)
                yield tensor
    for name in missing:
        yield Tensor(name, unfit=f"missing from {shards[name]}, where the index puts it")
