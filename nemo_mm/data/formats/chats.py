"""Convert a record that holds lists of messages: one conversation, or a pair of them."""

from typing import Any

from nemo_mm.data.conversation import ANSWERING_ROLES, ASKING_ROLES, Conversation, Message
from nemo_mm.data.formats import turns
from nemo_mm.data.formats.columns import RecordColumns
from nemo_mm.data.formats.converters import check_order
from nemo_mm.data.formats.fields import Reading
from nemo_mm.data.formats.media_fields import Slot
from nemo_mm.data.formats.messages import Said, read_messages
from nemo_mm.errors import DataError


def read_chat(columns: RecordColumns, reading: Reading) -> tuple[Conversation, list[Slot]]:
    """Return a conversation with one last answer, and the media that its messages name."""
    said = _prompt_and_completion(columns, reading)
    system, messages = turns.alternate([item.message for item in said], reading.stats.repairs)
    *prompt, answer = messages = turns.end_with_answer(messages, reading.stats.repairs)
    check_order(messages)
    return Conversation(prompt=prompt, response=[answer], system=system), _media(said)


def _prompt_and_completion(columns: RecordColumns, reading: Reading) -> list[Said]:
    if columns.peek("messages") is not None or not isinstance(columns.peek("prompt"), list):
        said = _read_column("messages", columns, reading)
        is_open = bool(said) and said[-1].message.role in ASKING_ROLES
        if not is_open or not columns.peek("response"):
            return said
        reading.take_extra(reading.record, columns.name("response"))
        return said + _read_answers("response", columns, reading)
    prompt = _read_column("prompt", columns, reading)
    if columns.peek("response") is None:
        return prompt
    completion = _read_answers("response", columns, reading)
    if any(item.message.role in ANSWERING_ROLES for item in prompt):
        reading.stats.corrections["answers within a `prompt` are not trained"] += 1
    # As in TRL, only the completion is trained. An answer that the prompt has begun goes on in it.
    asked = _after_last(prompt, ASKING_ROLES)
    history = [Said(_untrained(item.message), item.media) for item in prompt[:asked]]
    return history + prompt[asked:] + completion


def _untrained(message: Message) -> Message:
    return message._replace(trained=False) if message.role in ANSWERING_ROLES else message


def _read_column(role: str, columns: RecordColumns, reading: Reading) -> list[Said]:
    value, name = columns.take(role), columns.name(role)
    if isinstance(value, dict) and "messages" in value:  # OpenAI's preference format
        request = reading.open(value, name)
        reading.record.adopt(request, "tools")
        value, name = request.take("messages"), f"{name}.messages"
    return read_messages(value, name, reading)


def _read_answers(role: str, columns: RecordColumns, reading: Reading) -> list[Said]:
    value: Any = columns.take(role)
    if isinstance(value, str):
        return [Said(Message("assistant", value))]
    return read_messages(value if isinstance(value, list) else [value], columns.name(role), reading)


def _after_last(said: list[Said], roles: tuple[str, ...]) -> int:
    return max((at + 1 for at, item in enumerate(said) if item.message.role in roles), default=0)


def _media(said: list[Said]) -> list[Slot]:
    return [slot for item in said for slot in item.media]


def read_pair(columns: RecordColumns, reading: Reading) -> tuple[Conversation, list[Slot]]:
    """Return the messages that both sides share as the prompt, and each side's own after it."""
    chosen, rejected = _whole_sides(columns, reading)
    pairs = enumerate(zip(chosen, rejected, strict=False))
    same = next(
        (at for at, (left, right) in pairs if _gist(left) != _gist(right)),
        min(len(chosen), len(rejected)) - 1,
    )
    if not (cut := _after_last(chosen[: max(same, 0)], ASKING_ROLES)):
        raise DataError("'chosen' and 'rejected' must answer the same question")
    while cut < same and chosen[cut].message.role == "system":
        cut += 1
    if _media(chosen[cut:] + rejected[cut:]):
        raise DataError("media can only stand in the messages that both sides of a pair share")
    repairs = reading.stats.repairs
    system, prompt = turns.alternate([item.message for item in chosen[:cut]], repairs)
    sides = [_own_turns(side[cut:], prompt, reading) for side in (chosen, rejected)]
    branches = tuple(side[:-1] for side in sides)
    conversation = Conversation(
        prompt=prompt,
        response=[side[-1] for side in sides],
        system=system,
        branches=branches if any(branches) else (),
    )
    return conversation, _media(chosen[:cut])


def _gist(said: Said) -> tuple[Message, list[Any]]:
    return said.message, [slot._replace(part=None) for slot in said.media]


def _whole_sides(columns: RecordColumns, reading: Reading) -> tuple[list[Said], list[Said]]:
    """Return each side from its first message on, though a record may hold the prompt apart."""
    if columns.peek("rejected") is None:
        raise DataError(f"{columns.name('rejected')!r} is missing or null")
    rejected = _read_answers("rejected", columns, reading)
    if columns.peek("chosen") is None:  # ms-swift's pair is a whole record and a rejected answer
        chosen = _prompt_and_completion(columns, reading)
        if not chosen or chosen[-1].message.role not in ANSWERING_ROLES:
            raise DataError(f"{columns.name('chosen')!r} is missing or null")
        if _opens_with_question(rejected):
            return chosen, rejected
        cut = _after_last(chosen, ASKING_ROLES if len(rejected) == 1 else ("user",))
        return chosen, chosen[:cut] + rejected
    chosen = _read_answers("chosen", columns, reading)
    is_shared = any(
        left.message.role == "user" and left.message == right.message
        for left, right in zip(chosen, rejected, strict=False)
    )
    if is_shared or _opens_with_question(chosen):
        return chosen, rejected
    prompt = _pair_prompt(columns, reading)
    return prompt + chosen, prompt + rejected


def _opens_with_question(said: list[Said]) -> bool:
    return bool(said) and said[0].message.role in ("system", "user")


def _pair_prompt(columns: RecordColumns, reading: Reading) -> list[Said]:
    role = next((role for role in ("messages", "prompt", "query") if columns.peek(role)), None)
    if role is None:
        return []
    if isinstance(columns.peek(role), str):
        return [Said(Message("user", columns.take(role)))]
    return _read_column(role, columns, reading)


def _own_turns(side: list[Said], prompt: list[Message], reading: Reading) -> list[Message]:
    messages, repairs = [item.message for item in side], reading.stats.repairs
    if len(messages) > 1:
        messages = turns.attach_system_texts(turns.join_turns(messages, repairs), repairs)
    if not messages or messages[-1].role not in ANSWERING_ROLES:
        raise DataError("'chosen' and 'rejected' must each end with an answer")
    check_order([*prompt, *messages])
    return messages
