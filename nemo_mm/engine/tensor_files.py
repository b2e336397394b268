"""Write and read shards in a folder of Megatron's `torch_dist` format.

We hand each rank's own shards straight to torch's writer. Megatron's save would first gather the
optimizer's state on every rank, and with torch's AdamW it cannot resume.
"""

import dataclasses
import io
import pickle
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from nemo_mm.engine.shards import Shape, Shard
from nemo_mm.engine.stored_chunks import ChunkWriter, read_chunk, verified_bytes
from nemo_mm.errors import DamagedError, WeightsError, first_line, reading_checkpoint
from nemo_mm.utils.files import write_json

_MEGATRON_HEADER = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def _chunk(shard: Shard) -> meta.ChunkStorageMetadata:
    return meta.ChunkStorageMetadata(torch.Size(shard.offsets), shard.data.shape)


def _slices(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, shards: Sequence[Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = {(shard.key, shard.offsets): shard for shard in shards}

    def create_local_plan(self) -> planner.SavePlan:
        items = [
            planner.WriteItem(
                index=meta.MetadataIndex(shard.key, shard.offsets),
                type=planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    _chunk(shard),
                    meta.TensorProperties(shard.data.dtype),
                    torch.Size(shard.whole_shape),
                ),
            )
            for shard in self._shards.values()
        ]
        return planner.SavePlan(items)

    def resolve_data(self, write_item: planner.WriteItem) -> Tensor:
        return self._shards[write_item.index.fqn, tuple(write_item.index.offset or ())].data


def write_shards(folder: Path, shards: Sequence[Shard], group: Any) -> None:
    """Write this rank's shards. All ranks of `group` call this, and all fail if one does."""
    writer = ChunkWriter(folder)
    try:
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(shards), process_group=group)
    except CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OSError(f"rank {rank} reports: {first_line(cause)}") from None
    if group.rank() == 0:  # what Megatron's own loader looks for
        write_json(folder / "metadata.json", _MEGATRON_HEADER)
        with (folder / "common.pt").open("wb") as file:
            torch.save({}, file)


class _Properties:
    """This keeps only the dtype, as older versions of torch cannot unpickle newer properties."""

    def __setstate__(self, state: Any) -> None:
        self.dtype = state["dtype"] if isinstance(state, dict) else state[0]


class _Opaque:
    """This stands in for an object that we have no use for. Making one runs nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _MetadataUnpickler(pickle.Unpickler):
    """The list of a checkpoint's contents is a pickle. Only plain records come out of it."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "TensorProperties":
            return _Properties
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        homes = {meta.__name__: meta, dcp.filesystem.__name__: dcp.filesystem}
        candidate = vars(homes[module]).get(name) if module in homes else None
        return (
            candidate
            if isinstance(candidate, type) and dataclasses.is_dataclass(candidate)
            else _Opaque
        )


class StoredTensors:
    """This reads a checkpoint's tensors. Each rank takes its slices, without a process group."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with reading_checkpoint(folder, ".metadata"):
            pickled = (folder / ".metadata").read_bytes()
        try:
            self._metadata = _MetadataUnpickler(io.BytesIO(pickled)).load()
            self._tensors = {
                key: entry
                for key, entry in self._metadata.state_dict_metadata.items()
                if isinstance(entry, meta.TensorStorageMetadata)
            }
            if any("/" in place.relative_path for place in self._metadata.storage_data.values()):
                raise ValueError("it names files outside its folder")
        except Exception as error:  # a damaged pickle raises almost anything
            raise DamagedError(folder, f".metadata is damaged ({first_line(error)})") from error
        self.shapes: dict[str, Shape] = {
            key: tuple(entry.size) for key, entry in self._tensors.items()
        }

    def fill(self, shards: Sequence[Shard]) -> None:
        """Copy the stored values into these shards, after checking their whole shapes."""
        for shard in shards:
            if (stored_shape := self.shapes.get(shard.key)) != shard.whole_shape:
                cause = (
                    "is missing"
                    if stored_shape is None
                    else f"has the shape {stored_shape}, not {shard.whole_shape}"
                )
                raise WeightsError(
                    f"In the checkpoint {self._folder}, the weight {shard.key} {cause}."
                )
        wanted = defaultdict(list)
        for shard in shards:
            stored = self._tensors[shard.key]
            for item in create_read_items_for_chunk_list(shard.key, stored, [_chunk(shard)]):
                target = shard.data.detach()[_slices(item.dest_offsets, item.lengths)]
                wanted[item.storage_index].append((target, item.storage_offsets))
        for index, targets in wanted.items():
            values = read_chunk(self._folder, self._metadata.storage_data[index])
            for target, offsets in targets:
                target.copy_(values[_slices(offsets, target.shape)])

    def verify(self, rank: int, ranks: int) -> None:
        """Check one of `ranks` equal shares of the stored bytes, whichever layout wrote them."""
        places = sorted(
            self._metadata.storage_data.values(), key=lambda at: (at.relative_path, at.offset)
        )
        total, position = sum(place.length for place in places), 0
        for place in places:
            if position * ranks // total == rank:
                verified_bytes(self._folder, place)
            position += place.length

    def names(self) -> list[str]:
        return list(self.shapes)

    def shape(self, key: str) -> Shape:
        return self.shapes[key]

    def read(self, key: str, slices: tuple[slice, ...] = ()) -> Tensor:
        shape = self.shapes[key]
        slices = slices or tuple(slice(0, size) for size in shape)
        sizes = [part.stop - part.start for part in slices]
        values = torch.empty(sizes, dtype=self._tensors[key].properties.dtype)
        self.fill([Shard(key, shape, tuple(part.start for part in slices), values)])
        return values
