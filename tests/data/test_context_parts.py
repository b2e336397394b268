"""The context ranks' parts of a micro-batch together attend exactly as the whole does."""

import numpy as np
import pytest

from nemo_mm.data.batches.context_parts import context_part
from nemo_mm.data.batches.frame_shares import deal_to_stages, share_frames
from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.batches.plan import BatchLimits
from nemo_mm.data.sample import MediaItem, PlaceholderSpan, Sample


def random_sample(rng):
    """Samples often begin alike, and then show one of three images."""
    before, image, after = int(rng.choice([3, 20])), int(rng.integers(3)), int(rng.integers(2, 60))
    features = 9 + 20 * image
    tokens = np.concatenate([np.ones(before + features, np.int64), rng.integers(2, 9, after)])
    media = [MediaItem("image", f"{image}.png", 1, 8, 8)]
    return Sample(tokens, tokens, media, [PlaceholderSpan(0, before, features)])


def keys_of_each_token(batch):
    kv_indices = np.arange(len(batch.tokens)) if batch.kv_indices is None else batch.kv_indices
    for at, queries in enumerate(np.diff(batch.cu_seqlens_q)):
        keys = kv_indices[batch.cu_seqlens_kv[at] : batch.cu_seqlens_kv[at + 1]]
        yield from (keys[: len(keys) - queries + 1 + query] for query in range(queries))


@pytest.mark.parametrize("seed", range(30))
def test_each_token_lies_on_one_rank_and_sees_the_same_keys(seed):
    rng = np.random.default_rng(seed)
    ranks, limits = int(rng.integers(2, 9)), BatchLimits(tokens=0, attention_cost=rng.random())
    samples = [random_sample(rng) for _ in range(rng.integers(6))]
    whole = collate(
        list(enumerate(samples)), int(rng.choice([2, 8])) * ranks, share_prefixes=bool(seed % 2)
    )
    parts = [context_part(whole, rank, ranks, limits) for rank in range(ranks)]
    owns = [np.flatnonzero(part.own_index >= 0) for part in parts]
    gathered, expected = np.concatenate(owns), list(keys_of_each_token(whole))
    assert sorted(gathered) == list(range(len(whole.tokens)))
    features, run_ends = {}, {}
    for own, part in zip(owns, parts, strict=True):
        batch = part.batch
        assert (batch.positions == whole.positions[own]).all()
        for token, keys in zip(own, keys_of_each_token(batch), strict=True):
            assert gathered[keys].tolist() == expected[token].tolist()
        features |= dict(zip(own[batch.media_indices], batch.feature_indices, strict=True))
        for (start, length), tail in zip(batch.image_runs, part.run_tails, strict=True):
            piece = own[start : start + length]
            run_ends |= dict.fromkeys(piece, np.append(piece, gathered[tail])[-1] + 1)
    assert features == dict(zip(whole.media_indices, whole.feature_indices, strict=True))
    runs = whole.image_runs
    assert run_ends == {at: start + n for start, n in runs for at in range(start, start + n)}
    assert sum(part.batch.padding for part in parts) == whole.padding


@pytest.mark.parametrize("seed", range(10))
def test_the_stages_get_each_frame_once_and_equally_many(seed):
    rng = np.random.default_rng(seed)
    media = [
        [MediaItem("video", None, int(n), 8, 8) for n in rng.integers(1, 65, rng.integers(3))]
        for _ in range(5)
    ]
    shares = [share_frames(items, 2)[seed % 2] for items in media]
    dealt = deal_to_stages(media, shares, 4)
    assert [[frame for frames in of_batch for frame in frames] for of_batch in dealt] == shares
    assert np.ptp([sum(len(of_batch[stage]) for of_batch in dealt) for stage in range(4)]) <= 1
