"""Encode samples for storage. Runs of equal ids (media, untrained labels) become counts."""

import base64
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.sample import IGNORE_INDEX, Ids, MediaItem, PlaceholderSpan, Sample

STREAMS = ("tokens", "labels", "extras")
"""The ragged columns. A sample has one slice of each."""


def pack_runs(ids: Ids) -> NDArray[np.int32]:
    """Run-length encode ids. They are shifted to be positive; -n repeats the last id n times."""
    starts = np.flatnonzero(np.diff(ids, prepend=IGNORE_INDEX - 1))
    pairs = np.empty((len(starts), 2), np.int32)
    pairs[:, 0] = ids[starts] - IGNORE_INDEX + 1
    pairs[:, 1] = starts + 1 - np.append(starts[1:], len(ids))
    return pairs[pairs != 0]


def unpack_runs(codes: NDArray[np.int32]) -> Ids:
    is_count = codes < 0
    ids = np.where(is_count, np.roll(codes, 1), codes).astype(np.int64) + IGNORE_INDEX - 1
    return ids.repeat(np.where(is_count, -codes, 1))


def encode(sample: Sample) -> dict[str, NDArray[Any]]:
    extras = json.dumps(
        [sample.media, sample.placeholders, sample.answer_starts, sample.ratings],
        default=_bytes_as_json,
    )
    return {
        "tokens": pack_runs(sample.tokens),
        "labels": pack_runs(sample.labels),
        "extras": np.frombuffer(extras.encode(), np.uint8),
    }


def decode(tokens: NDArray[Any], labels: NDArray[Any], extras: NDArray[Any]) -> Sample:
    media, placeholders, answer_starts, ratings = json.loads(
        extras.tobytes(), object_hook=_json_as_bytes
    )
    return Sample(
        unpack_runs(tokens),
        unpack_runs(labels),
        [MediaItem.from_json(item) for item in media],
        [PlaceholderSpan(*item) for item in placeholders],
        tuple(answer_starts),
        ratings=ratings,
    )


def _bytes_as_json(value: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(value).decode()}


def _json_as_bytes(value: dict[str, str]) -> bytes:
    return base64.b64decode(value["base64"])
