"""Fill ms-swift's `<ref-object>` and `<bbox>` from a record's `objects`."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nemo_mm.data.conversation import Conversation, LeftOutError, Message
from nemo_mm.data.formats.columns import parse_cell
from nemo_mm.data.formats.fields import Reading
from nemo_mm.data.formats.messages import edit_text
from nemo_mm.data.media.processor import VisibleRegion
from nemo_mm.errors import DataError
from nemo_mm.utils.console import quoted

_NAME, _BOX = "<ref-object>", "<bbox>"
_TAG = re.compile(f"{_NAME}|{_BOX}")
_WRITTEN_BOX = re.compile(r"""(?:bbox|point)_2d["']:\s*\[\s*\d|<\|box_start\|>\W*\d|<points x""")
_FULL_SIZES = {"real": None, "norm1": 1, "norm_1": 1, "norm1000": 1000, "norm_1000": 1000}


def fill_objects(
    conversation: Conversation,
    reading: Reading,
    region_of: Callable[[Any], VisibleRegion],
    norm: str,
) -> None:
    """Write each name and box in the place of its tag. Without tags, `objects` stays unread."""
    if not (has_objects := reading.record.find("objects")) and norm != "pixels":
        return
    lists = [conversation.prompt, *conversation.branches, conversation.response]
    texts = [text for messages in lists for m in messages for text in (m.thought, m.content)]
    tags = [tag for text in texts for tag in _TAG.findall(text)] if has_objects else []
    if norm == "pixels" and any(map(_WRITTEN_BOX.search, texts)):
        _warn_if_resized(map(region_of, conversation.images), reading)
    if not tags:
        return
    names, boxes = _read_objects(reading, conversation.images, region_of, norm)
    for tag, given in ((_NAME, names), (_BOX, boxes)):
        if tags.count(tag) != len(given):
            raise DataError(
                f"the text holds {tags.count(tag)} {tag}, but 'objects' has {len(given)} for them"
            )
    values = {_NAME: iter(names), _BOX: iter(boxes)}
    for messages in lists:
        messages[:] = [_filled(message, values) for message in messages]


def _warn_if_resized(regions: Iterable[VisibleRegion], reading: Reading) -> None:
    if any(region.input_size != (region.width, region.height) for region in regions):
        reading.stats.warnings[
            "A text holds a box as numbers, and its image is resized. This model reads boxes in "
            "the pixels of the resized image. Unless they are, write <bbox> and list the boxes in "
            "'objects', so that they are rescaled."
        ] += 1


def _filled(message: Message, values: dict[str, Iterator[str]]) -> Message:
    def fill(text: str) -> str:
        return _TAG.sub(lambda tag: next(values[tag[0]]), text)

    return edit_text(message._replace(thought=fill(message.thought)), fill)


def _read_objects(
    reading: Reading, images: list[Any], region_of: Callable[[Any], VisibleRegion], norm: str
) -> tuple[list[str], list[str]]:
    objects = reading.take_extra(reading.record, "objects")
    objects = parse_cell(objects) if isinstance(objects, str) else objects
    if not isinstance(objects, dict):
        raise DataError("'objects' must be an object with the lists 'ref' and 'bbox'")
    fields = reading.open(objects, "objects")
    names, boxes = fields.take("ref") or [], fields.take("bbox") or []
    owners, box_type = fields.take("image_id"), fields.take("bbox_type") or "real"
    if not isinstance(names, list) or not isinstance(boxes, list):
        raise DataError("'objects.ref' and 'objects.bbox' must be lists")
    if str(box_type) not in _FULL_SIZES:
        raise DataError(
            f"'objects.bbox_type' must be real, norm1 or norm1000, not {quoted(box_type)}"
        )
    owners = owners or [0] * len(boxes)
    is_valid = isinstance(owners, list) and len(owners) == len(boxes)
    if not is_valid or not all(type(at) is int and 0 <= at < len(images) for at in owners):
        raise DataError("each box needs an image; 'objects.image_id' counts the images from 0")
    regions = {at: region_of(images[at]) for at in set(owners)}
    placed = [
        _place(box, _FULL_SIZES[box_type], regions[at], norm)
        for box, at in zip(boxes, owners, strict=True)
    ]
    return list(map(str, names)), placed


def _place(box: Any, full_size: int | None, region: VisibleRegion, norm: str) -> str:
    """Write a box or a point as it lies in the tower's input, after resizing, padding or a crop."""
    is_numbers = isinstance(box, list) and all(type(value) in (int, float) for value in box)
    if not is_numbers or len(box) not in (2, 4) or not all(map(math.isfinite, box)):
        raise DataError(f"a box must be [x1, y1, x2, y2], and a point [x, y], not {quoted(box)}")
    if len(box) == 4 and (box[2] < box[0] or box[3] < box[1]):
        raise DataError(f"the box {box} ends before it starts; it must be [x1, y1, x2, y2]")
    shares = []
    for at, value in enumerate(box):
        axis = at % 2
        pixel = value * (region.width, region.height)[axis] / full_size if full_size else value
        low, high = region.box[axis], region.box[axis + 2]
        shares.append((pixel - low) / (high - low))
    if max(shares[:2]) > 1 or min(shares[-2:]) < 0:
        raise LeftOutError(
            f"the box {box} lies outside what the model sees of the image; "
            "model.data.image_aspect_ratio=pad crops nothing"
        )
    shares = [min(max(share, 0.0), 1.0) for share in shares]
    if norm == "norm1":
        return str([round(share, 3) for share in shares])
    sizes = region.input_size if norm == "pixels" else (1000, 1000)
    return str([round(share * sizes[at % 2]) for at, share in enumerate(shares)])
