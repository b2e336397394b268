"""Tell a record's format from its content, repair what is harmless, and convert it."""

from typing import Any

from nemo_mm.config.data_schema import Columns
from nemo_mm.data.conversation import (
    ANSWERING_ROLES,
    PLACEHOLDERS,
    Conversation,
    LeftOutError,
    UnwantedError,
)
from nemo_mm.data.formats import chats, converters, media_fields, placeholders
from nemo_mm.data.formats.calls import read_schemas
from nemo_mm.data.formats.columns import RecordColumns, as_flag, is_yes_or_no, parse_cell
from nemo_mm.data.formats.fields import Reading, WatchedRecord
from nemo_mm.data.formats.media_fields import Slot
from nemo_mm.data.formats.parts import join_parts, read_parts
from nemo_mm.data.formats.questions import read_question
from nemo_mm.errors import DataError
from nemo_mm.utils.console import quoted

_DOCUMENT = Columns(prompt="text")


def to_conversation(
    record: dict[Any, Any], reading: Reading, takes_pairs: bool = False
) -> tuple[Conversation, str]:
    """Return the record's normal form, and the name of its format."""
    name = reading.dataset.formatting
    if name in converters.CONVERTERS.registered:
        conversation = _call_registered(record, reading)
        _check_answers(conversation)
        placeholders.match_placeholders(conversation, reading.stats.repairs)
        return conversation, str(name)
    columns = RecordColumns(reading, takes_pairs)
    is_pair = reading.dataset.ranking
    if is_pair is None:
        is_pair = columns.peek("chosen") is not None or columns.peek("rejected") is not None
    name = name or _format_of(columns, is_pair)
    conversation, slots = _read_messages(name, columns, reading, is_pair)
    _check_answers(conversation)
    _leave_out_unwanted(conversation, name, columns, reading)
    if not conversation.raw:  # without a template, these have no place
        _add_chat_columns(conversation, columns, reading)
    _add_media(conversation, slots, columns, reading)
    return conversation, name


def _call_registered(record: dict[Any, Any], reading: Reading) -> Conversation:
    dataset = reading.dataset
    convert = converters.CONVERTERS[str(dataset.formatting)]
    try:
        conversation = convert(WatchedRecord(reading.record, record), dataset)
    except DataError:
        raise
    except Exception as error:  # a user's code, failing on this record
        raise DataError(f"the converter {dataset.formatting} raised {error!r}") from error
    if not isinstance(conversation, Conversation):
        raise DataError(f"the converter {dataset.formatting} must return a Conversation")
    return conversation


def _format_of(columns: RecordColumns, is_pair: bool) -> str:
    messages, prompt, names = columns.peek("messages"), columns.peek("prompt"), columns.names
    if isinstance(messages, str) and messages:
        if messages.lstrip().startswith("[{"):
            raise DataError(
                f"{names['messages']!r} holds a list of messages that is not valid JSON"
            )
        return "text"
    if messages is not None and messages != "":
        return "openai" if names["messages"] == "messages" else "sharegpt"
    if isinstance(prompt, list) or isinstance(columns.peek("chosen"), list | dict):
        return "openai"
    if names.get("prompt") in ("text", "caption") and not is_pair and "response" not in columns:
        return "text"
    if "messages" in columns and prompt is None:
        raise DataError(f"{names['messages']!r} is missing or null")
    is_trl = names.get("response") == "completion" or (is_pair and "chosen" in columns)
    unnamed = names.get("prompt", "prompt") == "prompt" and "query" not in names
    return "standard" if is_trl and unnamed else "alpaca"


def _read_messages(
    name: str, columns: RecordColumns, reading: Reading, is_pair: bool
) -> tuple[Conversation, list[Slot]]:
    if name == "text":
        document = columns.take("messages" if columns.peek("messages") else "prompt")
        return converters.text({"text": document}, _DOCUMENT), []
    if name in ("alpaca", "standard"):
        return read_question(columns, reading, is_pair, is_raw=name == "standard"), []
    conversation, slots = (chats.read_pair if is_pair else chats.read_chat)(columns, reading)
    if _names_images_in_html(conversation, columns.peek("messages"), reading):
        slots += [Slot("image", name) for name in placeholders.take_html_tags(conversation)]
    return conversation, slots


