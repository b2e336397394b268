"""M-RoPE: each token's position in time, in rows and in columns."""

import math
from collections.abc import Sequence

import numpy as np

from nemo_mm.data.sample import Ids, MediaItem, PlaceholderSpan
from nemo_mm.errors import DataError


def grid_positions(
    length: int, spans: Sequence[PlaceholderSpan], media: Sequence[MediaItem]
) -> Ids:
    """Return the positions [3, length] of one sequence, whose spans are in order.

    Text counts up on all three axes. A run of features spreads its grid out from the count so far,
    and the count goes on past the largest position in the run.
    """
    positions = np.tile(np.arange(length), (3, 1))
    for span in spans:
        item, end = media[span.media_index], span.start + span.length
        if not item.grid:
            continue
        if math.prod(item.grid) != span.length:
            raise DataError(f"a run of {span.length} features does not fill its grid {item.grid}")
        cells = np.indices(item.grid).reshape(3, -1)
        # As in transformers, the product is in float32: float64 would floor some times otherwise.
        cells[0] = cells[0].astype(np.float32) * np.float32(item.time_step)
        positions[:, span.start : end] = positions[0, span.start] + cells
        positions[:, end:] += cells.max() + 1 - span.length
    return positions
