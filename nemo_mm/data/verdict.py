"""Decide whether indexed data may be trained on. `data check` and `train` both ask here."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.data.formats.unread import UnreadField
from nemo_mm.data.media.store import NOT_FOUND
from nemo_mm.data.records import Problem
from nemo_mm.errors import DataError
from nemo_mm.utils.console import counted

log = logging.getLogger(__name__)
_MOST_LISTED = 10


class Tally(NamedTuple):
    """Counts records: all of them, the bad ones, and those that are left out against their wish."""

    records: int = 0
    bad: int = 0
    left_out: int = 0

    def plus(self, problems: list[Problem], usable: int) -> "Tally":
        return Tally(
            self.records + usable + len(problems),
            self.bad + sum(not problem.left_out for problem in problems),
            self.left_out + sum(problem.left_out and not problem.unwanted for problem in problems),
        )


_NONE = Tally()


def enforce_limits(problems: list[Problem], usable: int, data: DataConfig) -> int:
    """Return what `count_skipped` does, and warn about the records that are passed over."""
    skipped = count_skipped(problems, usable, data)
    warn_of_problems(problems)
    return skipped


def warn_of_problems(problems: list[Problem]) -> None:
    if problems:
        log.warning(
            "Passing over %s:\n%s", counted(len(problems), "record"), list_problems(problems)
        )


def count_skipped(
    problems: list[Problem], usable: int, data: DataConfig, earlier: Tally = _NONE
) -> int:
    """Count how much of `skip_bad_records` the problems use. Raise if the settings forbid them.

    `earlier` counts the records that a stream has read before these.
    """
    total = earlier.plus(problems, usable)
    bad = [problem for problem in problems if not problem.left_out]
    left_out = [problem for problem in problems if problem.left_out and not problem.unwanted]
    if total.bad > data.skip_bad_records:
        if unreadable := [problem for problem in bad if problem.needs_encoder]:
            raise DataError(
                f"{counted(len(unreadable), 'record holds', 'records hold')} media that the model "
                f"cannot take. The first is {unreadable[0]}."
            )
        them = "it" if total.bad == 1 else "them"
        way = f"Mend {them}, or pass over {them} with model.data.skip_bad_records={total.bad}."
        if total.bad == total.records > 1:
            way = "No record is usable, so check the settings that say how to read the file."
        if total.bad > 1 and all(NOT_FOUND in problem.message for problem in bad):
            way = f"If the media lie in another folder, set model.data.image_folder. {way}"
        raise DataError(
            f"{counted(total.bad, 'bad record')}:\n{list_problems(bad)}\n"
            f"{way} `nemo-mm data check` lists them all."
        )
    share = total.left_out / max(total.records, 1)
    too_many = share > data.max_dropped_share
    if too_many and total.bad + total.left_out > data.skip_bad_records:
        verb = "gives" if total.left_out == 1 else "give"
        raise DataError(
            f"{counted(total.left_out, 'record')}, or {share:.1%}, {verb} no "
            f"sample:\n{list_problems(left_out)}\n"
            "Mend them, raise model.encoder_seq_length if they are too long, or allow more than "
            f"model.data.max_dropped_share={data.max_dropped_share}."
        )
    return total.bad + total.left_out * too_many


def list_problems(problems: Sequence[object], limit: int = _MOST_LISTED) -> str:
    lines = [f"  {problem}" for problem in problems[:limit]]
    if more := len(problems) - len(lines):
        lines.append(f"  and {more} more")
    return "\n".join(lines)


def unread_fields(unread: Mapping[str, int]) -> dict[UnreadField, int]:
    """Decode a counter of `ReadStats.unread`, the commonest field first."""
    return {UnreadField.of_key(key): count for key, count in Counter(unread).most_common()}


def check_unread(name: str, unread: Mapping[str, int]) -> None:
    """Raise if a file has an unread field that would change what is trained."""
    stopping = {f: count for f, count in unread_fields(unread).items() if f.level == "stop"}
    if not stopping:
        return
    described = " ".join(
        f"{field.name!r} ({counted(count, 'record')}) {field.cause}; to read it, use "
        f"{field.setting}."
        for field, count in list(stopping.items())[:_MOST_LISTED]
    )
    names = ",".join(dict.fromkeys(field.name for field in stopping))
    raise DataError(
        f"{name} has unread fields that would change what is trained. {described} "
        f"To train without them, set model.data.ignore_fields=[{names}]."
    )


def notes_on(warnings: Mapping[str, int], unread: Mapping[str, int]) -> list[str]:
    """Return a sentence for each warning, and for each unread field that may matter."""
    notes = [f"{text} ({counted(count, 'time')})" for text, count in warnings.items()]
    for field, count in unread_fields(unread).items():
        if field.level != "harmless":
            cause = f", though it {field.cause}" if field.cause else ""
            notes.append(
                f"The field {field.name!r} of {counted(count, 'record')} is not read{cause}. To "
                f"read it, use {field.setting}; to silence this, "
                f"model.data.ignore_fields=[{field.name}]."
            )
    return notes


def log_notes(warnings: Mapping[str, int], unread: Mapping[str, int]) -> None:
    notes = notes_on(warnings, unread)
    for note in notes[: 2 * _MOST_LISTED]:
        log.warning("%s", note)
    if notes[2 * _MOST_LISTED :]:
        log.warning("`nemo-mm data check` lists more such warnings.")
