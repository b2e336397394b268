import math
import random
from itertools import pairwise

import pytest
import torch

from nemo_mm.engine.shards import place


@pytest.mark.parametrize("seed", range(40))
def test_any_split_into_stretches_covers_the_whole_tensor_once(seed):
    rng = random.Random(seed)
    ranks, stacked = rng.randint(1, 3), rng.randint(1, 2)
    shape = (stacked * rng.randint(1, 4), *(rng.randint(1, 4) for _ in range(rng.randint(1, 3))))
    axis = 0 if stacked == 2 else rng.choice([0, 1])
    sizes = [size * ranks if at == axis else size for at, size in enumerate(shape)]
    limit = rng.randint(1, sizes[0]) if (stacked, axis) == (1, 0) else None
    whole = torch.arange(1.0, math.prod(sizes) + 1).view(sizes)
    rebuilt = torch.zeros_like(whole[:limit])
    for rank in range(ranks):
        local = torch.cat(
            [part.chunk(ranks, axis)[rank] for part in whole.chunk(stacked)]
        ).flatten()
        cuts = sorted([0, len(local), *rng.choices(range(len(local)), k=3)])
        placement = place("w", shape, axis, rank, ranks, stacked, limit)
        for start, stop in pairwise(cuts):
            for shard in placement.shards(local[start:stop], start):
                assert shard.whole_shape == rebuilt.shape
                rebuilt[shard.slices] += shard.data
    assert torch.equal(rebuilt, whole[:limit])
