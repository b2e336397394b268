"""Read stretches of a transformers model's weights. Each rank touches only its own share."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nemo_mm.engine.shards import Shape, Shard
from nemo_mm.errors import WeightsError, first_line
from nemo_mm.weights.names import Stripe


class WeightFiles:
    def __init__(self, paths: list[Path], origin: str) -> None:
        self.origin = origin
        self._tensors: dict[str, Any] = {}
        for path in paths:
            try:
                self._tensors |= _open(path)
            except (
                SafetensorError,
                OSError,
                RuntimeError,
                EOFError,
                pickle.UnpicklingError,
            ) as error:
                raise WeightsError(
                    f"{path} is cut short, or holds more than tensors ({first_line(error)}). Fetch "
                    "it again."
                ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def names(self) -> list[str]:
        return list(self._tensors)

    def shape(self, name: str) -> Shape:
        if name not in self._tensors:
            raise WeightsError(f"The weight {name} is missing from {self.origin}.")
        tensor = self._tensors[name]
        return tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> Tensor:
        self.shape(name)
        return self._tensors[name][slices or ...]

    def fill(self, shard: Shard, stripes: list[Stripe]) -> None:
        wanted, *others = shard.slices
        for stripe in stripes:
            rows = sum(other.rows for other in stripes if other.name == stripe.name)
            if (found := self.shape(stripe.name)) != (expected := (rows, *shard.whole_shape[1:])):
                raise WeightsError(
                    f"In {self.origin}, the weight {stripe.name} has the shape {found}, not "
                    f"{expected}."
                )
            first, last = (
                max(wanted.start, stripe.ours),
                min(wanted.stop, stripe.ours + stripe.rows),
            )
            if first < last:
                shift = stripe.theirs - stripe.ours
                values = self.read(stripe.name, (slice(first + shift, last + shift), *others))
                shard.data[first - wanted.start : last - wanted.start] = values


def _open(path: Path) -> dict[str, Any]:
    """Lazy tensors by name."""
    if path.suffix != ".safetensors":
        return dict(torch.load(path, "cpu", weights_only=True, mmap=True))
    file = safe_open(path, "pt")
    return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
