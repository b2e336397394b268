"""Leave a script's or a notebook's process as it was found.

Patches of torch and Megatron undo themselves. This restores the settings that are made on the way
to them, most of which a library reads as it is first imported.
"""

import csv
import gc
import os
import resource
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from tqdm import tqdm

from nemo_mm.utils.patching import Patches

_COMPILER_POOL = "torch._inductor.async_compile"


@contextmanager
def restoring_process_state() -> Iterator[None]:
    hidden = _hidden_modules()
    with Patches() as patches:
        patches.enter_context(warnings.catch_warnings())
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        patches.enter_context(torch.random.fork_rng(devices=gpus))
        patches.callback(_restore_environment, dict(os.environ))
        patches.callback(_unhide_modules, hidden)
        patches.callback(_drop_stored_tracebacks, set(sys.modules))
        patches.callback(
            resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)
        )
        patches.callback(csv.field_size_limit, csv.field_size_limit())
        patches.set(tqdm, "monitor_interval", 0)  # else its first bar starts a lasting thread
        yield


def release_training_resources() -> None:
    """Free what a finished run still holds: memory in reference cycles, and compiler processes."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if _COMPILER_POOL in sys.modules:  # it starts anew when it is needed
        sys.modules[_COMPILER_POOL].shutdown_compile_workers()


def _restore_environment(earlier: dict[str, str]) -> None:
    for name in os.environ.keys() - earlier.keys():
        del os.environ[name]
    os.environ.update(earlier)


def _drop_stored_tracebacks(imported_earlier: set[str]) -> None:
    """Free the frames that newly imported modules hold through the import errors that they keep.

    Megatron keeps one, whose frames lead to the first run's model and process groups.
    """
    modules = [sys.modules.get(name) for name in sys.modules.keys() - imported_earlier]
    values = [
        value for one in modules if isinstance(one, ModuleType) for value in vars(one).values()
    ]
    errors = [value for value in values if issubclass(type(value), BaseException)]
    for error in errors:
        error.__traceback__ = error.__context__ = error.__cause__ = None
    if errors:
        release_training_resources()


def _hidden_modules() -> set[str]:
    return {name for name, module in list(sys.modules.items()) if module is None}


def _unhide_modules(hidden_earlier: set[str]) -> None:
    for name in _hidden_modules() - hidden_earlier:
        del sys.modules[name]
