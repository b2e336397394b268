"""Prefetch a function's results in forked processes, a bounded number at a time and in order."""

import logging
import mmap
import os
import pickle
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from multiprocessing.util import Finalize
from queue import Empty, SimpleQueue
from socket import MSG_WAITALL, socket
from typing import Any, Generic, TypeVar

from nemo_mm.errors import DataError
from nemo_mm.utils.forking import Child, forking

log = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 0.25
_UNNOTICED_SECONDS = 5.0
_NOTE_BYTES = 1024
_LENGTH_BYTES = 8
_FIND_THE_FILE = "look for a harmful file with `nemo-mm data check`"


class WorkerError(DataError):
    """A worker has died, or does not answer."""


class _Note:
    """Says what a process is reading. A worker's is in shared memory, so it outlasts a crash."""

    def __init__(self, memory: mmap.mmap | bytearray) -> None:
        self.memory = memory

    def read(self) -> str:
        return self.memory[:].partition(b"\0")[0].decode(errors="replace")

    def write(self, text: str) -> None:
        encoded = text.encode(errors="replace")[: _NOTE_BYTES - 1] + b"\0"
        self.memory[: len(encoded)] = encoded


_own_note = _Note(bytearray(_NOTE_BYTES))


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Name the data to blame if this process dies or hangs in the block. The outermost counts."""
    if is_outermost := not _own_note.read():
        _own_note.write(name)
    try:
        yield
    finally:
        if is_outermost:
            _own_note.write("")


def being_read() -> str:
    """Return the data that this process, or the worker that it waits for, is reading, or ""."""
    return _own_note.read()


def send(connection: socket, message: bytes) -> None:
    connection.sendall(len(message).to_bytes(_LENGTH_BYTES))
    connection.sendall(message)


def receive(connection: socket) -> bytearray:
    """Return the next message, or raise ConnectionError if its sender ends before it is whole."""
    return _exactly(connection, int.from_bytes(_exactly(connection, _LENGTH_BYTES)))


def _exactly(connection: socket, size: int) -> bytearray:
    rest = memoryview(message := bytearray(size))
    while rest:
        # One call takes it all, so the thread need not win the interpreter's lock for each piece.
        if not (count := connection.recv_into(rest, 0, MSG_WAITALL)):
            raise ConnectionResetError
        rest = rest[count:]
    return message


@dataclass
class _Task:
    item: Any
    outcome: Future[Any] = field(default_factory=Future)
    note: _Note | None = None
    """That of the worker which has taken the task."""

    def being_read(self) -> str:
        return self.note.read() if self.note else ""


class _Pool:
    """Each worker has a socket and a thread here to itself, so its death can block no other."""

    def __init__(self) -> None:
        self.tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._workers: list[tuple[Child, _Note]] = []
        self._threads: list[threading.Thread] = []
        self._closed = threading.Event()

    def start(self, function: Callable[[Any], Any], count: int) -> None:
        with forking() as fork:
            for _ in range(count):
                note = _Note(mmap.mmap(-1, _NOTE_BYTES))
                self._workers.append((fork(partial(_serve, function, note)), note))
        for worker in self._workers:
            thread = threading.Thread(target=self._tend, args=worker, daemon=True)
            thread.start()
            self._threads.append(thread)

    def check(self) -> None:
        for child, note in self._workers:
            if child.has_ended:
                raise _killed(child, note)

    def close(self) -> None:
        self._closed.set()
        workers, self._workers = self._workers, []
        for child, _ in workers:
            child.kill()
            self.tasks.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector runs in any
                thread.join()
        for child, _ in workers:
            child.close()

    def _tend(self, child: Child, note: _Note) -> None:
        while not self._closed.is_set() and not child.has_ended:
            with suppress(Empty):
                if (task := self.tasks.get(timeout=_POLL_SECONDS)) is None:
                    return
                self._hand_over(task, child, note)
        # The consumer learns of it with its next request, which a long step may put off.
        if not self._closed.wait(_UNNOTICED_SECONDS):
            log.warning("%s", _killed(child, note), extra={"every_rank": True})

    def _hand_over(self, task: _Task, child: Child, note: _Note) -> None:
        task.note = note
        try:
            send(child.socket, pickle.dumps(task.item))
            task.item = None
            task.outcome.set_result(pickle.loads(receive(child.socket)))
        except ConnectionError:
            task.outcome.set_exception(_killed(child, note))
        except Exception as error:  # pickling raises whatever the values do
            task.outcome.set_exception(error)


class Prefetcher(Generic[Item, Result]):
    """An iterator over `function(item)` that prefetches in workers; also a context manager.

    Prefetching starts at once. With no workers, each result is computed on demand. A worker that
    dies raises a `WorkerError`, as does a wait of so many seconds that `gives_up` returns true.

    Workers inherit the function by forking, so it may be a closure over mapped files. Results
    come back through sockets, so a container's small /dev/shm does no harm. The workers end with
    the thread that has started them.
    """

    def __init__(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        workers: int,
        gives_up: Callable[[float], bool] = lambda seconds: False,
    ) -> None:
        self._function, self._items, self._gives_up = function, iter(items), gives_up
        self._pending: deque[_Task] = deque()
        self._has_workers, self._pool = workers > 0, _Pool()
        # At exit, multiprocessing would wait for ever for workers that nobody has closed.
        self._close = Finalize(self, self._pool.close, exitpriority=0)
        if self._has_workers:
            try:
                self._pool.start(function, workers)
                self._submit(workers + 2)
            except BaseException:
                self.close()
                raise

    def __iter__(self) -> Iterator[Result]:
        return self

    def __next__(self) -> Result:
        if not self._has_workers:
            return self._function(next(self._items))
        if not self._pending:
            raise StopIteration
        self._submit(1)
        return self._result(self._pending.popleft())

    def submit(self, item: Item) -> Callable[[], Result]:
        """Start on an item that is not among `items`, and return what waits for its result."""
        if not self._has_workers:
            return partial(self._function, item)
        self._pool.tasks.put(task := _Task(item))
        return partial(self._result, task)

    def __enter__(self) -> "Prefetcher[Item, Result]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def check(self) -> None:
        """Raise a `WorkerError` if a worker has died."""
        self._pool.check()

    def close(self) -> None:
        """End the workers at once, whatever they are doing."""
        self._pending.clear()
        self._close()

    def _submit(self, count: int) -> None:
        for item in islice(self._items, count):
            self._pending.append(_Task(item))
            self._pool.tasks.put(self._pending[-1])

    def _result(self, task: _Task) -> Result:
        result, trace = self._await(task)
        if trace:
            result.add_note(f"In a data worker:\n{trace}")
            raise result
        return result

    def _await(self, task: _Task) -> tuple[Any, str]:
        waited = 0.0  # counted, not measured: a suspended job is not stuck
        while not self._gives_up(waited):
            self.check()
            with reading(task.being_read()):
                if wait([task.outcome], _POLL_SECONDS).done:
                    return task.outcome.result()
            waited += _POLL_SECONDS
        raise WorkerError(
            f"A data worker got stuck{_while_reading(task.being_read())}. If a batch takes over "
            f"{waited:g} s to load, raise trainer.timeout_seconds. Otherwise check the "
            f"storage that holds the data, or {_FIND_THE_FILE}."
        )


def _killed(child: Child, note: _Note) -> WorkerError:
    fate = child.fate()
    advice = (
        "That is most often for lack of memory: lower model.data.num_workers (for indexing, "
        f"model.data.preprocessing_num_workers), or {_FIND_THE_FILE}."
        if fate.endswith("SIGKILL")
        else "A harmful file can crash a decoder or a plugin: mend it, or take it out of the data."
    )
    return WorkerError(f"A data worker was killed {fate}{_while_reading(note.read())}. {advice}")


def _while_reading(name: str) -> str:
    return f" while reading {name}" if name else ""


def _serve(function: Callable[[Any], Any], note: _Note, connection: socket) -> None:
    _own_note.memory = note.memory
    with suppress(ConnectionError):  # the parent is gone
        while True:
            send(connection, _answer(function, receive(connection)))


def _answer(function: Callable[[Any], Any], request: bytearray) -> bytes:
    """Return a pickle of the result and "", or of an exception and its traceback."""
    try:
        return pickle.dumps((function(pickle.loads(request)), ""))
    except BaseException as error:
        trace = traceback.format_exc()
        with suppress(Exception):  # not every exception survives pickling
            pickle.loads(answer := pickle.dumps((error, trace)))
            return answer
        return pickle.dumps((RuntimeError(repr(error)), trace))
    finally:
        for stream in (sys.stdout, sys.stderr):  # a worker is ended without notice
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
