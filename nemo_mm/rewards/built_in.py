"""The built-in reward functions. They have TRL's signature, as users' own do."""

import importlib.util
import math
import re
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nemo_mm.config.rollout_schema import RewardFunctionsConfig, SamplingConfig
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.rewards.boxes import find_boxes, overlap, read_boxes

RewardFunction = Callable[..., Any]
Completions = Sequence[str | list[dict[str, Any]]]

_SOLUTION_COLUMNS = ("solution", "answer")
_BOX_COLUMNS = ("bbox", *_SOLUTION_COLUMNS)
NEEDED_COLUMNS: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("exact_match", "math", "cosine"), _SOLUTION_COLUMNS
)
NEEDED_COLUMNS["box_iou"] = _BOX_COLUMNS
"""The data must have one of these columns."""
_THINK_TAGS = ["<think>", "</think>"]
_ANSWER_TAGS = ["<answer>", "</answer>"]
_TAG = re.compile(r"</?(?:think|answer)>")
_FORMAT = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_PARSE_SECONDS, _VERIFY_SECONDS = 10, 5


def built_in_functions(settings: RewardFunctionsConfig) -> dict[str, RewardFunction]:
    sampling = settings if isinstance(settings, SamplingConfig) else SamplingConfig()
    limit = sampling.max_completion_length
    return {
        "exact_match": exact_match,
        "math": math_answer,
        "format": answer_format,
        "think_format": think_format,
        "box_iou": box_iou,
        "length": partial(length, limit, settings.soft_punish_cache or math.ceil(limit / 5)),
        "repetition": partial(repetition, settings.repetition_ngram_size),
        "cosine": partial(cosine, limit),
    }


def check_installed(name: str) -> None:
    if name in ("math", "cosine") and importlib.util.find_spec("math_verify") is None:
        raise ConfigError(f"The reward {name} needs math-verify: pip install 'nemo-mm[math]'.")


def exact_match(completions: Completions, **columns: Any) -> list[float | None]:
    """Give 1 if the final answer is the solution, or one of a list of solutions."""

    def matches(text: str, solution: Any) -> float:
        accepted = solution if isinstance(solution, list) else [solution]
        return float(normal_form(text) in map(normal_form, accepted))

    return _against(_SOLUTION_COLUMNS, matches, completions, columns)


def math_answer(completions: Completions, **columns: Any) -> list[float | None]:
    """Give 1 if an answer in LaTeX equals the solution, and None if that cannot be parsed."""
    return _against(_SOLUTION_COLUMNS, _is_equivalent, completions, columns)


def answer_format(completions: Completions) -> list[float]:
    """Give 1 for one `<think>` block, then one `<answer>` block, and nothing else."""
    return [
        float(_TAG.findall(text) == _THINK_TAGS + _ANSWER_TAGS and bool(_FORMAT.fullmatch(text)))
        for text in map(str.strip, _texts(completions))
    ]


def think_format(completions: Completions) -> list[float]:
    """Give 1 for a completion that begins with its only `<think>`, and closes it."""
    opening, closing = _THINK_TAGS
    return [
        float(text.startswith(opening) and text.count(opening) == 1 and closing in text)
        for text in _texts(completions)
    ]


def box_iou(completions: Completions, **columns: Any) -> list[float | None]:
    """Give the intersection over union of the answer's boxes and the record's."""

    def score(text: str, solution: Any) -> float:
        return overlap(find_boxes(final_answer(text)), read_boxes(solution))

    return _against(_BOX_COLUMNS, score, completions, columns)


def length(limit: int, margin: int, completion_ids: list[list[int]]) -> list[float]:
    """Give 0 up to `limit - margin` tokens, and from there down to -1 at `limit` (DAPO)."""
    return [min(max((limit - margin - len(ids)) / margin, -1.0), 0.0) for ids in completion_ids]


def repetition(size: int, completion_ids: list[list[int]]) -> list[float]:
    """Give minus the share of n-grams that repeat an earlier one."""

    def penalty(ids: list[int]) -> float:
        ngrams = [tuple(ids[at : at + size]) for at in range(len(ids) - size + 1)]
        return len(set(ngrams)) / len(ngrams) - 1 if ngrams else 0.0

    return list(map(penalty, completion_ids))


def cosine(
    limit: int, completions: Completions, completion_ids: list[list[int]], **columns: Any
) -> list[float | None]:
    """Give a right answer from 1 down to 0.5 as it grows, and a wrong one from -1 up to -0.5."""

    def scaled(is_right: float, count: int) -> float:
        size = 0.75 + 0.25 * math.cos(math.pi * min(count / limit, 1))
        return size if is_right else -size

    verdicts = zip(math_answer(completions, **columns), completion_ids, strict=True)
    return [None if right is None else scaled(right, len(ids)) for right, ids in verdicts]


def _texts(completions: Completions) -> list[str]:
    return [one if isinstance(one, str) else one[-1]["content"] for one in completions]


def _against(
    names: Sequence[str],
    score: Callable[[str, Any], float | None],
    completions: Completions,
    columns: dict[str, Any],
) -> list[float | None]:
    """Score each completion against the first of the named columns that its record has."""
    if not (given := [columns[name] for name in names if name in columns]):
        raise DataError(f"the data has no column {' or '.join(names)} to compare with; add one")
    scores = []
    for text, *values in zip(_texts(completions), *given, strict=True):
        solution = next((value for value in values if value is not None), None)
        scores.append(None if solution is None else score(text, solution))
    return scores


def final_answer(text: str) -> str:
    """Return what follows the reasoning, or only the part of it in the last `<answer>` block."""
    return text.rpartition("</think>")[2].rpartition("<answer>")[2].partition("</answer>")[0]


def normal_form(answer: Any) -> str:
    """Return the final or the boxed answer, without its case, spacing and last full stop."""
    if isinstance(answer, float) and answer.is_integer():  # as a column of mixed numbers holds 3
        answer = int(answer)
    text = final_answer(str(answer))
    text = [text, *_BOXED.findall(text)][-1]
    return " ".join(text.split()).removesuffix(".").casefold()


def _is_equivalent(text: str, solution: Any) -> float | None:
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limits use a signal, which only the main thread can receive.
    is_main = threading.current_thread() is threading.main_thread()
    parsing, verifying = (_PARSE_SECONDS, _VERIFY_SECONDS) if is_main else (None, None)
    if not (expected := parse(str(solution), parsing_timeout=parsing)):
        return None
    latex = LatexExtractionConfig(
        normalization_config=NormalizationConfig(units=True),
        boxed_match_priority=0,
        try_extract_without_anchor=False,
    )
    found = parse(text, [latex], extraction_mode="first_match", parsing_timeout=parsing)
    return float(verify(expected, found, timeout_seconds=verifying))
