"""Show progress: a live line on a terminal, and an occasional log line elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

log = logging.getLogger(__name__)
_LOG_SECONDS = 10.0


@contextmanager
def counting(
    title: str, unit: str, done: int = 0, is_shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """Show a running count during the block, and yield a function that adds to it."""
    live = is_shown and sys.stderr.isatty()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    began = logged = time.monotonic()
    first = done

    def advance(count: int) -> None:
        nonlocal done, logged
        done, now = done + count, time.monotonic()
        text = f"{title}: {done:,} {unit}, {(done - first) / max(now - began, 1e-3):,.0f}/s"
        bar.update(task, description=text)
        if is_shown and not live and now - logged > _LOG_SECONDS:
            log.info("%s", text, extra={"every_rank": True})
            logged = now

    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not live) as bar:
        task = bar.add_task(title, total=None)
        yield advance
