"""Tell a record's format from its content, repair what is harmless, and convert it."""

import ast
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from nemo_mm.config.data_schema import Columns, DatasetConfig
from nemo_mm.data.conversation import PLACEHOLDERS, Conversation, LeftOutError
from nemo_mm.data.formats import converters
from nemo_mm.data.formats.converters import Record
from nemo_mm.data.formats.messages import (
    RawMessage,
    as_text,
    read_turns,
    repair_order,
    take_img_tags,
)
from nemo_mm.errors import DataError

S = TypeVar("S", bound=Sequence[Any])

# A column's role -> the names that it usually has.
USUAL_NAMES = {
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
}
_LISTS = ("messages", "history", "images", "videos", "audios")
# Under other names, a text that looks like a message is still a text.
_MAY_BE_MESSAGES = ("prompt", "completion", "chosen", "rejected")
_SAME_NAMES: dict[str, Any] = {role: role for role in USUAL_NAMES}
_TIDY = Columns(
    **_SAME_NAMES,
    role_tag="role",
    content_tag="content",
    user_tag="user",
    assistant_tag="assistant",
    function_tag="function",
)
_TIDY_PAIR = replace(_TIDY, ranking=True)


def column_name(name: str) -> str:
    """Normalise a column's name: letter case and outer white space do not tell columns apart."""
    return name.strip().lower()


def to_conversation(
    record: Any, dataset: DatasetConfig, repairs: Counter[str]
) -> tuple[Conversation, str]:
    """Return the record's normal form, and the name of its format."""
    if not isinstance(record, dict):
        raise DataError(f"a record must be an object with named fields, not {record!r:.60}")
    if dataset.formatting in converters.CONVERTERS.registered:
        conversation = _call_registered(record, dataset)
        name = dataset.formatting
    else:
        conversation, name = _convert(*_pick_columns(record, dataset), dataset, repairs)
    if any(not answer.content.strip() for answer in conversation.response):
        raise LeftOutError("nothing to learn: empty answer")
    match_placeholders(conversation, repairs)
    return conversation, name


def _call_registered(record: Record, dataset: DatasetConfig) -> Conversation:
    try:
        conversation = converters.CONVERTERS[str(dataset.formatting)](record, dataset)
    except DataError:
        raise
    except Exception as error:  # a user's code, failing on this record
        raise DataError(f"the converter {dataset.formatting} raised {error!r}") from error
    if not isinstance(conversation, Conversation):
        raise DataError(f"the converter {dataset.formatting} must return a Conversation")
    return conversation


def _pick_columns(record: Record, dataset: DatasetConfig) -> tuple[Record, dict[str, str]]:
    """Return the values by role, and the column name that each had. Other columns are ignored."""
    present = {column_name(str(name)): value for name, value in record.items()}
    values: Record = {}
    names: dict[str, str] = {}
    for role, usual in USUAL_NAMES.items():
        chosen = getattr(dataset, role)
        for name in [column_name(chosen)] if chosen else usual:
            if name in present and values.get(role) in (None, "", []):
                values[role], names[role] = _tidy_value(present[name], role, name), name
    if not values.keys() & {"messages", "prompt", "query", "chosen"}:
        raise DataError(
            f"no known format has the fields {list(record)!r:.200}; name the columns in "
            "model.data.messages, or in model.data.prompt and model.data.response"
        )
    return values, names


def _tidy_value(value: Any, role: str, name: str) -> Any:
    if isinstance(value, float) and value != value:  # pandas writes NaN for an empty cell
        return None
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") and role != "tools":
        nested = _parse_cell(value)
        items = nested if isinstance(nested, list) else [nested]
        spoken = bool(items) and all(
            isinstance(item, dict) and item.keys() & {"role", "from"} for item in items
        )
        if (role in _LISTS and isinstance(nested, list)) or (spoken and name in _MAY_BE_MESSAGES):
            return nested
    return as_text(value)


