"""Fork processes that are safe from the threads of the libraries that their parent has used.

A fork copies a library's objects but not its threads, so whatever uses or destroys such an object
waits for ever. A clean interpreter would avoid that, but would take seconds to import torch, and
could not be handed closures over mapped files. So a child never destroys what it has inherited,
and the pools that libraries reuse by themselves are put out of its reach.
"""

import ctypes
import fcntl
import gc
import multiprocessing
import os
import re
import signal
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from socket import SHUT_RDWR, socket, socketpair

# Terminals and Slurm send these to the whole job. The parent decides what follows.
_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS = 2.0  # a process that waits for a lost file server outlasts even SIGKILL
_set_aside: list[object] = []  # in a child: what it must neither use nor destroy


class Child:
    """A forked process, and the socket that leads to it. It ends with the thread that made it."""

    def __init__(self, serve: Callable[[socket], None]) -> None:
        self.socket, theirs = socketpair()
        self.socket.settimeout(None)  # a script may have set a default
        self._process = multiprocessing.get_context("fork").Process(
            target=_run, args=(serve, theirs, os.getpid())
        )
        with theirs:
            self._process.start()

    @property
    def has_ended(self) -> bool:
        return self._process.exitcode is not None

    def fate(self) -> str:
        """Say how the process was ended, once its socket has closed."""
        self._wait()
        status = self._process.exitcode
        if status is None or status >= 0:
            return f"by a call to exit, with the status {status}"
        with suppress(ValueError):  # real-time signals have no names
            return f"by {signal.Signals(-status).name}"
        return f"by signal {-status}"

    def kill(self) -> None:
        """End the process, and wake the threads that wait at its socket."""
        self._process.kill()
        with suppress(OSError):  # it is disconnected already
            self.socket.shutdown(SHUT_RDWR)

    def close(self) -> None:
        self.kill()
        self._wait()
        self.socket.close()
        if self.has_ended:
            self._process.close()

    def _wait(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while not self.has_ended and time.monotonic() < deadline:
            time.sleep(0.002)


@contextmanager
def forking() -> Iterator[Callable[[Callable[[socket], None]], Child]]:
    """Yield the means to start children, each of which calls a function with its socket."""
    collects = gc.isenabled()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)  # until a child ignores them
    gc.disable()
    inherited = _all_objects()  # a child never leaves this block, so there they all stay alive
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads
            yield Child
    finally:
        inherited.clear()
        if collects:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def end_with_parent(parent: int, number: int) -> None:
    """Have Linux send this process a signal when `parent` ends, which needs no running Python."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        signal.raise_signal(number)


def _all_objects() -> list[object]:
    """List all that a child might destroy: garbage, what a cache evicts, and threads' own data.

    Python drops the last during the fork, and the collector does not track all of it.
    """
    objects = gc.get_objects()
    thread_locals = [one for one in objects if issubclass(type(one), threading.local)]
    objects += gc.get_referents(*gc.get_referents(*thread_locals))
    return objects


def _run(serve: Callable[[socket], None], connection: socket, parent: int) -> None:
    end_with_parent(parent, signal.SIGKILL)
    gc.freeze()  # else a collection would write to, and so copy, the whole heap
    gc.enable()
    for number in _JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _JOB_SIGNALS)
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        if descriptor > 2 and descriptor != connection.fileno():
            with suppress(OSError):  # the listing's own descriptor is closed by now
                _release(descriptor)
    _avoid_inherited_pools()
    connection.settimeout(None)
    serve(connection)


def _release(descriptor: int) -> None:
    """Stop sharing a socket or a lock with the parent. Files stay open, for users' functions.

    The number stays taken, since an inherited object may still use it.
    """
    if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        substitute = os.open(os.devnull, os.O_RDWR)
    elif "FLOCK" in Path(f"/proc/self/fdinfo/{descriptor}").read_text():
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        substitute = os.open(f"/proc/self/fd/{descriptor}", flags)
        os.lseek(substitute, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    else:
        return
    os.dup2(substitute, descriptor, inheritable=False)
    os.close(substitute)


def _avoid_inherited_pools() -> None:
    """Keep libraries from their pools. Arrow, OpenBLAS and fsspec notice a fork by themselves."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    for library in _copies_of_gnu_openmp():
        with suppress(OSError):  # its file has been deleted
            ctypes.CDLL(library).omp_set_num_threads(1)
    # PyAV keeps a scaler, with threads of its own, for each thread that has converted a frame.
    if frames := sys.modules.get("av.video.frame"):
        for value in vars(frames).values():
            if isinstance(value, threading.local):
                _set_aside.append(vars(value).copy())
                vars(value).clear()


def _copies_of_gnu_openmp() -> set[str]:
    """Return the loaded files. Many wheels bring their own, and only GNU's overlooks a fork."""
    maps = Path("/proc/self/maps")
    mapped = os.fsdecode(maps.read_bytes()) if maps.exists() else ""
    return set(re.findall(r" (/.*/libgomp[^/\n]*)$", mapped, re.MULTILINE))
