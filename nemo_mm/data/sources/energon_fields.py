"""Follow Energon's field maps, and turn its types of sample into records that we know.

A type is told by its fields and not by its class, so a project's own class needs no code.
"""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.conversation import PLACEHOLDERS
from nemo_mm.data.formats.media_fields import kind_of
from nemo_mm.data.formats.parts import join_parts
from nemo_mm.data.sources.tar_records import MediaParts, PartsToRecord, decode_part
from nemo_mm.data.sources.tar_samples import TarSample
from nemo_mm.errors import DataError
from nemo_mm.utils.console import counted, quoted, shorten

_OUR_NAMES = {"imgs": "images", "label_name": "caption"}
_OPTIONAL = ("imgs", "images", "videos", "audios", "answer_weights")
_STEP = re.compile(r"[^[\]]+")


class SampleToRecord:
    def __init__(self, field_map: Mapping[str, str] | None, dataset: DatasetConfig) -> None:
        self._field_map, self._encoding = field_map or {}, dataset.encoding
        self._by_part_names = PartsToRecord(dataset)

    def __call__(self, sample: TarSample) -> dict[str, Any]:
        fields = self._mapped(sample) if self._field_map else self._by_part_names(sample)
        record = {_OUR_NAMES.get(name, name): value for name, value in fields.items()}
        if isinstance(record.get("conversation"), dict):  # the messages and what goes with them
            whole = record.pop("conversation")
            record = whole | {name: value for name, value in record.items() if value}
        if "sequence" in record:
            _read_sequence(record, MediaParts(sample.key, sample.parts))
        if "context" in record and not record.keys() & {"question", "prompt", "instruction"}:
            record["question"] = record.pop("context")
        if "correct_choice_idx" in record:
            _read_choices(record)
        elif "answers" in record and "answer" not in record:
            record["answer"] = _best_answer(
                record.pop("answers"), record.pop("answer_weights", None)
            )
        return record

    def _mapped(self, sample: TarSample) -> dict[str, Any]:
        decoded: dict[str, Any] = {}

        def look_up(place: str) -> Any:
            """Follow `json[a][0]`."""
            part, *steps = _STEP.findall(place.strip()) or [""]
            if (part := part.lower()) not in decoded:
                decoded[part] = decode_part(part, sample.parts[part], self._encoding)
            value = decoded[part]
            for step in steps:
                value = value[int(step) if isinstance(value, list) else step]
            return value

        fields = {}
        for name, places in self._field_map.items():
            for place in places.split(","):
                with suppress(LookupError, ValueError, TypeError):
                    fields[name] = look_up(place)
                    break
            if name not in fields and name not in _OPTIONAL:
                raise DataError(
                    f"the `field_map` expects {name!r} at {places!r}, which is not there; its "
                    f"parts are {', '.join(sample.parts)}"
                )
        return fields


def _read_sequence(record: dict[str, Any], media: MediaParts) -> None:
    """Make one document of texts and media. An item such as `0.jpg` stands for that part."""
    sequence = record.pop("sequence")
    texts, items = [], {kind: list[bytes]() for kind in PLACEHOLDERS}
    for item in sequence if isinstance(sequence, list) else [sequence]:
        if not isinstance(item, str | bytes):
            raise DataError(f"'sequence' must hold texts and media, not {quoted(item)}")
        kind = kind_of(item)
        if kind and isinstance(content := media.fill_in(item, is_reference=True), bytes):
            items[kind].append(content)
            texts.append(PLACEHOLDERS[kind])
        elif kind and isinstance(item, str) and not re.search(r"\s|://", item):
            raise DataError(f"'sequence' names {quoted(item)}, which is none of its parts")
        elif isinstance(item, str):
            texts.append(item)
    for kind, listed in items.items():
        if listed:
            record.pop(kind, None)
            record[f"{kind}s"] = listed
    record["text"] = join_parts(texts)


def _read_choices(record: dict[str, Any]) -> None:
    """List the options under the question, and answer with the right one's letter."""
    choices, index = record.pop("choices", None), str(record.pop("correct_choice_idx"))
    if not isinstance(choices, list) or len(choices) > len(ascii_uppercase):
        raise DataError(f"'choices' must be a list of up to 26 options, not {quoted(choices)}")
    if index not in map(str, range(len(choices))):
        raise DataError(
            f"'correct_choice_idx' is {shorten(index, 20)}, which is none of "
            f"{counted(len(choices), 'option')}, counted from 0"
        )
    if not isinstance(question := record.get("question"), str):
        raise DataError(f"'context' must be the question's text, not {quoted(question)}")
    lines = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, choices, strict=False)]
    if not all(line in question for line in lines):
        record["question"] = "\n".join([question, *lines])
    record["answer"] = ascii_uppercase[int(index)]


def _best_answer(answers: Any, weights: Any) -> Any:
    """Return the answer with the most weight, or the commonest. Of equals, the first counts."""
    if not isinstance(answers, list):
        return answers
    if not answers or not all(isinstance(answer, str | int | float) for answer in answers):
        raise DataError(f"'answers' must list one or more texts, not {quoted(answers)}")
    weights = [1] * len(answers) if weights is None else weights
    are_numbers = isinstance(weights, list) and all(isinstance(w, int | float) for w in weights)
    if not are_numbers or len(weights) != len(answers):
        raise DataError(f"'answer_weights' must be a number for each answer, not {quoted(weights)}")
    totals = Counter[Any]()
    for answer, weight in zip(answers, weights, strict=True):
        totals[answer] += weight
    return totals.most_common(1)[0][0]