def _parse_cell(cell: str) -> Any:
    """Parse a table's cell that holds a list, as JSON or as Python prints it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _convert(
    values: Record, names: dict[str, str], dataset: DatasetConfig, repairs: Counter[str]
) -> tuple[Conversation, str]:
    ranking = dataset.ranking
    if ranking is None:
        ranking = any(values.get(side) is not None for side in ("chosen", "rejected"))
    name = dataset.formatting or _format_of(values, names, ranking)
    if name == "text":
        document = values.get("messages") or values.get("prompt")
        return converters.text(values | {"prompt": document}, _TIDY), name
    if name == "standard" and ranking and values.get("prompt") is None:
        values = values | _split_text_pair(values)
    if name in ("alpaca", "standard"):
        conversation = _convert_alpaca(values, names, dataset, ranking)
        conversation.raw = name == "standard"
        return conversation, name
    return _convert_chat(values, dataset, ranking, repairs), name


def _convert_alpaca(
    values: Record, names: dict[str, str], dataset: DatasetConfig, ranking: bool
) -> Conversation:
    """Convert an Alpaca record under its own column names, so that errors use those."""
    column_names: dict[str, Any] = {
        role: names.get(role) or getattr(dataset, role) or usual[0]
        for role, usual in USUAL_NAMES.items()
    }
    record = {column_names[role]: value for role, value in values.items()}
    return converters.alpaca(record, Columns(**column_names, ranking=ranking))


def _format_of(values: Record, names: dict[str, str], ranking: bool) -> str:
    messages, prompt = values.get("messages"), values.get("prompt")
    if isinstance(messages, str) and messages:
        if messages.lstrip().startswith("[{"):
            raise DataError(
                f"{names['messages']!r} holds a list of messages that is not valid JSON"
            )
        return "text"
    if messages is not None and messages != "":
        return "openai" if names["messages"] == "messages" else "sharegpt"
    if isinstance(prompt, list) or isinstance(values.get("chosen"), list | dict):
        return "openai"
    if names.get("prompt") == "text" and not ranking and "response" not in values:
        return "text"
    if "messages" in values and prompt is None:
        raise DataError(f"{names['messages']!r} is missing or null")
    is_trl = ranking or names.get("response") == "completion"
    unnamed = names.get("prompt", "prompt") == "prompt" and "query" not in names
    return "standard" if is_trl and unnamed else "alpaca"


def _convert_chat(
    values: Record, dataset: DatasetConfig, ranking: bool, repairs: Counter[str]
) -> Conversation:
    media: dict[str, list[Any]] = {kind: [] for kind in PLACEHOLDERS}
    messages = values.get("messages")
    if ranking:
        turns, answers = _read_pair(values, dataset, media)
    else:
        turns = read_turns(_prompt_and_completion(values), dataset, media)
        answers = {}
    if _names_images_in_text(messages, turns, dataset):
        media["image"] += take_img_tags(turns)
    if any(turn["tool_calls"] and turn["content"] for turn in turns):
        repairs["dropped the text beside a call of a tool"] += 1
    turns = repair_order(converters.fold_tools(turns, _TIDY), not ranking, repairs)
    inline = {f"{kind}s": items for kind, items in media.items() if items}
    record = values | answers | inline | {"messages": turns}
    return converters.sharegpt(record, _TIDY_PAIR if ranking else _TIDY)


def _prompt_and_completion(values: Record) -> Any:
    if values.get("messages") is not None or not isinstance(values.get("prompt"), list):
        return values.get("messages")
    completion = values.get("response")
    return values["prompt"] + (_as_answers(completion) if completion is not None else [])


def _as_answers(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [{"role": "assistant", "content": value}]
    return value if isinstance(value, list) else [value]


def _read_pair(
    values: Record, dataset: DatasetConfig, media: dict[str, list[Any]]
) -> tuple[list[RawMessage], dict[str, RawMessage]]:
    sides = {}
    for side in ("chosen", "rejected"):
        if values.get(side) is None:
            raise DataError(f"{side!r} is missing or null")
        sides[side] = _as_answers(values[side])
    prompt = values.get("messages") or values.get("prompt")
    shared, chosen, rejected = extract_prompt(sides["chosen"], sides["rejected"])
    if len(chosen) != 1 or len(rejected) != 1:
        raise DataError("'chosen' and 'rejected' must differ in their last message only")
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    turns = read_turns(shared or prompt or [], dataset, media)
    answers = converters.fold_tools(read_turns(chosen + rejected, dataset, media), _TIDY)
    return turns, dict(zip(sides, answers, strict=False))


def extract_prompt(chosen: S, rejected: S) -> tuple[S, S, S]:
    """Return the shared prefix of two texts or lists, and the rest of each, which is not empty."""
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shortest = min(len(chosen), len(rejected))
    cut = next((at for at, (left, right) in pairs if left != right), max(shortest - 1, 0))
    if cut and chosen[cut - 1] == " ":
        cut -= 1
    return chosen[:cut], chosen[cut:], rejected[cut:]  # type: ignore[return-value]


def _split_text_pair(values: Record) -> Record:
    if not all(isinstance(values.get(side), str) for side in ("chosen", "rejected")):
        raise DataError("'chosen' or 'rejected' is missing or null")
    parts = extract_prompt(values["chosen"], values["rejected"])
    return dict(zip(("prompt", "chosen", "rejected"), parts, strict=True))


def _names_images_in_text(messages: Any, turns: list[RawMessage], dataset: DatasetConfig) -> bool:
    """Return whether `<img>` tags name images. In other records, they are just HTML in the text."""
    if dataset.formatting:
        return dataset.formatting == "steerlm"
    speakers = {
        message.get("from") for message in messages or [] if isinstance(message.get("from"), str)
    }
    looks_like_steerlm = "User" in speakers or (speakers and ".jsonl" in dataset.path)
    has_placeholder = any(PLACEHOLDERS["image"] in (turn["content"] or "") for turn in turns)
    return bool(looks_like_steerlm) and not has_placeholder


def match_placeholders(conversation: Conversation, repairs: Counter[str]) -> None:
    """Check that placeholders and media items agree in number.

    Placeholders count in questions only. A single media item without one gets it at the start.
    """
    messages = conversation.prompt or conversation.response
    given = Counter(kind for kind, _ in conversation.media())
    for kind, placeholder in PLACEHOLDERS.items():
        if not conversation.prompt and not given[kind]:
            continue  # a plain text may mention anything
        num_placeholders = sum(message.content.count(placeholder) for message in messages[::2])
        if (num_placeholders, given[kind]) == (0, 1):
            messages[0] = messages[0]._replace(content=f"{placeholder}\n{messages[0].content}")
            repairs[f"added a missing {placeholder}"] += 1
        elif num_placeholders != given[kind]:
            raise DataError(
                f"the questions hold {num_placeholders} {placeholder} placeholder(s), but the "
                f"record has {given[kind]} {kind}(s)"
            )
