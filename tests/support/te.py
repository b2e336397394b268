"""Run ranks with Transformer Engine's real Python layer on a CPU, over `te_extension`.

`make test` unpacks its wheel beside the environment's packages. Installed among them, it would be a
broken Transformer Engine to every library that looks for one.
"""

import gc
import importlib.metadata
import importlib.util
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nemo_mm.utils.patching import Patches
from tests.support import ranks, te_extension

WHEEL = Path(sys.prefix, "transformer-engine")
_HOPPER = SimpleNamespace(major=9, minor=0, multi_processor_count=132)


def require_wheel():
    if not WHEEL.is_dir():
        refuse = pytest.fail if os.environ.get("CI") else pytest.skip
        refuse(f"needs the wheel that `make test` unpacks into {WHEEL}")


@contextmanager
def server():
    """Yield a `run_ranks` whose ranks fork from one process that has imported it all."""
    require_wheel()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _install) as process:

        def run_ranks(*call):
            return process.submit(_run_ranks, Path.cwd(), dict(os.environ), *call).result()

        yield run_ranks


def _run_ranks(folder, environment, *call):
    os.chdir(folder)
    os.environ.update(environment)
    return ranks.run_ranks(*call)


def _install():
    warnings.simplefilter("ignore")
    os.environ.update(
        NVTE_PROJECT_BUILDING="1",  # so that it looks for no shared library
        NVTE_TORCH_COMPILE="0",
        NVTE_MASKED_SOFTMAX_FUSION="0",
        NVTE_UNFUSED_FP8_UPDATE="1",  # delayed scales are then updated by its own Python
        TORCHDYNAMO_DISABLE="1",
    )
    _import_python_layer()
    _show_it_a_gpu()
    importlib.import_module("tests.support.preload")
    ranks.CONTEXT = multiprocessing.get_context("fork")
    gc.freeze()


def _import_python_layer():
    """The package's `__init__` is passed over, since it would load the extension at once."""
    sys.path.append(str(WHEEL))
    sys.modules["transformer_engine_torch"] = te_extension.Extension()
    package = importlib.util.module_from_spec(importlib.util.find_spec("transformer_engine"))
    package.__version__ = importlib.metadata.version("transformer_engine")
    sys.modules["transformer_engine"] = package
    importlib.import_module("transformer_engine.common").load_framework_extension = lambda _: None
    importlib.import_module("transformer_engine.pytorch")


def _show_it_a_gpu():
    from nemo_mm.engine import cpu_stand_in, machine

    cpu_stand_in.install(Patches())
    machine._capability = lambda device: (_HOPPER.major, _HOPPER.minor)
    megatrons = sys.modules["megatron.core.utils"].torch
    cuda = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_: True,
        "get_device_properties": lambda *_: _HOPPER,
        "get_device_capability": lambda *_: (_HOPPER.major, _HOPPER.minor),
    }
    theirs = cpu_stand_in._Patched(megatrons, {"cuda": cpu_stand_in._Patched(megatrons.cuda, cuda)})
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine.") and vars(module).get("torch") is torch:
            module.torch = theirs
    gemm = sys.modules["transformer_engine.pytorch.cpp_extensions.gemm"]
    gemm.get_cublas_workspace = lambda *_: torch.empty(1, 1)
    distributed = sys.modules["transformer_engine.pytorch.distributed"]
    distributed._get_cuda_rng_state = megatrons.cuda.get_rng_state
    distributed._set_cuda_rng_state = megatrons.cuda.set_rng_state
    callers = ("megatron.core", "transformer_engine")
    cpu_stand_in._for_callers_in(Patches(), callers, "cuda", lambda tensor, *_, **__: tensor)
    to = torch.Tensor.to
    torch.Tensor.to = lambda tensor, *given, **options: to(
        tensor, *given, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {})
    )
    torch.Tensor.is_cuda = property(
        lambda _: sys._getframe(1).f_globals["__name__"].startswith("transformer_engine")
    )
