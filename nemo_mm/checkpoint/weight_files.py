"""Read slices of safetensors files and of pickles that hold only tensors, and write the former."""

import pickle
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nemo_mm.checkpoint.bitsandbytes_files import show_as_dense
from nemo_mm.engine.shards import Shape
from nemo_mm.errors import WeightsError, first_line
from nemo_mm.models.weight_map import RowMapping

Slices = tuple[slice, ...]


@dataclass(frozen=True)
class _InFile:
    """This tensor is memory-mapped anew for each use.

    In one lasting map, every page that was read would count as this process's memory, and so the
    model would count twice.
    """

    path: Path
    name: str
    shape: list[int]

    def __getitem__(self, slices: Any) -> Tensor:
        return safe_open(self.path, "pt").get_slice(self.name)[slices]


class WeightFiles:
    def __init__(self, paths: list[Path], origin: str) -> None:
        self.origin = origin
        self.tensors: dict[str, Any] = {}
        """By name, what has a tensor's `shape`, and reads a slice of it when it is indexed."""
        for path in paths:
            try:
                self.tensors |= _open(path)
            except (
                SafetensorError,
                OSError,
                RuntimeError,
                EOFError,
                AttributeError,
                pickle.UnpicklingError,
            ) as error:
                raise WeightsError(
                    f"{path} is cut short, or holds more than tensors ({first_line(error)}). Fetch "
                    "it again."
                ) from error
        self.quantized = show_as_dense(self.tensors, origin)
        """The names of the weights that the files hold as bitsandbytes' codes."""

    def find(self, *endings: str, without: str = "\0") -> str | None:
        """Return the shortest name with the first of these endings that any name has.

        Names are matched by their endings because prefixes vary with the model's class.
        """
        for ending in endings:
            matches = (name for name in self.tensors if f".{name}".endswith(f".{ending}"))
            if name := min(
                (name for name in matches if without not in name), key=len, default=None
            ):
                return name
        return None

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def names(self) -> list[str]:
        return list(self.tensors)

    def shape(self, name: str) -> Shape:
        if name not in self.tensors:
            raise WeightsError(f"The weight {name} is missing from {self.origin}.")
        return tuple(self.tensors[name].shape)

    def read(self, name: str, slices: Slices = ()) -> Tensor:
        self.shape(name)
        return self.tensors[name][slices or ...]

    def gather(self, mappings: list[RowMapping], shape: Shape, slices: Slices) -> Tensor:
        """Assemble a slice of one of our tensors, reading only that slice's rows and columns."""
        wanted, *others = slices
        pieces, whole = {}, cache(self.read)  # mapped, so that nothing is read yet
        for mapping in mappings:
            rows = sum(other.rows for other in mappings if other.name == mapping.name)
            check_shape(mapping.name, self.shape(mapping.name), (rows, *shape[1:]), self.origin)
            first = max(wanted.start, mapping.our_start)
            last = min(wanted.stop, mapping.our_start + mapping.rows)
            if first < last:
                shift = mapping.their_start - mapping.our_start
                pieces[first] = whole(mapping.name)[first + shift : last + shift, *others]
        return torch.cat([pieces[first] for first in sorted(pieces)])


def check_shape(name: str, actual: Shape, expected: Shape, origin: str) -> None:
    if actual != expected:
        raise WeightsError(
            f"In {origin}, the weight {name} has the shape {actual}, not {expected}."
        )


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file with the mode of any new file. The library would give it 0600."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)


def _open(path: Path) -> dict[str, Any]:
    """Return the file's tensors by name, to be read lazily."""
    if path.suffix != ".safetensors":
        stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        stored = stored.get("state_dict", stored)
        return {name: value for name, value in stored.items() if isinstance(value, Tensor)}
    file = safe_open(path, "pt")
    names = file.keys()
    return {name: _InFile(path, name, file.get_slice(name).get_shape()) for name in names}
