"""The built-in metrics. Each scores one answer against one record, from 0 to 1."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from nemo_mm.errors import DataError
from nemo_mm.rewards.boxes import find_boxes, overlap, read_boxes
from nemo_mm.rewards.built_in import final_answer, normal_form
from nemo_mm.utils.console import quoted

_NUMBER_TOLERANCE = 0.05
_LEAST_SIMILARITY = 0.5
_AGREEING_PEOPLE = 3
_NUMBER = re.compile(r"[$€£]?(-?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?)(%?)")
_OPTION = re.compile(r"^\(?([A-Z])[.)] +(.+)$", re.MULTILINE)
# A letter counts only where it cannot be a word, as "A" is in "A cat".
_OPENING_LETTER = re.compile(r"\W*([A-Z])(?:[.):\]*]|\s*$)")
_NAMED_LETTER = re.compile(r"(?i:answer|option|choice)(?i: is)?\W+([A-Z])(?:[.,):\]*]|\s*$)", re.M)
# Scripts that put no spaces between words count by the character.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+")
_VQA_PUNCTUATION = re.compile(r"""[;/\[\]"{}()=+\\_\-><@`,?!]""")
_VQA_WORDS = dict.fromkeys(("a", "an", "the"), "") | {"none": "0"}
_VQA_WORDS |= {
    word: str(number)
    for number, word in enumerate("zero one two three four five six seven eight nine ten".split())  # noqa: SIM905
}


class Truth(NamedTuple):
    """What a record says is right."""

    question: str
    expected: str
    """Its one answer, or "" if it has none."""
    listed: list[str]
    """Its list of answers, if it has one."""
    box: Any = None

    @property
    def accepted(self) -> list[str]:
        """Beside a single answer, a list may as well hold a question's options."""
        return [self.expected] if self.expected.strip() else self.listed


def exact_match(answer: str, truth: Truth) -> float | None:
    return _best(lambda expected: answer == expected.strip(), truth.accepted)


def relaxed_match(answer: str, truth: Truth) -> float | None:
    """Ignore case, spacing and a last full stop. As in ChartQA, a number may be off by 5%."""

    def matches(expected: str) -> bool:
        found, wanted = normal_form(answer), normal_form(expected)
        pairs = ((one, other) for one in _readings(found) for other in _readings(wanted))
        return found == wanted or any(
            abs(one - other) <= _NUMBER_TOLERANCE * abs(other) for one, other in pairs
        )

    return _best(matches, truth.accepted)


def multiple_choice(answer: str, truth: Truth) -> float | None:
    options = {letter: normal_form(text) for letter, text in _OPTION.findall(truth.question)}

    def matches(expected: str) -> bool:
        if (right := _choice(expected, options)) is None:
            raise DataError(
                f"its answer {quoted(expected)} is neither a letter nor one of the question's "
                "options, which must stand on lines such as `A. red`"
            )
        return _choice(answer, options) == right

    return _best(matches, truth.accepted)


def vqa_accuracy(answer: str, truth: Truth) -> float | None:
    """Give 1 if three people gave the answer, as a mean over each person being left out."""
    people, found = truth.listed or truth.accepted, _vqa_form(final_answer(answer))
    agrees = [_vqa_form(one) == found for one in people]
    if len(agrees) <= _AGREEING_PEOPLE:  # the formula could never reach 1
        return float(any(agrees)) if agrees else None
    return sum(min((sum(agrees) - own) / _AGREEING_PEOPLE, 1) for own in agrees) / len(agrees)


def anls(answer: str, truth: Truth) -> float | None:
    """Give the normalised Levenshtein similarity if it is above a half, as in DocVQA."""
    from rapidfuzz.distance import Levenshtein

    def similarity(expected: str) -> float:
        texts = (" ".join(final_answer(text).lower().split()) for text in (answer, expected))
        value = Levenshtein.normalized_similarity(*texts)
        return value if value > _LEAST_SIMILARITY else 0.0

    return _best(similarity, truth.listed or truth.accepted)


def rouge_l(answer: str, truth: Truth) -> float | None:
    """Give the F1 score of the longest common subsequence of words, without stemming."""
    from rapidfuzz.distance import LCSseq

    def score(expected: str) -> float:
        found, wanted = (_WORD.findall(final_answer(text).lower()) for text in (answer, expected))
        return 2 * LCSseq.similarity(found, wanted) / max(len(found) + len(wanted), 1)

    return _best(score, truth.listed or truth.accepted)


def box_iou(answer: str, truth: Truth) -> float | None:
    given = (truth.box, truth.expected.strip() or None, truth.listed or None)
    if (true := next((one for one in given if one is not None), None)) is None:
        return None
    true = f"[{', '.join(true)}]" if true is truth.listed else true
    return overlap(find_boxes(final_answer(answer)), read_boxes(true))


def json_match(answer: str, truth: Truth) -> float | None:
    """Give the share of right values, among the fields that either side has."""

    def score(expected: str) -> float:
        if (value := _first_json(expected)) is None:
            raise DataError(f"its answer {quoted(expected)} holds no JSON object or list")
        wanted, found = dict(_leaves(value)), dict(_leaves(_first_json(answer)))
        return len(wanted.items() & found.items()) / len(wanted.keys() | found.keys())

    return _best(score, truth.accepted)


def _best(score: Callable[[str], float], right_answers: list[str]) -> float | None:
    return max((float(score(one)) for one in right_answers), default=None)


def _readings(text: str) -> list[float]:
    """Return the numbers that a text may stand for: none, one, or two for a percentage."""
    match = _NUMBER.fullmatch(text)
    if not match or not match[1].strip("-"):
        return []
    value = float(match[1].replace(",", ""))
    return [value, value / 100] if match[2] else [value]


def _choice(text: str, options: dict[str, str]) -> str | None:
    """Return the letter of the option that a text chooses, or None if that is not clear."""
    text, normal = final_answer(text), normal_form(text)
    if len(normal) == 1 and normal.upper() in (options or "ABCDEFGHIJ"):
        return normal.upper()
    letters = [letter for letter, option in options.items() if option == normal]
    letters += _NAMED_LETTER.findall(text)[-1:]
    letters += [opening[1]] if (opening := _OPENING_LETTER.match(text)) else []
    mentioned = [
        letter
        for letter, option in options.items()
        if re.search(rf"(?<!\w){re.escape(option)}(?!\w)", normal)
    ]
    letters += mentioned if len(mentioned) == 1 else []
    return next((letter for letter in letters if letter in options or not options), None)


def _vqa_form(text: str) -> str:
    """Normalise as the VQA challenge does, but drop apostrophes where it would restore them."""
    text = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)|'", "", text.lower())
    words = (_VQA_WORDS.get(word, word) for word in _VQA_PUNCTUATION.sub(" ", text).split())
    return " ".join(filter(None, words))


def _first_json(text: str) -> Any:
    """Return the object or the list at the first bracket. A fence or a sentence may go before."""
    if start := re.search(r"[\[{]", text := final_answer(text)):
        with suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, start.start())[0]
    return None


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each value with its path. 12.5 equals "12.50", and case and spacing do not count."""
    if isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, key))
        return
    text = " ".join(str(value).split()).casefold()
    # A code such as "007", or an id with more digits than a float has, is no number.
    is_number = re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", text)
    yield path, float(text) if is_number else text


BUILT_IN: dict[str, Callable[[str, Truth], float | None]] = {
    metric.__name__: metric
    for metric in (
        *(exact_match, relaxed_match, multiple_choice, vqa_accuracy),
        *(anls, rouge_l, box_iou, json_match),
    )
}
