"""The progress bar of a long run."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._linalg.subspace import Tick, no_tick


@contextmanager
def progress_bar(shown: bool, unit: str, total: int | None = None) -> Iterator[Tick]:
    """A function that counts work done, on a bar on standard error if `shown`."""
    if not shown:
        yield no_tick
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=f" {unit}", desc="rankwise") as bar:
        yield bar.update
