"""Define the file of an index: a sequence of blocks, each with a checksum.

A block holds bytes, named arrays and notes. There is one for each chunk of records, whose bytes
are its samples. The last one sums up the others, and is followed by its own offset.
"""

import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_mm.utils.files import new_checksum

_HEAD = struct.Struct("<16sQQ")  # the checksum, and the sizes of the body and of its description
_OFFSET = struct.Struct("<Q")
HEAD_BYTES = _HEAD.size
_ALIGNMENT = 8

Stored = NDArray[np.uint8]


class Block(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    notes: dict[str, Any]
    start: int
    end: int


def pack_block(
    key: str, arrays: Mapping[str, NDArray[Any]], notes: Mapping[str, Any], samples: bytes = b""
) -> list[bytes]:
    """Return a block in pieces. Its samples begin `HEAD_BYTES` after its start."""
    body, places = [samples, bytes(-len(samples) % _ALIGNMENT)], {}
    for name, array in arrays.items():
        places[name] = (array.dtype.str, len(array), sum(map(len, body)))
        body += [array.tobytes(), bytes(-array.nbytes % _ALIGNMENT)]
    description = json.dumps([places, notes]).encode()
    description += b" " * (-len(description) % _ALIGNMENT)
    total = new_checksum(key.encode())
    sizes = (sum(map(len, body)), len(description))
    for piece in (_HEAD.pack(b"", *sizes)[16:], *body, description):
        total.update(piece)
    return [_HEAD.pack(total.digest(), *sizes), *body, description]


def pack_offset(offset: int) -> bytes:
    return _OFFSET.pack(offset)


def read_block(key: str, stored: Stored, start: int) -> Block | None:
    """Return the block at an offset, or None unless it is as it was written under this key."""
    if (body := start + HEAD_BYTES) > len(stored):
        return None
    expected, size, described = _HEAD.unpack_from(stored.data, start)
    if (end := body + size + described) > len(stored):
        return None
    total = new_checksum(key.encode())
    total.update(stored.data[start + len(expected) : end])
    if total.digest() != expected:
        return None
    places, notes = json.loads(stored[body + size : end].tobytes())
    arrays = {
        name: np.frombuffer(stored.data, kind, count, body + offset)
        for name, (kind, count, offset) in places.items()
    }
    return Block(arrays, notes, start, end)


def sound_blocks(key: str, stored: Stored) -> Iterator[Block]:
    """Yield the blocks from the start of a file, up to the first that is damaged."""
    start = 0
    while block := read_block(key, stored, start):
        yield block
        start = block.end


def read_summary(key: str, stored: Stored) -> Block | None:
    """Return the last block, without touching the others."""
    if (end := len(stored) - _OFFSET.size) < 0:
        return None
    block = read_block(key, stored, *_OFFSET.unpack_from(stored.data, end))
    return block if block and block.end == end and "built" in block.notes else None
