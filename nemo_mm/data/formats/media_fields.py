"""Collect a record's images, videos and audio clips from its columns and its content parts."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from nemo_mm.data.conversation import PLACEHOLDERS, Excerpt
from nemo_mm.data.formats.columns import RecordColumns, parse_cell
from nemo_mm.data.formats.fields import Fields, Reading, is_empty
from nemo_mm.errors import DataError
from nemo_mm.utils.console import quoted

_SUFFIXES = {
    "image": "jpg jpeg png webp gif bmp tif tiff heic heif avif jfif ppm pgm",
    "video": "mp4 mkv webm avi mov m4v mpg mpeg flv wmv ogv 3gp",
    "audio": "wav mp3 flac ogg oga opus m4a aac wma aiff",
}
_KIND_OF_SUFFIX = {suffix: kind for kind, listed in _SUFFIXES.items() for suffix in listed.split()}
# HEIC and AVIF images begin as an MP4 does, and differ in the brand.
_MARKS = {
    "audio": re.compile(rb"RIFF....WAVE|ID3|fLaC|OggS|....ftypM4A", re.DOTALL),
    "video": re.compile(
        rb"RIFF....AVI |\x1a\x45\xdf\xa3|....ftyp(iso|mp4|avc|qt|M4V|3g)", re.DOTALL
    ),
}
_LONGEST_NAME = 4096
OTHER_MEDIA_COLUMN = re.compile(
    r"(file_?names?|jpe?g|png|"
    r"(images?|imgs?|photos?|pictures?|videos?|audios?)(_?(paths?|files?|file_?names?|names?))?)"
)
NUMBERED_IMAGE = re.compile(r"image[_ ]?(\d{1,2})")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:\.\d+)?)")

TimeRange = tuple[Any, Any]


class Slot(NamedTuple):
    """Stands for a media item in a message."""

    kind: str
    reference: Any = None
    """None if the item is in the record's own column."""
    times: TimeRange | None = None
    part: Fields | None = None


def kind_of(value: Any) -> str | None:
    """Return the kind of media that a value looks like, going by a file's suffix or start."""
    if isinstance(value, list):
        return kind_of(value[0]) if value else None
    if isinstance(value, dict) and "bytes" in value:  # as the `datasets` library stores media
        return kind_of(value.get("path")) or kind_of(value["bytes"])
    if isinstance(value, bytes):
        return _kind_of_content(value) if value else None
    if not isinstance(value, str):
        return None
    if value.startswith(("data:image/", "data:video/", "data:audio/")):
        return value[5:10]
    if len(value) > _LONGEST_NAME or "\n" in value:
        return None
    stem, _, suffix = value.partition("?")[0].rpartition(".")
    return _KIND_OF_SUFFIX.get(suffix.strip().lower()) if stem else None


def _kind_of_content(content: bytes) -> str:
    return next((kind for kind, mark in _MARKS.items() if mark.match(content)), "image")


def media_list(value: Any, path: str, reading: Reading) -> list[Any]:
    """Return the references in a field that holds one or several, without the empty ones."""
    items = (_unwrap(item, path, reading) for item in _as_list(value))
    return [item for item in items if item is not None and item != ""]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _unwrap(item: Any, path: str, reading: Reading) -> Any:
    if not isinstance(item, dict) or not item.keys() & {"bytes", "path", "url"}:
        return item
    fields = reading.open(item, path)
    data, name = fields.take("bytes"), fields.take("path", "url")
    return data or name


def collect(slots: Sequence[Slot], columns: RecordColumns, reading: Reading) -> dict[str, Any]:
    """Return a conversation's `images`, `videos` and `audios`, in the order of their use."""
    media = {}
    for kind in PLACEHOLDERS:
        role, own = f"{kind}s", [slot for slot in slots if slot.kind == kind]
        if own and all(slot.reference is not None for slot in own):
            items = [slot.reference for slot in own]
        elif role in columns:
            items = media_list(columns.take(role), columns.name(role), reading)
        else:
            items = []
        media[role] = items
    if not any(media.values()):
        media |= _from_other_columns(reading)
    return {role: _arranged(items, role[:-1], slots, reading) for role, items in media.items()}


