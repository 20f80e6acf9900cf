"""The progress bar of `verbose` fits."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(verbose: bool | int, title: str, total: int | None, unit: str) -> Iterator[Callable[..., None]]:
    """Yield ``report(done, **figures)``, which draws on standard error if `verbose` and otherwise does nothing."""
    if not verbose:
        yield lambda done, **figures: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=title, total=total, unit=f" {unit}", miniters=0) as bar:

        def report(done: int, **figures: float) -> None:
            bar.set_postfix({name.replace("_", " "): value for name, value in figures.items()}, refresh=False)
            bar.update(done - bar.n)

        yield report
