"""Show the weights of a checkpoint that bitsandbytes has quantised as if they were dense.

Beside a layer's `weight`, which holds the codes, a 4-bit file has `weight.absmax` and more under
that prefix, and an 8-bit file has `SCB`. A weight is dequantised, in float32, when it is read.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_mm.engine.quantization import bitsandbytes
from nemo_mm.errors import WeightsError, first_line

_BESIDE = ("absmax", "quant_", "nested_")
_STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")


@dataclass(frozen=True)
class _FourBits:
    """This is NF4 or FP4, whose scales may be quantised in their turn."""

    title: str
    codes: Any
    state: dict[str, Any]
    shape: list[int]

    def __getitem__(self, slices: Any) -> Tensor:
        functional, codes = bitsandbytes(), self.codes[...]
        try:
            stored = {name: tensor[...] for name, tensor in self.state.items()}
            state = functional.QuantState.from_dict(stored, codes.device)
            count = state.shape.numel()
            # The kernel checks no sizes, and would read past the end of what is too short.
            if 2 * codes.nbytes < count or state.absmax.numel() * state.blocksize < count:
                raise ValueError(f"its codes or scales are too few for the shape {self.shape}")
            state.dtype = torch.float32
            packed = codes.view(torch.uint8).view(-1, 1)[: (count + 1) // 2]
            return functional.dequantize_4bit(packed, state)[slices]
        except (KeyError, ValueError, AssertionError, RuntimeError) as error:
            raise _damaged(self.title, first_line(error)) from error


@dataclass(frozen=True)
class _EightBits:
    codes: Any
    largest: Any
    """Each row's largest magnitude, which the code 127 stands for."""
    shape: list[int]

    def __getitem__(self, slices: Any) -> Tensor:
        return (self.codes[...] * (self.largest[...].float() / 127)[:, None])[slices]


def show_as_dense(tensors: dict[str, Any], origin: str) -> set[str]:
    """Replace each quantised weight's tensors by one, and return the names of those weights."""
    beside: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer, is_beside, ending = name.partition(".weight.")
        if is_beside and f"{layer}.weight" in tensors and ending.startswith(_BESIDE):
            beside[f"{layer}.weight"][ending] = tensor
    names = set()
    for name, state in beside.items():
        title = f"{name} in {origin}"
        tensors[name] = _FourBits(title, tensors[name], state, _shape(state, title))
        for ending in state:
            del tensors[f"{name}.{ending}"]
        names.add(name)
    for layer in [name.removesuffix(".SCB") for name in tensors if name.endswith(".SCB")]:
        name = f"{layer}.weight"
        tensors[name] = _eight_bits(tensors, layer, f"{name} in {origin}")
        names.add(name)
    return names


def _shape(state: dict[str, Any], title: str) -> list[int]:
    packed = next((state[name] for name in _STATES if name in state), None)
    if packed is None:
        raise _damaged(title, "it has no quant_state of bitsandbytes")
    try:
        return list(json.loads(packed[...].numpy().tobytes())["shape"])
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(title, first_line(error)) from error


def _eight_bits(tensors: dict[str, Any], layer: str, title: str) -> _EightBits:
    codes, largest = tensors.get(f"{layer}.weight"), tensors.pop(f"{layer}.SCB")
    order = tensors.pop(f"{layer}.weight_format", None)
    if codes is None or list(largest.shape) != list(codes.shape[:1]):
        raise _damaged(title, "its SCB does not have one scale for each row")
    if order is not None and order[...].any():
        raise _damaged(title, "its weight_format is an old GPU's tiling, not rows")
    return _EightBits(codes, largest, list(codes.shape))


def _damaged(title: str, cause: str) -> WeightsError:
    return WeightsError(
        f"Cannot read the quantised weight {title}: {cause}. Fetch the model again, or use its "
        "16-bit weights."
    )
