"""A frozen weight that is held as codes, and that any layer can use as if it were dense.

Each product dequantises it, and drops the values again. Autograd saves the tensor that it was
given, so the backward pass keeps only the codes too. Megatron's layers with their collectives, our
grouped experts and transformers' modules all run unchanged.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._mode_utils import no_dispatch

from nemo_mm.engine.quantization import Quantized, Quantizer, quantizer_for
from nemo_mm.engine.shards import Placement, Shape, Shard

_VIEWS = frozenset(
    getattr(torch.ops.aten, name)
    for name in ("t", "transpose", "permute", "select", "slice", "view", "expand", "detach")
)


class QuantizedShard(NamedTuple):
    """A slice of the whole weight `key`. Blocks lie along the last axis of `whole_shape`."""

    key: str
    whole_shape: Shape
    slices: tuple[slice, ...]
    data: Quantized
    """The codes and the scales, as views, so that writing to them fills the parameter."""


class _Storage(NamedTuple):
    """A parameter and all its views share this."""

    quantizer: Quantizer
    quantized: Quantized
    columns: slice
    """The columns of the whole weight that this rank holds."""
    is_transposed: bool
    """Whether the parameter is [inputs, outputs]. Its codes are [outputs, ...] even so."""

    def values(self, first: int, last: int, dtype: torch.dtype) -> tuple[Tensor, int]:
        """Dequantise at least this flat range. Return the values, and the place of the first."""
        quantized, columns = self.quantized, self.columns
        if self.is_transposed:
            return self.quantizer.dequantize(quantized, columns, dtype).T.contiguous(), 0
        size = math.prod(quantized.codes.shape[1:-1]) * (columns.stop - columns.start)
        start, stop = first // size, last // size + 1
        if stop - start < len(quantized.codes):  # such as one of many experts
            quantized = Quantized(*(tensor[start:stop] for tensor in quantized))
        return self.quantizer.dequantize(quantized, columns, dtype), start * size


class QuantizedWeight(Tensor):
    """It has the shape, the strides and the type of the dense weight, or of a view of that."""

    _storage: _Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def empty(
        cls, like: Tensor, placement: Placement, bits: int, is_transposed: bool, device: Any
    ) -> "QuantizedWeight":
        """Allocate the codes for a contiguous parameter that lies where `placement` says."""
        step = -1 if is_transposed else 1
        *rows, count = like.shape[::step]
        first = placement.row_ranges[0].offsets[::step][-1]
        columns = slice(first, first + count)
        quantizer = quantizer_for(bits, placement.whole_shape[::step][-1])
        quantized = quantizer.empty(tuple(rows), columns, device)
        return cls._shaped(like, _Storage(quantizer, quantized, columns, is_transposed))

    @classmethod
    def _shaped(cls, like: Tensor, storage: _Storage) -> "QuantizedWeight":
        weight = Tensor._make_wrapper_subclass(
            *(cls, like.shape, like.stride(), like.storage_offset()),
            dtype=like.dtype,
            device=storage.quantized.codes.device,
        )
        weight._storage = storage
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation.overloadpacket in _VIEWS:
            # Taking a view reads no values, so torch can work out its strides by itself.
            with no_dispatch(), torch.inference_mode(False):
                return cls._shaped(operation(*args, **kwargs), args[0]._storage)
        if operation._schema.is_mutable and isinstance(kwargs.get("out", args[0]), cls):
            raise RuntimeError(f"{operation} cannot change a quantised weight.")
        return operation(*map(_dense, args), **{name: _dense(x) for name, x in kwargs.items()})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({tuple(self.shape)}, {self.dtype}, {self.device})"

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(tensor.nbytes for tensor in self._storage.quantized)

    def t(self) -> Tensor:
        """Transpose, as Megatron's layers do for each product.

        Where autograd saves nothing, giving values at once spares decoding two dispatches.
        """
        return super().t() if torch.is_grad_enabled() else self.dequantize().t()

    def dequantize(self) -> Tensor:
        first, shape, strides = int(self.storage_offset()), self.shape, self.stride()
        last = first + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        values, start = self._storage.values(first, last, self.dtype)
        return values.as_strided(shape, strides, first - start)

    def quantized_shards(self, placement: Placement) -> Iterator[QuantizedShard]:
        """Cut the parameter into the slices of whole weights that it holds."""
        _, quantized, columns, is_transposed = self._storage
        if is_transposed:  # no such weight is split
            shape = placement.whole_shape[::-1]
            yield QuantizedShard(placement.key, shape, (slice(0, shape[0]), columns), quantized)
            return
        middle = [slice(0, size) for size in placement.whole_shape[1:-1]]
        for key, first_row, rows, offsets in placement.row_ranges:
            slices = (slice(offsets[0], offsets[0] + rows), *middle, columns)
            data = Quantized(*(tensor.narrow(0, first_row, rows) for tensor in quantized))
            yield QuantizedShard(key, placement.whole_shape, slices, data)

    def stored_shards(self, placement: Placement) -> Iterator[Shard]:
        """Yield what a checkpoint gets from this rank. A block that ranks share is saved once."""
        quantizer, _, columns, _ = self._storage
        whole, kept = quantizer.kept(slice(0, quantizer.width)), quantizer.kept(columns)
        for key, shape, slices, data in self.quantized_shards(placement):
            for at, saved in enumerate(quantizer.saved(columns)):
                if saved.start < saved.stop:
                    yield Shard(
                        stored_keys(key)[at],
                        (*shape[:-1], whole[at].stop),
                        (*(part.start for part in slices[:-1]), saved.start),
                        data[at][..., saved.start - kept[at].start :].contiguous(),
                    )


def _dense(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_dense, value))
    return value.dequantize() if isinstance(value, QuantizedWeight) else value


def stored_keys(key: str) -> list[str]:
    """Return the names of a quantised weight's codes and scales in a checkpoint."""
    return [f"{key}.{name}" for name in Quantized._fields]


def frozen_shards(parameter: Tensor, placement: Placement) -> list[Shard]:
    """Return the shards under which a checkpoint holds a frozen weight, quantised or not."""
    if isinstance(parameter, QuantizedWeight):
        return list(parameter.stored_shards(placement))
    return placement.shards(parameter)


@contextmanager
def deferred_matrices(is_deferred: bool) -> Iterator[None]:
    """Move each matrix to the `meta` device as soon as a module takes it as a parameter.

    Its place in the model tells later whether it gets memory for codes or for values.
    """

    def defer(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if not is_deferred or parameter.ndim < 2 or parameter.is_meta:
            return parameter
        deferred = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        vars(deferred).update(vars(parameter))  # Megatron's marks
        return deferred

    with register_module_parameter_registration_hook(defer):  # type: ignore[arg-type]
        yield
