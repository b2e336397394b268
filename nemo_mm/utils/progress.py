"""Show progress: a live line on a terminal, and an occasional log line elsewhere."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from nemo_mm.utils.console import counted, shorten

log = logging.getLogger(__name__)
_LOG_SECONDS = 10.0
_BESIDE_TEXT = 14  # the columns that the time and the shortest bar need


@contextmanager
def counting(
    title: str, unit: str, done: int = 0, is_shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """Show a running count during the block, and yield a function that adds to it.

    `unit` is a plural that ends in "s", such as "records".
    """
    live = is_shown and sys.stderr.isatty()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    began = logged = time.monotonic()
    first, console = done, Console(stderr=True)
    room = console.width - _BESIDE_TEXT

    def advance(count: int) -> None:
        nonlocal done, logged
        done, now = done + count, time.monotonic()
        rate = (done - first) / max(now - began, 1e-3)
        figures = f": {counted(done, unit.removesuffix('s'))}, {rate:,.{0 if rate >= 10 else 1}f}/s"
        if live:
            bar.update(task, description=shorten(title, room - len(figures)) + figures)
        if is_shown and not live and now - logged > _LOG_SECONDS:
            log.info("%s%s", title, figures, extra={"every_rank": True})
            logged = now

    with Progress(*columns, console=console, transient=True, disable=not live) as bar:
        task = bar.add_task(shorten(title, room), total=None)
        yield advance


@contextmanager
def counting_download(title: str) -> Iterator[type]:
    """Yield a `tqdm_class` for the hub's client, which shows one count once a megabyte has come.

    The client's own three bars stay on the screen even if all files are in the cache.
    """
    from tqdm import tqdm

    lock, shown = threading.Lock(), 0
    with ExitStack() as stack:
        start = cache(lambda: stack.enter_context(counting(title, "megabytes")))

        class Bar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                self._counts_bytes, self._bytes = options.get("unit") == "B", 0
                super().__init__(*arguments, **options | {"disable": True})

            def update(self, n: float | None = 1) -> None:
                nonlocal shown
                with lock:
                    self._bytes += int(n or 0) if self._counts_bytes else 0
                    # One bar counts what arrives and one what is written, so the larger is shown.
                    if (more := self._bytes // 10**6 - shown) > 0:
                        start()(more)
                        shown += more

        yield Bar
