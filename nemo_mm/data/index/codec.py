"""Encode samples for storage. Runs of equal ids (media, untrained labels) become counts."""

import io
import json
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.media.embedded import Embedded
from nemo_mm.data.sample import IGNORE_INDEX, Ids, MediaItem, PlaceholderSpan, Sample
from nemo_mm.data.sources.base import DataShard
from nemo_mm.utils.files import checksum, new_checksum

_SIZES = struct.Struct("<4I")  # in bytes: tokens, labels, the other fields, and media's addresses


class Encoded(NamedTuple):
    """Holds a sample whose embedded media are not yet looked up in their file."""

    fields: tuple[bytes, bytes, bytes]
    media: list[bytes]


def pack_runs(ids: Ids) -> NDArray[np.int32]:
    """Run-length encode ids. They are shifted to be positive; -n repeats the last id n times."""
    # NumPy's `diff`, `append` and `roll` would take longer than all else on a short sample.
    is_edge = np.ones(len(ids) + 1, bool)
    is_edge[1:-1] = ids[1:] != ids[:-1]
    (edges,) = is_edge.nonzero()
    pairs = np.empty((len(edges) - 1, 2), np.int32)
    pairs[:, 0] = ids[edges[:-1]] + (1 - IGNORE_INDEX)
    pairs[:, 1] = edges[:-1] + 1 - edges[1:]
    return pairs[pairs != 0]


def unpack_runs(codes: NDArray[np.int32]) -> Ids:
    (counts,) = (codes < 0).nonzero()
    ids = codes.astype(np.int64) + (IGNORE_INDEX - 1)
    ids[counts] = ids[counts - 1]
    return ids.repeat(np.maximum(-codes, 1))


def encode(sample: Sample) -> Encoded:
    media: dict[bytes, int] = {}
    record = [sample.record] if sample.record else []
    others = json.dumps(
        [sample.media, sample.placeholders, sample.answer_starts, sample.ratings, *record],
        default=lambda content: {"embedded": media.setdefault(content, len(media))},
    )
    tokens, labels = (pack_runs(ids).tobytes() for ids in (sample.tokens, sample.labels))
    return Encoded((tokens, labels, others.encode()), list(media))


def finish(encoded: Encoded, shard: DataShard, place: Any) -> bytes:
    """Return a sample as it is stored. Media that have no address in the shard follow it, raw."""
    entries: list[object] = []
    copies = []
    for content in encoded.media:
        if shard.container and (address := shard.container.find(place, content)) is not None:
            entries.append([checksum(content), address])
        else:
            entries.append(len(content))
            copies.append(content)
    fields = [*encoded.fields, json.dumps(entries).encode()]
    return b"".join([_SIZES.pack(*map(len, fields)), *fields, *copies])


def sample_checksum(stored: bytes) -> int:
    return new_checksum(stored).intdigest() >> 64


def decode(stored: bytes, shard: DataShard) -> Sample:
    file = io.BytesIO(stored)
    tokens, labels, others, entries = map(file.read, _SIZES.unpack(file.read(_SIZES.size)))
    embedded = [
        file.read(entry) if isinstance(entry, int) else _reference(shard, *entry)
        for entry in json.loads(entries)
    ]
    media, placeholders, answer_starts, ratings, *record = json.loads(
        others, object_hook=lambda value: embedded[value["embedded"]]
    )
    return Sample(
        unpack_runs(np.frombuffer(tokens, np.int32)),
        unpack_runs(np.frombuffer(labels, np.int32)),
        [MediaItem.from_json(item) for item in media],
        [PlaceholderSpan(*item) for item in placeholders],
        tuple(answer_starts),
        ratings=ratings,
        record="".join(record),
    )


def _reference(shard: DataShard, digest: str, address: Any) -> Embedded:
    assert shard.container is not None
    return Embedded(digest, address, shard.container, shard.name)
