"""Read a record as answers that are each desirable or undesirable, as KTO takes them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nemo_mm.config.preference_schema import KtoLossConfig
from nemo_mm.data.conversation import ANSWERING_ROLES, PLACEHOLDERS, Conversation, Message
from nemo_mm.data.formats.columns import as_flag
from nemo_mm.data.formats.converters import CONVERTERS
from nemo_mm.data.formats.fields import Reading, column_name
from nemo_mm.data.formats.recognise import to_conversation
from nemo_mm.errors import DataError
from nemo_mm.utils.console import counted, quoted

RATINGS = ("desirable", "undesirable")
_NAMES = ("kto_tag", "label")
_MOST_IMBALANCE = 4 / 3  # the upper end of the range that the paper recommends


def to_rated(
    record: dict[Any, Any], reading: Reading, needs_label: bool
) -> tuple[Conversation, str]:
    """Return a pair, or a conversation with `is_desirable`, and the name of its format.

    Without `needs_label`, an answer that has no label counts as desirable.
    """
    fields, dataset = reading.record, reading.dataset
    names = [column_name(dataset.kto_tag)] if dataset.kto_tag else _NAMES
    answer_column = column_name(dataset.response or "")
    name = fields.find(*(name for name in names if name != answer_column)) or ""
    value = fields.peek(name)
    if name and dataset.formatting not in CONVERTERS.registered:
        fields.take(name)  # else an undesirable answer would be left out
    conversation, format_name = to_conversation(record, reading, takes_pairs=True)
    if not conversation.prompt:
        raise DataError("it is a plain text, and model.objective=kto takes a prompt and an answer")
    if name:
        fields.take(name)
    if len(conversation.response) == 2:
        if name:
            reading.stats.warnings[f"A pair's {name!r} is not used: `chosen` is desirable."] += 1
    elif conversation.is_desirable is None:  # a user's converter may have said it
        conversation.is_desirable = (
            _as_verdict(name, value, names[-1]) if name or needs_label else True
        )
    return conversation, format_name


def _as_verdict(name: str, value: object, expected: str) -> bool:
    if not name:
        raise DataError(
            f"it has no {expected!r}, which tells model.objective=kto whether its answer is "
            "desirable; add one that is true or false, or name the column in model.data.kto_tag"
        )
    if (is_desirable := as_flag(value)) is None:
        raise DataError(f"{name!r} must be true or false, not {quoted(value)}")
    return is_desirable


def rated_sides(conversation: Conversation) -> list[Conversation]:
    """Return one conversation for each rated answer. It has the form of a pair with one side."""
    if len(conversation.response) == 1:
        start = _reply_start(conversation.prompt)
        prompt, branch = conversation.prompt[:start], conversation.prompt[start:]
        sides = [(branch, conversation.response[0], conversation.is_desirable)]
    else:
        prompt, branches = conversation.prompt, conversation.branches or ([], [])
        sides = list(zip(branches, conversation.response, (True, False), strict=True))
    history = [m._replace(trained=False) if m.role in ANSWERING_ROLES else m for m in prompt]
    return [
        replace(
            conversation,
            prompt=history,
            branches=(branch,) if branch else (),
            response=[answer],
            is_desirable=is_desirable,
        )
        for branch, answer, is_desirable in sides
    ]


def balance_notes(counts: Mapping[str, int], options: KtoLossConfig) -> list[str]:
    """Return a sentence if the weights do not balance the numbers of the two `RATINGS`."""
    good, bad = (counts.get(name, 0) for name in RATINGS)
    if not good or not bad:
        lacking = RATINGS[bool(good)]
        return [f"No answer is {lacking}. KTO learns best from both kinds."] if good or bad else []
    even = options.undesirable_weight * bad / good
    if (
        not even or 0.995 * even <= options.desirable_weight <= 1.005 * _MOST_IMBALANCE * even
    ):  # as rounded
        return []
    return [
        f"The data has {good:,} desirable and {counted(bad, 'undesirable answer')}. To balance "
        f"them, set model.kto.desirable_weight to between {even:.3g} and "
        f"{_MOST_IMBALANCE * even:.3g}."
    ]


def _reply_start(prompt: list[Message]) -> int:
    """Find where the last reply begins. Its calls of tools belong to it, but media cannot."""
    return 1 + max(
        at
        for at, message in enumerate(prompt)
        if at == 0
        or message.role == "user"
        or (at % 2 == 0 and any(mark in message.content for mark in PLACEHOLDERS.values()))
    )
