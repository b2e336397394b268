"""Make questions and answers alternate, counting each repair."""

from collections import Counter

from nemo_mm.data.conversation import (
    ANSWERING_ROLES,
    ASKING_ROLES,
    PLACEHOLDERS,
    LeftOutError,
    Message,
)
from nemo_mm.data.formats.calls import join_calls
from nemo_mm.data.formats.messages import observation
from nemo_mm.errors import DataError

TRAILING_QUESTION = "dropped a trailing question"


def alternate(messages: list[Message], repairs: Counter[str]) -> tuple[str, list[Message]]:
    """Return the system text that opens a conversation, and its messages in turn."""
    kept: list[Message] = []
    for message in join_turns(messages, repairs):
        if message.role in ANSWERING_ROLES and all(earlier.role == "system" for earlier in kept):
            repairs["dropped a leading answer"] += 1
        else:
            _append(kept, message, repairs)
    system = kept.pop(0).content if kept and kept[0].role == "system" else ""
    return system, attach_system_texts(kept, repairs)


def join_turns(messages: list[Message], repairs: Counter[str]) -> list[Message]:
    """Join the messages that one speaker sends in a row, and drop empty answers."""
    kept: list[Message] = []
    thought = ""
    for message in messages:
        if message.role == "assistant" and not message.content.strip():
            thought = _lines(thought, message.thought)  # it may belong to the answer that follows
            repairs["dropped an empty answer"] += 1
            continue
        if thought and message.role in ANSWERING_ROLES:
            message = message._replace(thought=_lines(thought, message.thought))
        thought = ""
        _append(kept, message, repairs)
    return kept


def _append(kept: list[Message], message: Message, repairs: Counter[str]) -> None:
    last = kept[-1] if kept else None
    if last and last.role in ANSWERING_ROLES and message.role in ANSWERING_ROLES:
        kept[-1] = _join_answers(last, message, repairs)
    elif last and last.role == message.role == "observation":
        kept[-1] = observation(last.results + message.results)._replace(system=last.system)
    elif last and last.role == message.role:
        kept[-1] = _join_texts(last, message, repairs)
    else:
        kept.append(message)


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _join_texts(first: Message, second: Message, repairs: Counter[str]) -> Message:
    repairs["joined a repeated speaker"] += 1
    return first._replace(
        content=f"{first.content}\n{second.content}",
        parts=(),
        system=_lines(first.system, second.system),
    )


def _join_answers(first: Message, second: Message, repairs: Counter[str]) -> Message:
    if first.trained != second.trained:
        raise DataError(
            "a trained and an untrained answer follow each other, and so form one turn; put a "
            "question between them, or mark both alike"
        )
    first = first._replace(thought=_lines(first.thought, second.thought))
    if first.role == second.role == "assistant":
        return _join_texts(first, second, repairs)
    if second.role == "assistant":
        raise DataError("an answer follows a call of a tool, with no result between them")
    if first.role == "assistant":
        preface = _lines(first.content, second.preface)
        return first._replace(role="function", content=second.content, preface=preface, parts=())
    preface = _lines(first.preface, second.preface)
    return first._replace(content=join_calls(first.content, second.content), preface=preface)


def attach_system_texts(messages: list[Message], repairs: Counter[str]) -> list[Message]:
    """Hand each system message in mid-conversation to the question that it stands beside."""
    if all(message.role != "system" for message in messages):
        return messages
    kept: list[Message] = []
    waiting = ""
    for message in messages:
        if message.role == "system":
            waiting = _lines(waiting, message.content)
            continue
        if waiting and message.role in ASKING_ROLES:
            message = message._replace(system=waiting)
        elif waiting and kept and kept[-1].role in ASKING_ROLES:
            kept[-1] = kept[-1]._replace(system=_lines(kept[-1].system, waiting))
            repairs["moved a system message before its question"] += 1
        elif waiting:
            raise DataError("a system message stands between two answers")
        waiting = ""
        _append(kept, message, repairs)
    if waiting:
        repairs["dropped a trailing system message"] += 1
    return kept


def end_with_answer(messages: list[Message], repairs: Counter[str]) -> list[Message]:
    """Return the messages without the questions that no answer follows."""
    kept = list(messages)
    if all(message.role in ASKING_ROLES for message in kept):
        raise LeftOutError(
            "nothing to learn: no answer follows a question, or only an empty answer"
        )
    while kept[-1].role in ASKING_ROLES:
        question = kept.pop().content
        if any(placeholder in question for placeholder in PLACEHOLDERS.values()):
            raise DataError("the last question has a placeholder but no answer")
        repairs[TRAILING_QUESTION] += 1
    return kept
