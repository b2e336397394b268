"""Judge the fields that nothing has read: harmless, worth a warning, or a reason to stop."""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from nemo_mm.data.conversation import PLACEHOLDERS, Conversation
from nemo_mm.data.formats.columns import as_flag, is_yes_or_no, parse_cell
from nemo_mm.data.formats.fields import Fields, Reading, column_name, is_empty
from nemo_mm.data.formats.media_fields import kind_of
from nemo_mm.data.formats.messages import ROLES
from nemo_mm.data.formats.questions import are_settings

Level = Literal["harmless", "warning", "stop"]

_HARMLESS = re.compile(
    r"u?u?id|idx|index|key|__key__|__url__|__index_level_\d+__|unnamed: \d+|\w+_ids?|"
    r"(data_|\w+_)?source|(\w+_)?dataset|subset|split|license|url|lang(uage)?|"
    r"category|task|topic|domain|subject|type|tags|model|meta(data)?|date|timestamp|created(_at)?|"
    r"(\w+_)?(width|height)|\w+_(ratings|min)|"
    r"exif|md5|sha(256|512)|"
    r"detail|format|media_type|signature|cache_control|parallel_tool_calls"
)
_HARMLESS_VALUES = (("mask", "User"), ("status", "success"))
_NEVER_MEDIA = re.compile(r"u?u?id|key|__key__|__url__")
_TRAINS_IF_TRUE = re.compile(r"(\w+_)?(loss|train|training|trainable|learn)(_\w+)?|weights?")
_TRAINS_IF_FALSE = re.compile(r"mask|masked|ignore|skip|exclude|no_loss")
_LOSS_WEIGHT = re.compile(r"(loss|sample|example)_(weights?|scale)")
_CHOICES = re.compile(r"choices|options|candidates")
_QUESTION_PART = re.compile(r"instruction|question|query|input|(option|choice)_?[a-j\d]")
_PASSAGE = re.compile(r"contexts?|passages?|paragraph|document|article|table")
# Under a harmless name of any other kind, a file's name says where a text has come from.
_MAY_NAME_MEDIA = re.compile(r"url|meta(data)?|(image|img|video|audio)_\w+")
_OPENING_PLACEHOLDERS = re.compile(rf"^(({'|'.join(PLACEHOLDERS.values())})\n)+")
_ONE_WORD = re.compile(r"[!-~]{1,100}")
_ADVICE = {
    r"(\w+_)?(reasoning|thinking|thoughts?|rationale|cot)(_\w+)?": "model.data.thought={}",
    r"(non_preferred|rejected)\w*": "model.objective=dpo",
    r"system(_\w+)?": "model.data.system={}",
    r"label": "model.objective=kto or model.data.kto_tag={}",
    r"answers?|response|output|solution|completion|caption": "model.data.response={}",
}
_PART_ADVICE = {
    "fps": "model.data.video_fps",
    "nframes": "model.data.num_frames",
    "max_frames": "model.data.video_maxlen",
    "max_pixels": "model.data.image_max_pixels",
    "min_pixels": "model.data.image_min_pixels",
}
_HOOK = "model.data.pre_tokenization_hook"
_SHORTEST_QUOTE = 20
_DEEPEST = 4


class UnreadField(NamedTuple):
    name: str
    """The field's path in a record, such as `messages.content.detail`."""
    level: Level
    cause: str
    """What it seems to be."""
    setting: str
    """The setting that would read it."""

    @property
    def key(self) -> str:
        return _key_of(self)

    @classmethod
    def of_key(cls, key: str) -> "UnreadField":
        return cls(*json.loads(key))


@lru_cache(maxsize=1024)
def _key_of(field: UnreadField) -> str:
    return json.dumps(field)


def judge_unread(
    reading: Reading, conversation: Conversation, format_name: str, may_stop: bool
) -> set[UnreadField]:
    """Judge a record's unread fields. One that a pattern in `ignore_fields` matches is harmless."""
    judge, judged = _Judge(conversation, format_name, reading.record), set()
    patterns = [column_name(name) for name in reading.dataset.ignore_fields or () if "*" in name]
    for name, value in reading.unread():
        level, cause, setting = judge.field(name, value)
        if any(fnmatchcase(name.lower(), pattern) for pattern in patterns):
            level, cause, setting = "harmless", "", ""
        level = "warning" if level == "stop" and not may_stop else level
        judged.add(UnreadField(name[:200], level, cause, setting.replace("{}", name[:200])))
    return judged


