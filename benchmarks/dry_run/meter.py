"""Watch every operation on the `meta` device, as if that were a GPU."""

import traceback
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from nemo_mm.engine.quantized_weight import QuantizedWeight

# Assumed for an H100: FLOP/s of products and of attention, bytes/s of memory, seconds per launch.
_PRODUCTS, _ATTENTION, _MEMORY, _LAUNCH = 700e12, 280e12, 2.6e12, 2e-6
_MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1}  # name -> the left factor's place


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes(tensors: list[Tensor]) -> int:
    """An expanded tensor is read only once."""
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors if t.is_meta)


def _is_blocking_upload(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """A plain copy from the host waits for the GPU too, as does `torch.tensor` on it."""
    if name == "lift_fresh":
        return args[0].is_meta
    if name == "copy_":
        return args[0].is_meta and args[1].is_cpu and not any(args[2:])
    is_upload = (
        name == "_to_copy" and args[0].is_cpu and kwargs.get("device") == torch.device("meta")
    )
    return is_upload and not kwargs.get("non_blocking")


class Meter(TorchDispatchMode):
    """Counts memory, arithmetic, traffic and waits. Mixing the host's tensors in is an error."""

    def __init__(self) -> None:
        super().__init__()
        self._live: set[int] = set()
        self.allocated = 0
        self.reset()

    def reset(self) -> None:
        self.peak, self.resident, self.flops = self.allocated, self.allocated, 0.0
        self.seconds: Counter[str] = Counter()
        """Estimated, by the kind of kernel."""
        self.waits: Counter[str] = Counter()
        """By the line of code that would wait for a GPU."""
        self.sent: Counter[str] = Counter()
        """Bytes, by the kind of collective."""
        self.host_collectives: list[tuple[str, int]] = []
        """The name and the bytes of each."""

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if QuantizedWeight in types:  # it comes back as the operations that it stands for
            return NotImplemented
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        inputs = _tensors([args, kwargs])
        if operation.namespace == "c10d":
            return self._communicate(operation, args, inputs)
        if (read := self._read_on_host(name, args, kwargs)) is not None:
            return read
        if name != "copy_" and len({tensor.device for tensor in inputs if tensor.dim()}) > 1:
            raise RuntimeError(f"{name} mixes tensors of the host and of the device")
        if _is_blocking_upload(name, args, kwargs):
            self.note_wait()
        # A product from 16 bits into 32 has no kernel for this device.
        is_widening = name == "addmm" and "out" in kwargs
        result = kwargs["out"] if is_widening else operation(*args, **kwargs)
        outputs = [tensor for tensor in _tensors(result) if tensor.is_meta]
        self._allocate(outputs)
        if not (operation.is_view or "empty" in name or name == "_unsafe_view"):
            self._time(name, args, inputs, outputs)
        return result

    @contextmanager
    def fused(self, kind: str, inputs: Any, flops: float = 0.0) -> Iterator[list[Any]]:
        """Count what runs inside as one kernel, whose outputs are put into the list."""
        results: list[Any] = []
        with _disable_current_modes():
            yield results
        outputs = _tensors(results)
        self._allocate(outputs)
        self.flops += flops
        moving = _bytes(_tensors(inputs) + outputs) / _MEMORY
        self.seconds[kind] += max(flops / _ATTENTION, moving, _LAUNCH)

    def note_wait(self) -> None:
        ours = [
            frame
            for frame in traceback.extract_stack()
            if Path(frame.filename).parent != Path(__file__).parent
            and "/torch/" not in frame.filename
        ]
        self.waits[f"{Path(ours[-1].filename).name}:{ours[-1].name}"] += 1

    def _read_on_host(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Note a wait for the device, and return ones for the values. Else return None."""
        source = args[1 if name == "copy_" else 0] if args else None
        if not (isinstance(source, Tensor) and source.is_meta):
            return None
        if name == "_local_scalar_dense":
            self.note_wait()
            return torch.ones((), dtype=source.dtype).item()
        is_copy_out = name == "copy_" and args[0].is_cpu
        if is_copy_out or (name == "_to_copy" and kwargs.get("device") == torch.device("cpu")):
            self.note_wait()
            return args[0] if is_copy_out else torch.ones(source.shape, dtype=source.dtype)
        return None

    def _communicate(self, operation: Any, args: Any, tensors: list[Tensor]) -> Any:
        name = operation.overloadpacket.__name__.strip("_")
        group = next(dist.ProcessGroup.unbox(a) for a in args if isinstance(a, torch.ScriptObject))
        if group.group_desc == "gloo":
            assert all(tensor.is_cpu for tensor in tensors), f"{name} of a GPU's tensor over gloo"
            self.host_collectives.append((name, max(tensor.nbytes for tensor in tensors)))
        else:
            assert all(tensor.is_meta for tensor in tensors), f"{name} of a host's tensor over NCCL"
            if group.size() > 1:
                self.sent[name] += max(tensor.nbytes for tensor in tensors)
        work = FakeWork().boxed()
        return work if len(operation._schema.returns) == 1 else (args[0], work)

    def _allocate(self, tensors: list[Tensor]) -> None:
        for storage in (t.untyped_storage() for t in tensors if not t._is_zerotensor()):
            if storage._cdata not in self._live:
                self._live.add(storage._cdata)
                self.allocated += storage.nbytes()
                weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        self.peak = max(self.peak, self.allocated)

    def _free(self, key: int, size: int) -> None:
        self._live.remove(key)
        self.allocated -= size

    def _time(self, name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if name in _MATRIX_PRODUCTS:
            left, right = args[_MATRIX_PRODUCTS[name] :][:2]
            flops = 2 * left.numel() * right.shape[-1]
            self.flops += flops
            moving = _bytes([left, right, *outputs]) / _MEMORY
            self.seconds["products"] += max(flops / _PRODUCTS, moving, _LAUNCH)
        elif name == "_fused_adamw_":  # it reads and writes the weights, gradients and two moments
            self.seconds["optimizer"] += 8 * _bytes(args[0]) / _MEMORY
        elif name in ("embedding", "index_select", "gather", "copy_"):
            self.seconds["other"] += max(2 * _bytes(outputs) / _MEMORY, _LAUNCH)
        elif name in ("zero_", "fill_", "_efficientzerotensor") or name.startswith("new_"):
            written = [tensor for tensor in outputs if not tensor._is_zerotensor()]
            self.seconds["other"] += max(_bytes(written) / _MEMORY, _LAUNCH)
        elif moved := _bytes(inputs + outputs):
            self.seconds["other"] += max(moved / _MEMORY, _LAUNCH)
