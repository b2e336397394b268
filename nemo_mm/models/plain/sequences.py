"""Take a packed micro-batch apart again, since transformers' module takes no packed sequences."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.data.sample import Ids

# Longer sequences go alone. They gain little, and some RoPEs change with a call's longest one.
_LONGEST_PADDED = 1024
_LEAST_FILLED = 0.7


class Unpacked(NamedTuple):
    tokens: Ids
    """The sequence up to the last token that predicts a target."""
    rows: Ids
    """The positions that predict a target."""
    media: list[int]
    """The indices in the micro-batch of the media that it shows, in order."""


def unpack(batch: MicroBatch) -> Iterator[Unpacked]:
    """Yield each sequence that has targets, with any prefix that it shares."""
    features = np.full(len(batch.tokens), -1)
    features[batch.media_indices] = batch.feature_indices
    first_features = np.cumsum([0, *batch.media_features])[:-1]
    keys = np.arange(len(batch.tokens)) if batch.kv_indices is None else batch.kv_indices
    for number in np.unique(batch.target_sequences):
        predicting = batch.target_indices[batch.target_sequences == number]
        # The segment of its last such token attends to all of it, in rising order.
        segment = batch.cu_seqlens_q.searchsorted(predicting[-1], "right") - 1
        indices = keys[batch.cu_seqlens_kv[segment] : batch.cu_seqlens_kv[segment + 1]]
        indices = indices[indices <= predicting[-1]]
        starts = features[indices][np.isin(features[indices], first_features)]
        yield Unpacked(
            tokens=batch.tokens[indices],
            rows=indices.searchsorted(predicting),
            media=first_features.searchsorted(starts).tolist(),
        )


def of_like_length(sequences: Sequence[Unpacked]) -> list[list[int]]:
    """Group the sequences' numbers, so that each group can be padded to one length cheaply."""
    groups: list[list[int]] = []
    for at in sorted(range(len(sequences)), key=lambda at: -len(sequences[at].tokens)):
        longest = len(sequences[groups[-1][0]].tokens) if groups else np.inf
        if longest <= _LONGEST_PADDED and len(sequences[at].tokens) >= _LEAST_FILLED * longest:
            groups[-1].append(at)
        else:
            groups.append([at])
    return groups


def stacked(rows: Sequence[Ids]) -> Ids:
    """Stack arrays [1, tokens] to [sequences, most tokens], with zeros on the right."""
    longest = max(row.shape[1] for row in rows)
    return np.concatenate([np.pad(row, [(0, 0), (0, longest - row.shape[1])]) for row in rows])
