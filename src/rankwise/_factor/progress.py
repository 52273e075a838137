"""The progress bar of a long run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from .._linalg.subspace import Tick, no_tick


def progress_bar(shown: bool, unit: str, total: int | None = None) -> AbstractContextManager[Tick]:
    """A function that counts work done, on a bar on standard error if `shown`."""
    return _bar(unit, total) if shown else nullcontext(no_tick)


@contextmanager
def _bar(unit: str, total: int | None) -> Iterator[Tick]:
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=f" {unit}", desc="rankwise") as bar:
        yield bar.update
