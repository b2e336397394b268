"""Prefetch a function's results in forked processes, a bounded number at a time and in order."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import Any, Generic, TypeVar

from nemo_mm.errors import DataError

Item = TypeVar("Item")
Result = TypeVar("Result")
_job: list[Callable[[Any], Any]] = []  # in a worker: its function


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Prefetcher(Generic[Item, Result]):
    """An iterator over `function(item)` that prefetches in workers; also a context manager.

    Prefetching starts at once. With no workers, each result is computed on demand.

    Workers inherit the function by forking, so it may be a closure over mapped files. Results
    come back through a pipe, so a container's small /dev/shm does no harm.
    """

    def __init__(self, function: Callable[[Item], Result], items: Iterable[Item], workers: int):
        self._function, self._items = function, iter(items)
        self._pending: deque[Future[Result]] = deque()
        self._pool = None
        if workers:
            context = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(
                workers, context, _start_worker, (function, os.getpid())
            )
            try:
                # Python warns of forking beside threads; the workers take none of their locks.
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    self._submit(workers + 2)
            except BaseException:
                self.close()
                raise

    def __iter__(self) -> Iterator[Result]:
        return self

    def __next__(self) -> Result:
        if self._pool is None:
            return self._function(next(self._items))
        if not self._pending:
            raise StopIteration
        try:
            self._submit(1)
            return self._pending.popleft().result()
        except BrokenProcessPool as error:
            raise DataError(
                "A data worker was killed, most often for lack of memory. Lower "
                "model.data.num_workers, or look for a harmful file with `nemo-mm data check`."
            ) from error

    def __enter__(self) -> "Prefetcher[Item, Result]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def _submit(self, count: int) -> None:
        assert self._pool is not None
        self._pending.extend(self._pool.submit(_work, item) for item in islice(self._items, count))


def _start_worker(function: Callable[[Any], Any], parent: int) -> None:
    # Terminals and Slurm signal the whole job. The parent decides what follows.
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):  # its threads do not survive the fork
        torch.set_num_threads(1)
    _job.append(function)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """End when the parent is gone, or when it (and nobody else) sends SIGTERM."""
    while os.getppid() == parent:
        if not hasattr(signal, "sigtimedwait"):
            time.sleep(0.5)
        elif (received := signal.sigtimedwait([signal.SIGTERM], 0.5)) and received.si_pid == parent:
            break
    os._exit(1)


def _work(item: Any) -> Any:
    return _job[-1](item)