def _from_other_columns(reading: Reading) -> dict[str, list[Any]]:
    """Look for a record's only media under names such as `file_name` and `image_path`."""
    record, media = reading.record, dict[str, list[Any]]()
    for name in filter(OTHER_MEDIA_COLUMN.fullmatch, record.names()):
        value = record.peek(name)
        if isinstance(value, str) and value.startswith("["):
            value = parse_cell(value)
        if not (kind := kind_of(value)):
            continue
        role = f"{name[:5] if name[:5] in PLACEHOLDERS else kind}s"
        if role not in media and not getattr(reading.dataset, role):
            reading.take_extra(record, name)
            media[role] = media_list(value, name, reading)
    return media


def _arranged(items: list[Any], kind: str, slots: Sequence[Slot], reading: Reading) -> list[Any]:
    """Deal a column's items to the parts that name none, and cut them to their parts' times."""
    own = [slot for slot in slots if slot.kind == kind]
    if waiting := [slot for slot in own if slot.reference is None]:
        items = _by_index(items, waiting, reading)
        if len(waiting) < len(own):
            rest = iter(items)
            dealt = [next(rest, None) if slot.reference is None else slot.reference for slot in own]
            items = [item for item in (*dealt, *rest) if item is not None]
    if not any(slot.times for slot in own):
        return items
    if len(own) == 1 < len(items):  # these can only be the frames of one video
        items = [items]
    return [excerpt(item, slot.times) for item, slot in zip(items, own, strict=False)]


def _by_index(items: list[Any], slots: list[Slot], reading: Reading) -> list[Any]:
    """Order the items by their parts' `index`, if those number all of them from 0 or from 1."""
    parts = [slot.part for slot in slots if slot.part and type(slot.part.peek("index")) is int]
    indices = [part.peek("index") for part in parts]
    first = min(indices, default=-1)
    covers_all = first in (0, 1) and set(indices) == set(range(first, first + len(items)))
    if len(parts) < len(slots) or not covers_all:
        return items
    is_in_order = indices == sorted(set(indices))
    for part in parts:
        _ = part.take("index") if is_in_order else reading.take_extra(part, "index")
    return [items[index - first] for index in indices]


def take_time_range(
    fields: Fields, kind: str, reading: Reading, in_part: bool = False
) -> TimeRange | None:
    """Take the start and the end of a video or an audio clip.

    As a record's columns, `start` and `end` are often what is to be learnt, and so cut nothing.
    """
    if kind == "image":
        return None
    times = []
    for edge in ("start", "end"):
        name = fields.find(f"{kind}_{edge}", *((edge, f"{edge}_time") if in_part else ()))
        times.append(reading.take_extra(fields, name) if name else None)
    return None if times == [None, None] else (times[0], times[1])


def cut_to_columns(items: list[Any], kind: str, reading: Reading) -> list[Any]:
    """Apply the columns `video_start` and `video_end`, which hold a time or one for each item."""
    if not items or any(isinstance(item, Excerpt) for item in items):
        return items
    if (times := take_time_range(reading.record, kind, reading)) is None:
        return items
    starts, ends = (edge if isinstance(edge, list) else [edge] * len(items) for edge in times)
    if not len(starts) == len(ends) == len(items):
        raise DataError(f"'{kind}_start' and '{kind}_end' must hold one time for each {kind}")
    return [
        excerpt(item, (start, end)) for item, start, end in zip(items, starts, ends, strict=True)
    ]


def excerpt(item: Any, times: TimeRange | None) -> Any:
    if times is None:
        return item
    start, end = (None if is_empty(time) else _seconds(time) for time in times)
    return Excerpt(item, start or 0.0, end) if start or end is not None else item


def _seconds(time: Any) -> float:
    text = str(time).strip().removesuffix("s").replace(",", ".")
    if clock := _CLOCK.fullmatch(text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise DataError(f"a start or an end must be seconds or MM:SS, not {quoted(time)}")
    return seconds
