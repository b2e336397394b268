"""Bring a conversation's placeholders and its media into agreement."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from nemo_mm.data.conversation import PLACEHOLDERS, Conversation, Message
from nemo_mm.data.formats.fields import Reading
from nemo_mm.data.formats.media_fields import NUMBERED_IMAGE, kind_of, media_list
from nemo_mm.data.formats.messages import edit_text
from nemo_mm.errors import DataError
from nemo_mm.utils.console import counted

_IMAGE, _VIDEO = PLACEHOLDERS["image"], PLACEHOLDERS["video"]
_HTML_TAG = re.compile(
    r"""<img\b[^<>]*?\ssrc\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s<>]+))[^<>]*>""", re.I
)
_TAG_PAIR = re.compile(r"<(img|image|video|audio)>([^<>\n]{1,1024})</\1>")
_NUMBERED_TAG = re.compile(f"<{NUMBERED_IMAGE.pattern}>")


def _questions(conversation: Conversation) -> list[Message]:
    """Return the messages in which placeholders count. In a plain text, that is the text."""
    return (conversation.prompt or conversation.response)[::2]


def _edit_questions(conversation: Conversation, edit: Callable[[str], str]) -> None:
    messages = conversation.prompt or conversation.response
    messages[::2] = [edit_text(message, edit) for message in messages[::2]]


def _count(conversation: Conversation, placeholder: str) -> int:
    return sum(message.content.count(placeholder) for message in _questions(conversation))


def take_html_tags(conversation: Conversation) -> list[str]:
    """Replace SteerLM's `<img src>` tags by placeholders, and return the files' base names."""
    names = []

    def take(tag: re.Match[str]) -> str:
        source = tag[1] or tag[2] or (tag[3] or "").removesuffix("/")
        names.append(source.replace("\\", "/").rpartition("/")[2])
        return _IMAGE

    _edit_questions(conversation, lambda text: _HTML_TAG.sub(take, text))
    return names


def take_tag_pairs(conversation: Conversation, reading: Reading) -> None:
    """Read Qwen-VL's `<img>a.jpg</img>`, and its kin for videos and audio."""
    if not conversation.prompt or not _count(conversation, "</"):
        return
    given = {kind for kind, _ in conversation.media()}

    def take(tag: re.Match[str]) -> str:
        kind, name = tag[1].replace("img", "image"), tag[2].strip()
        if kind in given or not kind_of(name):
            return tag[0]
        getattr(conversation, f"{kind}s").append(name)
        reading.stats.corrections[f"<{tag[1]}>FILE</{tag[1]}> names a file"] += 1
        return PLACEHOLDERS[kind]

    _edit_questions(conversation, lambda text: _TAG_PAIR.sub(take, text))


def take_numbered_images(conversation: Conversation, reading: Reading) -> None:
    """Read the columns `image_1`, `image_2` and so on, which MMMU mentions as `<image 1>`."""
    record, waiting = reading.record, dict[int, list[Any]]()
    for name in record.names():
        if (match := NUMBERED_IMAGE.fullmatch(name)) and kind_of(record.peek(name)):
            waiting[int(match[1])] = media_list(reading.take_extra(record, name), name, reading)
    if not waiting:
        return
    numbers = set(waiting)

    def take(tag: re.Match[str]) -> str:
        if (number := int(tag[1])) not in numbers:
            raise DataError(f"the text mentions {tag[0]}, but the record has no such image")
        conversation.images += (items := waiting.pop(number, []))
        return _IMAGE * len(items) or f"image {number}"  # it is shown where it is first mentioned

    _edit_questions(conversation, lambda text: _NUMBERED_TAG.sub(take, text))
    unmentioned = [item for number in sorted(waiting) for item in waiting[number]]
    if conversation.images and unmentioned:
        _prepend(conversation, _IMAGE, len(unmentioned))
    conversation.images[:0] = unmentioned


def match_placeholders(conversation: Conversation, repairs: Counter[str]) -> None:
    """Check that placeholders and media items agree in number.

    Placeholders count in questions only. Media without any get theirs at the start.
    """
    if conversation.videos:
        _mend_videos(conversation, repairs)
    for kind, placeholder in PLACEHOLDERS.items():
        given = len(getattr(conversation, f"{kind}s"))
        if not conversation.prompt and not given:
            continue  # a plain text may mention anything
        num_placeholders = _count(conversation, placeholder)
        if given and not num_placeholders:
            _prepend(conversation, placeholder, given)
            repairs[f"added a missing {placeholder}"] += given
        elif num_placeholders != given:
            raise DataError(
                f"the questions hold {counted(num_placeholders, f'{placeholder} placeholder')}, "
                f"but the record has {counted(given, kind)}"
            )


def _mend_videos(conversation: Conversation, repairs: Counter[str]) -> None:
    stands_in = not conversation.images and not _count(conversation, _VIDEO)
    places, videos = _count(conversation, _IMAGE if stands_in else _VIDEO), conversation.videos
    are_stills = all(kind_of(item) == "image" and not isinstance(item, list) for item in videos)
    if len(videos) > 1 and places <= 1 and are_stills:
        conversation.videos = [videos]
    if stands_in and places == len(conversation.videos):
        _edit_questions(conversation, lambda text: text.replace(_IMAGE, _VIDEO))
        repairs[f"read {_IMAGE} as {_VIDEO}"] += places


def _prepend(conversation: Conversation, placeholder: str, count: int) -> None:
    messages = conversation.prompt or conversation.response
    first, opening = messages[0], f"{placeholder}\n" * count
    parts = first.parts and (placeholder,) * count + first.parts
    messages[0] = first._replace(content=opening + first.content, parts=parts, results=())
