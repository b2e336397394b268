"""Change objects that the whole process shares, and change them back afterwards."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any


class Patches(ExitStack):
    """Closing it undoes all its changes, the latest first."""

    def set(self, target: object, name: str, value: object) -> None:
        """Set an attribute of a module or a class."""
        if name in vars(target):
            self.callback(setattr, target, name, vars(target)[name])
        else:  # it is new, or inherited
            self.callback(delattr, target, name)
        setattr(target, name, value)

    def handle_signals(self, numbers: Iterable[int], handler: Callable[..., Any]) -> None:
        """Install a signal handler. Python allows that only in the main thread."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in numbers:
            self.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)


def hide_package(package: str) -> None:
    """Make importing a package raise ImportError, unless it has been imported already."""
    if package in sys.modules:
        return
    # An import that failed half-way has left the package's parts behind.
    for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
        del sys.modules[name]
    sys.modules[package] = None  # type: ignore[assignment]
