"""A progress bar on the terminal, and one line for each finished epoch."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")


class Progress:
    def __init__(self, wanted: bool | None, last_epoch: int) -> None:
        self._shown = sys.stderr.isatty() if wanted is None else wanted
        self._last_epoch = last_epoch

    def track(self, batches: Iterable[T], epoch: int, count: int | None) -> Iterator[T]:
        if not (self._shown and sys.stderr.isatty()):
            yield from batches
            return
        from rich.console import Console  # slow to import
        from rich.progress import track

        title = f"epoch {epoch}/{self._last_epoch}"
        yield from track(batches, title, count, console=Console(stderr=True), transient=True)

    def report(self, metrics: Mapping[str, float]) -> None:
        if self._shown:
            figures = "  ".join(f"{k} {v:.4f}" for k, v in metrics.items() if k != "epoch")
            print(f"epoch {metrics['epoch']}/{self._last_epoch}  {figures}", file=sys.stderr)
