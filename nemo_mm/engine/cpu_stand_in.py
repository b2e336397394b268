"""Run Megatron without a GPU: its modules get a `torch` in which "cuda" means the CPU.

Other code keeps the real `torch`. Three tensor methods cannot be swapped per module, so they are
replaced on the class, and act differently only for callers inside Megatron.
"""

import importlib
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import ModuleType
from typing import Any

import torch

from nemo_mm.engine import few_rows
from nemo_mm.utils.patching import Patches

DEVICE = torch.device("cpu")
FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros")
# A module that Megatron first imports after `install` would keep the real `torch`.
_USED_PACKAGES = (
    "distributed",
    "models.gpt.experimental_attention_variant_module_specs",  # 0.21 checks any settings with it
    "models.mimo",  # 0.21 asks whether the model is one of these before it builds an optimizer
    "optimizer",
    "pipeline_parallel",
)


class _Patched(ModuleType):
    def __init__(self, original: ModuleType, names: dict[str, Any]) -> None:
        super().__init__(original.__name__)
        self.__dict__.update(names, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _InOrder:
    """This stands in for streams and events: work on a CPU is done when its call returns."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., "_InOrder"]:
        return _InOrder


class _DeviceClass(type):
    """This metaclass lets a stand-in for `torch.device` make devices and serve `isinstance`."""

    def __call__(cls, kind: Any, *index: Any) -> torch.device:
        return DEVICE if kind == "cuda" else torch.device(kind, *index)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.device)


def _redirected(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*arguments: Any, **options: Any) -> torch.Tensor:
        redirect = {"device": DEVICE} if options.get("device") == "cuda" else {}
        return factory(*arguments, **options | redirect)

    return create


def _for_callers_in(
    patches: Patches, package: str, name: str, replacement: Callable[..., Any]
) -> None:
    original = getattr(torch.Tensor, name)

    def method(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        chosen = replacement if caller.startswith(package) else original
        return chosen(tensor, *arguments, **options)

    patches.set(torch.Tensor, name, method)


def _matmul(left: torch.Tensor, right: torch.Tensor, **options: Any) -> torch.Tensor:
    """Multiply in float32 on a CPU without 16-bit instructions. That is up to 50 times as fast.

    The result is the same, since a 16-bit product adds up in float32 too.
    """
    if not options and right.ndim == 2 and few_rows.has_quicker_way(left, right.T):
        return few_rows.linear(left, right.T).contiguous()
    if options or not left.is_cpu or _multiplies_natively(left.dtype):
        return torch.matmul(left, right, **options)
    return torch.matmul(left.float(), right.float()).to(left.dtype)


@cache
def _multiplies_natively(dtype: torch.dtype) -> bool:
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return name is None or getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def _gather_unequal(outputs: list[torch.Tensor], local: torch.Tensor, group: Any) -> None:
    """All-gather unequal sizes, which gloo cannot. Experts get unequal numbers of tokens."""
    outputs[group.rank()].copy_(local)
    for rank, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=rank)


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Skip an in-place collective in a group of one rank, where gloo would copy the data twice."""

    def run(output: torch.Tensor, given: torch.Tensor, *, group: Any, **options: Any) -> Any:
        if group.size() > 1 or options["async_op"] or output.data_ptr() != given.data_ptr():
            return collective(output, given, group=group, **options)
        return None

    return run


def import_megatron() -> None:
    for package in _USED_PACKAGES:
        importlib.import_module(f"megatron.core.{package}")


def install(patches: Patches) -> None:
    """Put the stand-in in place until `patches` is closed."""
    import_megatron()
    if isinstance(sys.modules["megatron.core.utils"].torch, _Patched):
        return  # an enclosing run has installed it
    cuda: dict[str, Any] = {
        "is_available": lambda: False,
        "current_device": lambda: DEVICE,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
        "manual_seed": torch.default_generator.manual_seed,
        "is_current_stream_capturing": lambda: False,
        "stream": lambda _: nullcontext(),
        **dict.fromkeys(("Event", "Stream", "current_stream", "synchronize"), _InOrder),
    }
    names: dict[str, Any] = {name: _redirected(getattr(torch, name)) for name in FACTORIES}
    names |= {"cuda": _Patched(torch.cuda, cuda), "device": _DeviceClass("device", (), {})}
    stand_in = _Patched(torch, names | {"matmul": _matmul})
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            patches.set(module, "torch", stand_in)
    _replace_special_cases(patches, stand_in)


def _replace_special_cases(patches: Patches, stand_in: Any) -> None:
    def module(name: str) -> ModuleType:
        return sys.modules[f"megatron.core.{name}"]

    distributed = _Patched(torch.distributed, {"all_gather": _gather_unequal})
    patches.set(
        module("tensor_parallel.mappings"),
        "torch",
        _Patched(stand_in, {"distributed": distributed}),
    )
    buffers = module("distributed.param_and_grad_buffer")
    for name in ("dist_reduce_scatter_func", "dist_all_gather_func"):
        patches.set(buffers, name, _unless_alone(getattr(buffers, name)))
    # These two reach past `torch.cuda`, to the device's generator.
    patches.set(
        module("tensor_parallel.random"), "_get_cuda_rng_state", stand_in.cuda.get_rng_state
    )
    patches.set(
        module("tensor_parallel.random"), "_set_cuda_rng_state", stand_in.cuda.set_rng_state
    )
    # It converts CUDA tensors only, and all-to-all refuses a tensor for its split sizes.
    patches.set(
        module("transformer.moe.token_dispatcher"),
        "maybe_move_tensor_to_cpu",
        lambda value, as_numpy=False, **_: (
            value.numpy() if as_numpy and torch.is_tensor(value) else value
        ),
    )
    _for_callers_in(patches, "megatron.core", "cuda", lambda tensor, *_, **__: tensor)
    _for_callers_in(patches, "megatron.core.tensor_parallel.layers", "matmul", _matmul)
    # The optimizer sorts parameters by names such as `torch.cuda.FloatTensor`.
    _for_callers_in(
        patches,
        "megatron.core.optimizer",
        "type",
        lambda t: t.type().replace("torch.", "torch.cuda."),
    )
