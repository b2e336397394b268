"""Join two sequences into one sample, for DPO and for reward models."""

from dataclasses import replace

import numpy as np

from nemo_mm.config.preference_schema import DIMENSIONS, PairLimits
from nemo_mm.data.sample import IGNORE_INDEX, Ids, Sample
from nemo_mm.errors import DataError

MISMATCHED = "mismatched"
"""The variant of a micro-batch in which each prompt has its partner's answer."""
PAIRED = "paired"
"""The variant in which each prompt has its own answer, and then its partner's."""
REWARD_TOKENS = [f"<|{name}_reward|>" for name in DIMENSIONS]


def truncate_side(prompt: Ids, answer: Ids, limits: PairLimits) -> tuple[Ids, Ids]:
    prompt = prompt[-(limits.max_prompt_length or len(prompt)) :]
    answer = answer[: limits.max_completion_length]
    if limits.max_length is None:
        return prompt, answer
    if limits.truncation_mode == "keep_start":
        return prompt[: limits.max_length], answer[: max(limits.max_length - len(prompt), 0)]
    excess = max(len(prompt) + len(answer) - limits.max_length, 0)
    return prompt[excess:], answer[max(excess - len(prompt), 0) :]


def join_sides(sides: list[Sample], shared: int) -> Sample:
    """Join a pair's sides. The first `shared` tokens, which then hold all media, are kept once."""
    first, second = sides
    start, media = len(first.tokens), len(first.media)
    moved = [
        span._replace(media_index=span.media_index + media, start=span.start + start)
        for span in second.placeholders
    ]
    labels = np.concatenate([first.labels, second.labels[shared:]])
    # Nothing predicts a sequence's first token.
    labels[start] = labels[start] if shared else IGNORE_INDEX
    return Sample(
        np.concatenate([first.tokens, second.tokens[shared:]]),
        labels,
        first.media + ([] if shared else second.media),
        first.placeholders + ([] if shared else moved),
        answer_starts=(shared, start),
        was_cut=first.was_cut or second.was_cut,
    )


def mark_scored_tokens(sample: Sample, pooling: str, reward_ids: list[int]) -> Sample:
    """Label the tokens that a reward head scores.

    The head reads the tokens that have a label after them; a label names the dimension.
    One more token is appended, since a sequence's last token is not computed.
    """
    labels = np.full(len(sample.tokens) + 1, IGNORE_INDEX)
    if pooling != "special":
        labels[1 if pooling == "mean" else -1 :] = 0
    else:
        for dimension, token in enumerate(reward_ids):
            if len(indices := np.flatnonzero(sample.tokens == token)) != 1:
                raise DataError(
                    f"the text must hold {REWARD_TOKENS[dimension]} once, not {len(indices)} times"
                )
            labels[indices + 1] = dimension
    return replace(sample, tokens=np.append(sample.tokens, sample.tokens[-1]), labels=labels)
