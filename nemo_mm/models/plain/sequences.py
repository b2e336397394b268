"""Take a packed micro-batch apart again, since transformers' module gets one sequence a call."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.data.sample import Ids


class Unpacked(NamedTuple):
    tokens: Ids
    """The sequence up to the last token that predicts a target."""
    rows: Ids
    """The positions that predict a target."""
    targets: Ids
    media: list[int]
    """The indices in the micro-batch of the media that it shows, in order."""


def unpack(batch: MicroBatch) -> Iterator[Unpacked]:
    """Yield each sequence that has targets, with any prefix that it shares."""
    features = np.full(len(batch.tokens), -1)
    features[batch.media_indices] = batch.feature_indices
    first_features = np.cumsum([0, *batch.media_features])[:-1]
    keys = np.arange(len(batch.tokens)) if batch.kv_indices is None else batch.kv_indices
    for number in np.unique(batch.target_sequences):
        is_own = batch.target_sequences == number
        predicting = batch.target_indices[is_own]
        # The segment of its last such token attends to all of it, in rising order.
        segment = batch.cu_seqlens_q.searchsorted(predicting[-1], "right") - 1
        indices = keys[batch.cu_seqlens_kv[segment] : batch.cu_seqlens_kv[segment + 1]]
        indices = indices[indices <= predicting[-1]]
        starts = features[indices][np.isin(features[indices], first_features)]
        yield Unpacked(
            tokens=batch.tokens[indices],
            rows=indices.searchsorted(predicting),
            targets=batch.targets[is_own],
            media=first_features.searchsorted(starts).tolist(),
        )
