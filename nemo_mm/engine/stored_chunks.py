"""Write and read the chunks of a checkpoint's shard files, each with a checksum of its own.

A shard file is one output of `torch.save` after the other. A rank reads only the chunks that
overlap its slices, so a checksum of the whole file would make it read many times as much.
"""

import io
import os
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.distributed.checkpoint import filesystem, planner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from torch.utils.serialization import config

from nemo_mm.errors import DamagedError, reading_checkpoint
from nemo_mm.utils.files import checksum, new_checksum

Place = filesystem._StorageInfo
"""A chunk's file, offset and length. We add `checksum`, which other readers pass over."""


class _SummingStream:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum = file, new_checksum()
        self.error: OSError | None = None

    def write(self, data: bytes) -> None:
        self.checksum.update(data)
        try:
            self._file.write(data)
        except OSError as error:  # torch would replace it by a failed assertion
            self.error = error

    def flush(self) -> None:
        pass


class ChunkWriter(filesystem.FileSystemWriter):
    """This writes the same files as torch's writer, and notes the checksums in `.metadata`."""

    def write_data(
        self, plan: planner.SavePlan, planner: planner.SavePlanner
    ) -> Future[list[WriteResult]]:
        name, results = f"{plan.storage_data.prefix}0{filesystem.DEFAULT_SUFFIX}", []
        # Torch's own CRCs, which it never reads, take longer than the checksums that replace them.
        without_crcs = config.patch({"save.compute_crc32": False})  # type: ignore[attr-defined]
        with without_crcs, Path(self.path, name).open("wb") as file:
            for item in plan.items:
                place = _append(file, name, planner.resolve_data(item))
                results.append(WriteResult(item.index, place.length, place))
            file.flush()
            os.fsync(file.fileno())
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written


def _append(file: BinaryIO, name: str, values: Any) -> Place:
    values = values.detach().cpu()
    if values.untyped_storage().nbytes() != values.nbytes:  # torch saves all that a view is of
        values = values.clone()
    offset, stream = file.tell(), _SummingStream(file)
    torch.save(values, stream)  # type: ignore[arg-type]
    if stream.error:
        raise stream.error
    place = Place(name, offset, file.tell() - offset)
    vars(place)["checksum"] = stream.checksum.hexdigest()
    return place


def verified_bytes(folder: Path, place: Place) -> bytes:
    """Read a chunk. Raise `DamagedError` unless it is as it was written."""
    name = place.relative_path
    with reading_checkpoint(folder, name), (folder / name).open("rb") as file:
        file.seek(place.offset)
        data = file.read(place.length)
    with _parsing(folder, place):
        if "checksum" not in vars(place):
            _check_archive(data)
        elif checksum(data) != vars(place)["checksum"]:
            raise ValueError("the checksum differs")
    return data


def read_chunk(folder: Path, place: Place) -> Tensor:
    data = verified_bytes(folder, place)
    with _parsing(folder, place), warnings.catch_warnings(action="ignore"):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _check_archive(data: bytes) -> None:
    """Check an older chunk by the CRCs of its ZIP format, which torch writes but never reads."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            if member.CRC:  # torch can be told to leave it out
                archive.read(member)


@contextmanager
def _parsing(folder: Path, place: Place) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception:  # torch's own message would advise to run whatever code the file holds
        span = f"{place.offset:,} to {place.offset + place.length:,}"
        fault = f"{place.relative_path} is damaged within the bytes {span}"
        raise DamagedError(folder, fault) from None