class _Judge:
    def __init__(self, conversation: Conversation, format_name: str, record: Fields) -> None:
        self._conversation, self._format, self._record = conversation, format_name, record

    def field(self, path: str, value: Any) -> tuple[Level, str, str]:
        name, is_nested = path.lower().rpartition(".")[2], "." in path
        is_verdict = name == "label" and value is False and self._format == "alpaca"
        if _changes_the_loss(name, value, is_nested) or (is_verdict and not self._is_yes_or_no):
            is_flag = as_flag(value) is False and not is_nested
            setting = "model.data.kto_tag={}" if is_flag else _HOOK
            setting = f"model.objective=kto or {setting}" if is_verdict else setting
            return "stop", "seems to say what is trained", setting
        if path.count(".") == 1 and name in ("loss", "train", "weight") and as_flag(value):
            # An answer's flag would have been read. Some tools give every message a weight of 1.
            level: Level = "warning" if name == "weight" else "stop"
            return level, "asks to train a question", "model.data.train_on_prompt=true"
        if _NEVER_MEDIA.fullmatch(name):
            return "harmless", "", ""
        if kind := next(filter(None, map(kind_of, _leaves(value))), None):
            return self._media(name, value, kind, is_nested)
        if _HARMLESS.fullmatch(name) or (name, value) in _HARMLESS_VALUES or self._is_copy(value):
            return "harmless", "", ""
        if is_nested:
            return "warning", "", _PART_ADVICE.get(name, _HOOK)
        if self._format == "alpaca" and _CHOICES.fullmatch(name) and not are_settings(value):
            return self._question_part(value, "model.data.choices={}")
        if self._format == "alpaca" and self._belongs_to_question(name, value):
            return self._question_part(value, "model.data.query={}")
        advice = (setting for names, setting in _ADVICE.items() if re.fullmatch(names, name))
        return (
            "warning",
            "",
            next(advice, "model.data.query={}" if self._format == "alpaca" else _HOOK),
        )

    def _media(self, name: str, value: Any, kind: str, is_nested: bool) -> tuple[Level, str, str]:
        is_column = not is_nested and kind_of(value) is not None
        setting = f"model.data.{kind}s={{}}" if is_column else _HOOK
        if self._is_copy(value):
            return "harmless", "", ""
        if len(self._conversation.response) == 2 and name.startswith("rejected"):
            return "stop", f"gives the rejected side another {kind}", _HOOK
        if not self._conversation.media():
            if _HARMLESS.fullmatch(name) and not _MAY_NAME_MEDIA.fullmatch(name):
                return "warning", "", setting
            return "stop", f"seems to hold the record's only {kind}", setting
        return ("harmless", "", "") if _HARMLESS.fullmatch(name) else ("warning", "", setting)

    def _belongs_to_question(self, name: str, value: Any) -> bool:
        if _PASSAGE.fullmatch(name):  # one word is only a passage's name
            return not isinstance(value, str | int) or not _ONE_WORD.fullmatch(str(value))
        if name in ("a", "b", "c", "d"):
            return bool(self._record.find("a") and self._record.find("b"))
        return bool(_QUESTION_PART.fullmatch(name))

    def _question_part(self, value: Any, setting: str) -> tuple[Level, str, str]:
        if isinstance(value, str) and value.startswith("["):
            value = parse_cell(value) or value
        questions = "\n".join(message.content for message in self._conversation.prompt)
        if all(str(leaf).strip() in questions for leaf in _leaves(value)):
            return "harmless", "", ""
        return "stop", "seems to be a part of the question", setting

    def _is_copy(self, value: Any) -> bool:
        """Return whether a value holds nothing but texts or media that the conversation has."""
        return all(self._holds(leaf) for leaf in _leaves(value))

    def _holds(self, leaf: Any) -> bool:
        if not isinstance(leaf, str):
            return any(leaf == item for _, item in self._conversation.media())
        text = leaf.strip()
        if text in ROLES or text in self._texts:
            return True
        return len(text) >= _SHORTEST_QUOTE and any(text in whole for whole in self._texts)

    @property
    def _is_yes_or_no(self) -> bool:
        return any(is_yes_or_no(answer.content) for answer in self._conversation.response)

    @cached_property
    def _texts(self) -> set[str]:
        conversation = self._conversation
        messages = (*conversation.prompt, *conversation.response)
        names = (item for _, item in conversation.media() if isinstance(item, str))
        texts = [text for message in messages for text in (message.content, message.thought)]
        if conversation.raw and not conversation.prompt:  # a caption follows its placeholders
            texts.append(_OPENING_PLACEHOLDERS.sub("", texts[0]))
        return {text.strip() for text in (conversation.system, *texts, *names)}


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, list | dict) and depth < _DEEPEST:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item, depth + 1)
    elif not is_empty(value):
        yield value


def _changes_the_loss(name: str, value: Any, is_nested: bool) -> bool:
    """Return whether a field looks like a flag or a weight that asks for another loss than ours."""
    if name == "label":
        return value is False and is_nested
    if name == "mask" and isinstance(value, str):  # NeMo's names the speakers that are not trained
        return any(ROLES.get(column_name(role)) == "assistant" for role in value.split(","))
    if _TRAINS_IF_FALSE.fullmatch(name):
        return value is True
    if not _TRAINS_IF_TRUE.fullmatch(name) and not _LOSS_WEIGHT.fullmatch(name):
        return False
    if is_nested and name.startswith("train_detail"):
        return True
    numbers = [number for leaf in _leaves(value) if (number := _number(leaf)) is not None]
    if _LOSS_WEIGHT.fullmatch(name) or (name.startswith("weight") and is_nested):
        return any(number != 1 for number in numbers)
    if name.startswith("weight"):  # a greater one is as likely to be in kilograms
        return any(0 <= number < 1 for number in numbers)
    return 0 in numbers


def _number(value: Any) -> float | None:
    try:
        return float(flag if (flag := as_flag(value)) is not None else value)
    except (TypeError, ValueError, OverflowError):
        return None
