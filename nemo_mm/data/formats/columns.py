"""Find the column that plays each role in a record, and tidy its value."""

import ast
import json
import re
from typing import Any

from nemo_mm.data.formats.fields import Reading, column_name, is_empty
from nemo_mm.errors import DataError
from nemo_mm.utils.console import quoted

# A column's role -> the names that it usually has, the preferred one first.
USUAL_NAMES: dict[str, tuple[str, ...]] = {
    "messages": ("conversations", "messages", "conversation"),
    "prompt": ("instruction", "prompt", "question", "text"),
    "query": ("input",),
    "response": ("output", "response", "answer", "completion"),
    "history": ("history",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "images": ("image", "images"),
    "videos": ("video", "videos"),
    "audios": ("audio", "audios"),
    "thought": (),
    "choices": (),
    "kto_tag": (),
}
# These names also serve other ends, so they count only where a record needs the role filled.
RARE_NAMES = {
    "messages": ("texts", "contents", "dialogue", "dialog", "chat", "turns"),
    "prompt": ("query", "problem", "user", "human"),
    "response": ("solution", "assistant", "target", "caption"),
    "chosen": ("preferred_output", "chosen_messages", "chosen_response"),
    "rejected": ("non_preferred_output", "rejected_messages", "rejected_response"),
}
_ASKING = ("messages", "prompt", "query", "chosen")
_ANSWERS = ("response", "chosen", "rejected")
_LISTS = ("messages", "history", "images", "videos", "audios", "choices")
# Under other names, a text that looks like a message is still a text.
_MAY_BE_MESSAGES = (
    *("prompt", "completion", "chosen", "rejected"),
    *RARE_NAMES["chosen"],
    *RARE_NAMES["rejected"],
)


class RecordColumns:
    """Maps roles to a record's columns. A column counts as read only when a format takes it."""

    def __init__(self, reading: Reading, takes_pairs: bool) -> None:
        self._reading, self._record = reading, reading.record
        self.names: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        for role, usual in USUAL_NAMES.items():
            chosen = getattr(reading.dataset, role)
            self._pick(role, (column_name(chosen),) if chosen else usual)
        self._pick_rare(takes_pairs)

    def __contains__(self, role: str) -> bool:
        return role in self.names

    def peek(self, role: str) -> Any:
        return self._values.get(role)

    def take(self, role: str) -> Any:
        if role in self.names:
            self._record.take(self.names[role])
        return self._values.get(role)

    def name(self, role: str) -> str:
        """Return what to call a role's column in an error, even if the record lacks it."""
        return self.names.get(role) or getattr(self._reading.dataset, role) or USUAL_NAMES[role][0]

    def _pick(self, role: str, names: tuple[str, ...]) -> None:
        for name in names:
            if name in self._record and self._values.get(role) in (None, "", []):
                self.names[role] = name
                self._values[role] = _tidy(self._record.peek(name), role, name)

    def _fall_back(self, role: str, names: tuple[str, ...] = ()) -> None:
        if self._values.get(role) is not None or getattr(self._reading.dataset, role):
            return
        for name in names or RARE_NAMES[role]:
            if name in self.names.values() or not self._record.find(name):
                continue
            if role != "messages" or _holds_objects(_tidy(self._record.peek(name), role, name)):
                self._pick(role, (name,))
                return

    def _has(self, *roles: str) -> bool:
        return not all(is_empty(self._values.get(role)) for role in roles)

    def _pick_rare(self, takes_pairs: bool) -> None:
        dataset = self._reading.dataset
        wants_pair = takes_pairs or dataset.ranking
        if dataset.ranking is not False:
            if wants_pair or not self._has("messages", "response"):
                self._fall_back("chosen")
            # ms-swift's `rejected_response` stands beside a whole record, which SFT can use too.
            if wants_pair or self._has("chosen"):
                self._fall_back("rejected")
        if not self._has("messages", "prompt", "query"):
            self._fall_back("messages")
            self._pick_rare_prompt()
        if not self._has(*_ASKING, "response"):
            self._fall_back("prompt", ("caption",))
        is_document = self.names.get("prompt") in ("text", "caption")
        if "response" not in self and not is_document and not self._has("messages", "chosen"):
            self._fall_back("response")
        if not any(role in self for role in _ASKING):
            raise DataError(
                f"no known format has the fields {quoted(self._record.names(), 200)}; name the "
                "columns in model.data.prompt, model.data.response and model.data.images, or for "
                "chats in model.data.messages"
            )

    def _pick_rare_prompt(self) -> None:
        chosen, name = self.peek("chosen"), self._record.find("query", "problem")
        if not isinstance(chosen, str):
            self._fall_back("prompt")
        # Two texts are a pair without a prompt too, since they may both open with it.
        elif name and not chosen.startswith(str(self._record.peek(name))):
            self._fall_back("prompt", (name,))
            self._reading.stats.extra_fields[self._record.full_name(name)] = 1


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _tidy(value: Any, role: str, name: str) -> Any:
    if isinstance(value, float) and value != value:
        return None
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") and role != "tools":
        if role not in _LISTS and name not in _MAY_BE_MESSAGES:
            return value
        nested = parse_cell(value)
        items = nested if isinstance(nested, list) else [nested]
        spoken = bool(items) and all(
            isinstance(item, dict) and item.keys() & {"role", "from"} for item in items
        )
        if (role in _LISTS and isinstance(nested, list)) or (spoken and name in _MAY_BE_MESSAGES):
            return nested
    return value if isinstance(value, bool) and role not in _ANSWERS else as_text(value)


def as_text(value: Any) -> Any:
    """Spell out a number or a boolean, since answers such as 4 or true are often stored as such."""
    if isinstance(value, bool):
        return json.dumps(value)
    return str(value) if type(value) in (int, float) else value


def as_json(value: Any, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} cannot be written as JSON ({error})") from error


def as_flag(value: Any) -> bool | None:
    """Read a yes or a no, as JSON or a table holds it. Anything else gives None."""
    if isinstance(value, str):
        spellings = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
        return spellings.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def is_yes_or_no(answer: str) -> bool:
    """Return whether an answer opens with a yes or a no, of which a `label` may be the copy."""
    return bool(re.match(r"\W*(true|false|yes|no)\b", answer, re.IGNORECASE))


def parse_cell(cell: str) -> Any:
    """Parse a table's cell that holds a list or an object, as JSON or as Python prints it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
