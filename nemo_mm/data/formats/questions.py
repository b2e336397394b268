"""Convert a record that holds its question and its answer in columns of their own."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, TypeVar

from nemo_mm.config.data_schema import Columns
from nemo_mm.data.conversation import Conversation
from nemo_mm.data.formats import converters
from nemo_mm.data.formats.columns import RecordColumns, as_json, as_text, parse_cell
from nemo_mm.data.formats.fields import Reading
from nemo_mm.errors import DataError
from nemo_mm.utils.console import counted, shorten

S = TypeVar("S", bound=Sequence[Any])


def read_question(
    columns: RecordColumns, reading: Reading, is_pair: bool, is_raw: bool
) -> Conversation:
    """Convert a record as Alpaca's, under its own column names so that errors use those."""
    answers = ["response"]
    if is_pair:
        has_chosen = columns.peek("chosen") is not None or columns.peek("response") is None
        answers = ["chosen" if has_chosen else "response", "rejected"]
    values = {role: columns.take(role) for role in ("history", "prompt", "query", *answers)}
    if is_raw and is_pair and values["prompt"] is None:
        values |= _split_text_pair(values)
    for role in answers:
        if isinstance(values[role], dict):
            values[role] = as_json(values[role], repr(columns.name(role)))
            reading.stats.repairs["wrote an object as JSON"] += 1
    if not is_raw:
        _add_context(values, reading)
    names: dict[str, Any] = {role: columns.name(role) for role in values}
    record = {names[role]: value for role, value in values.items()}
    names["chosen"] = names[answers[0]]
    conversation = converters.alpaca(record, Columns(**names, ranking=is_pair))
    conversation.raw = is_raw
    if not is_raw or "choices" in columns:
        _add_choices(conversation, columns, reading)
    return conversation


def extract_prompt(chosen: S, rejected: S) -> tuple[S, S, S]:
    """Return the shared prefix of two texts or lists, and the rest of each, which is not empty."""
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shortest = min(len(chosen), len(rejected))
    cut = next((at for at, (left, right) in pairs if left != right), max(shortest - 1, 0))
    if cut and chosen[cut - 1] == " ":
        cut -= 1
    return chosen[:cut], chosen[cut:], rejected[cut:]  # type: ignore[return-value]


def _split_text_pair(values: dict[str, Any]) -> dict[str, str]:
    if not all(isinstance(values.get(side), str) for side in ("chosen", "rejected")):
        raise DataError("'chosen' or 'rejected' is missing or null")
    parts = extract_prompt(values["chosen"], values["rejected"])
    return dict(zip(("prompt", "chosen", "rejected"), parts, strict=True))


def _add_context(values: dict[str, Any], reading: Reading) -> None:
    """Read Dolly's and SQuAD's `context` as the input, unless the question quotes it already."""
    context = reading.record.peek("context")
    is_free = not values["query"] and not reading.dataset.query
    if is_free and isinstance(context, str) and context.strip() not in str(values["prompt"]):
        values["query"] = reading.take_extra(reading.record, "context")


def _add_choices(conversation: Conversation, columns: RecordColumns, reading: Reading) -> None:
    """List the options under the question, as `A. red`.

    An answer such as 1 may count from 0 or from 1. So unless the settings name the column, it
    then stays unread, which stops the run.
    """
    question, answers = conversation.prompt[-1], conversation.response
    is_named = bool(reading.dataset.choices)
    name = columns.names.get("choices") if is_named else reading.record.find("choices", "options")
    options = _options(reading.record.peek(name)) if name else {}
    if not name or not options:
        return
    is_number = any(answer.content.strip().isdecimal() for answer in answers)
    is_listed = all(text in question.content for text in options.values())
    if is_named:
        columns.take("choices")
        conversation.response = [
            answer._replace(content=_numbered(answer.content, options)) for answer in answers
        ]
    elif is_number or is_listed or are_settings(options):
        return
    else:
        reading.take_extra(reading.record, name)
    lines = (
        text
        if text.startswith((f"{letter}. ", f"{letter}) ", f"({letter})"))
        else f"{letter}. {text}"
        for letter, text in options.items()
    )
    conversation.prompt[-1] = question._replace(content="\n".join([question.content, *lines]))


def are_settings(options: Any) -> bool:
    """Tell options such as a temperature from those of a question, which go by letters."""
    return (
        isinstance(options, dict)
        and all(len(str(key)) > 3 for key in options)
        and (not any(isinstance(value, list) for value in options.values()))
    )


def _options(value: Any) -> dict[str, str]:
    """Return the options by letter, from a list, from ARC's two lists, or from an object."""
    value = parse_cell(value) if isinstance(value, str) else value
    if isinstance(value, dict) and value.keys() == {"text", "label"}:
        lists = (value["label"], value["text"])
        value = dict(zip(*lists, strict=False)) if all(type(x) is list for x in lists) else None
    elif isinstance(value, list) and len(value) <= len(ascii_uppercase):
        value = dict(zip(ascii_uppercase, value, strict=False))
    if not isinstance(value, dict):
        return {}
    options = {str(letter): as_text(text) for letter, text in value.items() if text is not None}
    return options if all(isinstance(text, str) for text in options.values()) else {}


def _numbered(answer: str, options: dict[str, str]) -> str:
    """Turn an answer that is an option's number, from 0, into that option's letter."""
    if not answer.strip().isdecimal() or answer.strip() in options:
        return answer
    if len(answer) > 4 or int(answer) >= len(options):
        raise DataError(
            f"the answer {shorten(answer, 20)} is none of {counted(len(options), 'option')}, "
            "counted from 0"
        )
    return list(options)[int(answer)]
