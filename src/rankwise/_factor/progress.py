"""The progress bar of a long run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    shown: bool, unit: str, total: int | None = None
) -> Iterator[Callable[[int], object]]:
    """A function that counts work done, on a bar on standard error if `shown`."""
    if not shown:
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=f" {unit}", desc="rankwise") as bar:
        yield bar.update