def _names_images_in_html(conversation: Conversation, messages: Any, reading: Reading) -> bool:
    """Return whether `<img>` tags name images. In other records, they are just HTML in the text."""
    if reading.dataset.formatting:
        return reading.dataset.formatting == "steerlm"
    texts = [message.content for message in (*conversation.prompt, *conversation.response)]
    if any(PLACEHOLDERS["image"] in text for text in texts) or not isinstance(messages, list):
        return False
    senders = (message.get("from") for message in messages if isinstance(message, dict))
    speakers = {sender for sender in senders if isinstance(sender, str)}
    return "User" in speakers or (bool(speakers) and ".jsonl" in reading.dataset.path)


def _check_answers(conversation: Conversation) -> None:
    if any(not answer.content.strip() for answer in conversation.response):
        raise LeftOutError("nothing to learn: empty answer")
    if not conversation.response or all(answer.trained for answer in conversation.response):
        return
    earlier = (m for m in conversation.prompt if m.role in ANSWERING_ROLES and m.trained)
    if len(conversation.response) == 2 or not any(earlier):
        raise UnwantedError("nothing to learn: its answers are marked as untrained")


def _leave_out_unwanted(
    conversation: Conversation, format_name: str, columns: RecordColumns, reading: Reading
) -> None:
    """Raise for an answer that is marked as bad, as in data for KTO."""
    record, named = reading.record, reading.dataset.kto_tag
    if len(conversation.response) != 1:
        return
    if named:
        name = columns.names.get("kto_tag")
    else:
        # A `label` is often a class. It is a verdict only if it is a boolean, and not the answer.
        is_verdict = (
            str(record.peek("label")).lower() in ("true", "false")
            and format_name in ("openai", "sharegpt", "standard")
            and not is_yes_or_no(conversation.response[0].content)
        )
        name = record.find("kto_tag", *(["label"] if is_verdict else []))
    if name is None or record.peek(name) in (None, ""):
        return
    if (is_wanted := as_flag(record.peek(name))) is None:
        raise DataError(f"{name!r} must be true or false, not {quoted(record.peek(name))}")
    if not is_wanted:
        reading.take_extra(record, name)
        raise UnwantedError(
            f"its answer is unwanted, as {name!r} is false; model.objective=kto learns from those"
        )
    record.take(name)


def _add_chat_columns(conversation: Conversation, columns: RecordColumns, reading: Reading) -> None:
    record = reading.record
    conversation.system = conversation.system or _system_text(columns, reading)
    tools = columns.take("tools")
    if not tools and not reading.dataset.tools:
        tools = record.take("tools")  # it has come from within another column
    if not tools and isinstance(record.peek("functions"), list) and record.find("functions"):
        tools = reading.take_extra(record, "functions")
    conversation.tools = read_schemas(tools, reading)
    if record.find("chat_template_kwargs"):
        variables = reading.take_extra(record, "chat_template_kwargs")
        variables = parse_cell(variables) if isinstance(variables, str) else variables
        if not isinstance(variables, dict):
            raise DataError("'chat_template_kwargs' must be an object")
        conversation.template_kwargs = variables
    name = columns.names.get("thought") if reading.dataset.thought else "reasoning_content"
    answer, *rejected = conversation.response
    if name and isinstance(record.peek(name), str) and not rejected and not answer.thought:
        thought = reading.take_extra(record, name) if record.find(name) else ""
        conversation.response = [answer._replace(thought=thought)]


def _system_text(columns: RecordColumns, reading: Reading) -> str:
    system, path = columns.take("system"), columns.name("system")
    if not system and (name := reading.record.find("systeminstruction", "system_instruction")):
        system, path = reading.take_extra(reading.record, name), name
    if isinstance(system, dict) and "parts" in system:  # Gemini's form
        fields = reading.open(system, path)
        fields.take("role")
        system = fields.take("parts")
    if isinstance(system, list):  # Anthropic's form
        system = join_parts(read_parts(system, path, reading).parts)
    if system and not isinstance(system, str):
        raise DataError(f"the system text must be text, not {quoted(system)}")
    return system or ""


def _add_media(
    conversation: Conversation, slots: list[Slot], columns: RecordColumns, reading: Reading
) -> None:
    for role, items in media_fields.collect(slots, columns, reading).items():
        setattr(conversation, role, items)
    if not conversation.images and not reading.dataset.images:
        placeholders.take_numbered_images(conversation, reading)
    placeholders.take_tag_pairs(conversation, reading)
    placeholders.match_placeholders(conversation, reading.stats.repairs)
    conversation.videos = media_fields.cut_to_columns(conversation.videos, "video", reading)
    conversation.audios = media_fields.cut_to_columns(conversation.audios, "audio", reading)
