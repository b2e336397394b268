"""Convert a table's row that compares two videos made for one prompt."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nemo_mm.config.preference_schema import RewardConfig
from nemo_mm.data.conversation import PLACEHOLDERS, Conversation, Message
from nemo_mm.data.pairs import REWARD_TOKENS
from nemo_mm.errors import DataError
from nemo_mm.utils.console import quoted

COLUMNS = ("path_a", "path_b")
TIE, INVALID = 0, 22
_LABELS = {"A": 1, "B": -1, "same": TIE}
_NAMES = {"VQ": "visual quality", "MQ": "motion quality", "TA": "match with the prompt"}
_RUBRICS = {
    "VQ": "Visual quality: are the frames sharp, well lit and free of distorted things?",
    "MQ": "Motion quality: is there movement, and is it smooth, steady and physically plausible?",
    "TA": "Match with the prompt: do subjects, actions, setting and style follow it?",
}


def question(prompt: str, settings: RewardConfig) -> str:
    """Return the question that a reward model is asked about a video.

    With reward tokens, the prompt comes after the first two, which then cannot depend on it.
    """
    aspects = " and ".join(_NAMES[name] for name in settings.eval_dim)
    rubrics = list(_RUBRICS.values())
    made_for = f"The video was made for this prompt: {prompt}"
    marked = [f"{rubric} {token}" for rubric, token in zip(rubrics, REWARD_TOKENS, strict=True)]
    lines = {
        "none": [prompt],
        "simple": [made_for, f"Rate its {aspects}."],
        "video_score": [made_for, f"Score its {aspects}, from 1 (bad) to 5 (perfect)."],
        "detailed": ["Judge the video in three respects.", *rubrics[:2], made_for, rubrics[2]],
        "detailed_special": [
            "Judge the video in three respects.",
            *marked[:2],
            made_for,
            marked[2],
        ],
    }
    return "\n".join([PLACEHOLDERS["video"], *lines[settings.prompt_template_type]])


def ratings(row: Mapping[str, Any], dimensions: Sequence[str]) -> list[list[float]]:
    """Return the labels, A's opinion scores and B's, each per dimension.

    The row's column names are in lower case.
    """
    columns = []
    for name in map(str.lower, dimensions):
        names = [f"mos_{side}_{name}" for side in "ab"]
        scores = [_score(row, column) for column in names] if row.keys() >= {*names} else [0.0, 0.0]
        columns.append([_LABELS.get(str(row.get(name)).strip(), INVALID), *scores])
    return [list(values) for values in zip(*columns, strict=True)]


def convert(row: Mapping[str, Any], settings: RewardConfig) -> Conversation:
    for name in (*COLUMNS, "prompt"):
        if not isinstance(row.get(name), str) or (name in COLUMNS and not row[name].strip()):
            raise DataError(f"{name!r} is missing or empty")
    return Conversation(
        prompt=[Message("user", question(row["prompt"], settings))],
        response=[],
        videos=[row[name] for name in COLUMNS],
        ratings=ratings(row, settings.eval_dim),
    )


def _score(row: Mapping[str, Any], column: str) -> float:
    """Return the opinion score in a column, or 0 if it is absent."""
    try:
        score = float(str(row[column] or "").strip().replace(",", ".") or 0)
    except ValueError:
        score = -1.0
    if math.isnan(score):
        return 0.0
    if score and not 1 <= score <= 5:
        raise DataError(f"{column!r} must be a score from 1 to 5, not {quoted(row[column])}")
    return score
