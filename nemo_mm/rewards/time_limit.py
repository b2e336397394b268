"""Run users' functions and coroutines, and give up on one that takes too long."""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from typing import Any

_REPEAT_SECONDS = 0.5
_CLOSING_SECONDS = 1.0


class OutOfTime(BaseException):
    """This is no `Exception`, because many reward functions catch those and return 0."""


class TimedRunner:
    """Coroutines share one event loop, in a thread, so that their clients outlive a step."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True, name="rewards")

    def call(self, function: Callable[[], Any]) -> Any:
        """Call it in the main thread if this is that one, since it may use signals itself."""
        if threading.current_thread() is threading.main_thread():
            with _interrupted_after(self.seconds):
                return function()

        async def in_loop() -> Any:
            return function()

        return self.result(self.start(in_loop()))

    def finish(self, function: Callable[[], Any]) -> Any:
        """Call it, and wait for its result if it is a coroutine."""
        result = self.call(function)
        return self.result(self.start(result)) if inspect.isawaitable(result) else result

    def start(self, awaitable: Awaitable[Any]) -> Future[Any]:
        async def awaited() -> Any:
            try:
                return await awaitable
            except SystemExit as error:  # it would end the loop
                raise RuntimeError(repr(error)) from error

        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._thread.start()
        return asyncio.run_coroutine_threadsafe(awaited(), self._loop)

    def result(self, future: Future[Any]) -> Any:
        if not wait([future], self.seconds).done:
            raise OutOfTime
        return future.result()

    def close(self) -> None:
        if self._loop and self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(_CLOSING_SECONDS)

    def _serve(self) -> None:
        # The runner's end cancels the coroutines that are left, and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # type: ignore[arg-type,return-value]
            runner.get_loop().run_forever()


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Raise `OutOfTime` in the block, again and again if it is caught there.

    SIGALRM is left to the block, as math-verify needs it. A thread sends our signal to a block
    that waits, and the kernel to one that computes and keeps the GIL, as a regular expression does.
    """
    deadline, main = time.monotonic() + seconds, threading.get_ident()
    ended, is_running = threading.Event(), True

    def interrupt(*_: object) -> None:
        if is_running and time.monotonic() >= deadline:
            raise OutOfTime

    def send() -> None:
        while not ended.wait(max(deadline - time.monotonic(), 0) or _REPEAT_SECONDS):
            signal.pthread_kill(main, signal.SIGVTALRM)

    sender = threading.Thread(target=send, daemon=True)
    with ExitStack() as undo:
        undo.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, interrupt))
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
        undo.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        sender.start()
        undo.callback(sender.join)
        undo.callback(ended.set)
        try:
            yield
        finally:
            is_running = False
    if time.monotonic() >= deadline:  # the block has caught it, and so its result is void
        raise OutOfTime
