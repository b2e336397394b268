"""Turn a weight's rows into 4- or 8-bit codes and their scales, and back.

A scale belongs to a block of the whole weight's row, wherever the tensor ranks cut that row. So a
rank that holds only some `columns` gets the very values that one process would.
"""

import logging
import math
import sys
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_mm.errors import ConfigError, first_line
from nemo_mm.utils.patching import Patches

GET_BITSANDBYTES = "Install the `bitsandbytes` extra: pip install 'nemo-mm[bitsandbytes]'"
NF4_BLOCK = 64  # bitsandbytes' default, and so that of transformers and of published checkpoints
_VALUES_AT_ONCE = 1 << 20  # quantising makes several float32 copies of what it is given
_IMPORTING = threading.Lock()  # weights are quantised in threads


class Quantized(NamedTuple):
    """Both tensors have the weight's leading axes, and differ from it in the last."""

    codes: Tensor
    scales: Tensor


class _Grain(NamedTuple):
    """A stored tensor has this many `elements` for each run of this many `columns` of a weight."""

    columns: int
    elements: int

    def touching(self, columns: slice) -> slice:
        """Return the elements of all runs that have any of these columns."""
        return slice(columns.start // self.columns * self.elements, self.beginning_in(columns).stop)

    def beginning_in(self, columns: slice) -> slice:
        """Return the elements of the runs whose first column is among these."""
        first, last = (-(-bound // self.columns) for bound in (columns.start, columns.stop))
        return slice(first * self.elements, last * self.elements)


@dataclass(frozen=True)
class Quantizer(ABC):
    """It serves the weights whose whole rows have `width` values."""

    width: int

    @property
    @abstractmethod
    def _grains(self) -> tuple[_Grain, _Grain]:
        """Return the grain of the codes, and that of the scales."""

    @abstractmethod
    def _quantize_rows(self, values: Tensor, columns: slice) -> Quantized: ...

    @abstractmethod
    def dequantize(self, quantized: Quantized, columns: slice, dtype: torch.dtype) -> Tensor:
        """Return these columns' values [..., columns], from what is `kept` for them."""

    def needed(self, columns: slice) -> slice:
        """Return the weight's columns on which the codes of these depend: their whole blocks."""
        block = self._grains[1].columns
        blocks = _Grain(block, block).touching(columns)
        return slice(blocks.start, min(blocks.stop, self.width))

    def kept(self, columns: slice) -> list[slice]:
        """Return what a rank with these columns holds of each row's codes, and of its scales."""
        return [grain.touching(columns) for grain in self._grains]

    def saved(self, columns: slice) -> list[slice]:
        """Return the part of `kept` that no rank with earlier columns holds too."""
        return [grain.beginning_in(columns) for grain in self._grains]

    def row_bytes(self, columns: slice) -> int:
        codes, scales = (part.stop - part.start for part in self.kept(columns))
        return codes + 4 * scales

    def empty(self, rows: tuple[int, ...], columns: slice, device: torch.device) -> Quantized:
        codes, scales = (part.stop - part.start for part in self.kept(columns))
        return Quantized(
            torch.empty(*rows, codes, dtype=torch.uint8, device=device),
            torch.empty(*rows, scales, dtype=torch.float32, device=device),
        )

    def quantize(self, values: Tensor, columns: slice) -> Quantized:
        """Return what is `kept` for these columns. `values` has the `needed` ones."""
        chunks = values.flatten(0, -2).split(max(_VALUES_AT_ONCE // values.shape[-1], 1))
        parts = zip(*(self._quantize_rows(rows.float(), columns) for rows in chunks), strict=True)
        return Quantized(*(torch.cat(part).view(*values.shape[:-1], -1) for part in parts))


class _Nf4(Quantizer):
    """Each value becomes the nearest of 16 constants, times its block's largest magnitude."""

    @property
    def _grains(self) -> tuple[_Grain, _Grain]:
        return _Grain(NF4_BLOCK, NF4_BLOCK // 2), _Grain(NF4_BLOCK, 1)

    def _quantize_rows(self, values: Tensor, columns: slice) -> Quantized:
        # A row's last block is filled with zeros, so that no block reaches into the next row.
        padded = F.pad(values, (0, -values.shape[1] % NF4_BLOCK)).contiguous()
        codes, state = bitsandbytes().quantize_4bit(padded, blocksize=NF4_BLOCK, quant_type="nf4")
        return Quantized(codes.view(len(values), -1), state.absmax.view(len(values), -1))

    def dequantize(self, quantized: Quantized, columns: slice, dtype: torch.dtype) -> Tensor:
        codes, scales = quantized
        *rows, half = codes.shape
        shape = (math.prod(rows), 2 * half)
        values = _dequantize_4bit()(codes, scales, NF4_BLOCK, "nf4", shape, dtype)
        if (count := columns.stop - columns.start) < shape[1]:
            values = values.narrow(1, columns.start % NF4_BLOCK, count).contiguous()
        return values if len(rows) == 1 else values.view(*rows, count)


class _Int8(Quantizer):
    """These are the weights of bitsandbytes' `Linear8bitLt`, with one scale for each row.

    That layer also rounds its input, by what else is in the batch. Here the input stays as it is.
    """

    @property
    def _grains(self) -> tuple[_Grain, _Grain]:
        return _Grain(1, 1), _Grain(self.width, 1)

    def _quantize_rows(self, values: Tensor, columns: slice) -> Quantized:
        largest = values.abs().amax(1, keepdim=True)
        codes = (values[:, columns] * (127 / largest.clamp(min=1e-30))).round().to(torch.int8)
        return Quantized(codes.view(torch.uint8), largest / 127)

    def dequantize(self, quantized: Quantized, columns: slice, dtype: torch.dtype) -> Tensor:
        codes, scales = quantized
        values = torch.empty(codes.shape, dtype=dtype, device=codes.device)
        return torch.mul(codes.view(torch.int8), scales, out=values)


def quantizer_for(bits: int | None, width: int) -> Quantizer:
    return _Nf4(width) if bits == 4 else _Int8(width)


@cache
def bitsandbytes() -> Any:
    """Import and return `bitsandbytes.functional`."""
    with _IMPORTING, Patches() as patches:
        # On some CPUs the import would download a kernel from the hub and run it, or else warn of
        # its absence. We never call that kernel.
        if "kernels" in sys.modules:
            patches.callback(sys.modules.__setitem__, "kernels", sys.modules["kernels"])
        else:
            patches.callback(sys.modules.pop, "kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]
        patches.set(logging.getLogger("bitsandbytes.backends.cpu.ops"), "disabled", True)
        try:
            from bitsandbytes import functional
        except ImportError as error:
            raise ConfigError(
                f"4-bit weights need bitsandbytes ({first_line(error)}). {GET_BITSANDBYTES}"
            ) from error
    return functional


@cache
def _dequantize_4bit() -> Any:
    """Return the operator itself. The function around it would cost as much again in decoding."""
    bitsandbytes()
    return torch.ops.bitsandbytes.dequantize_4bit.default
