"""Positions and masks that follow from where an image's features lie in a packed sequence."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.sample import MediaItem, PlaceholderSpan, Sample
from tests.support import tiny_families
from tests.support.ranks import run_ranks

WIDE = MediaItem("image", "wide.png", 1, grid=(1, 2, 5))
TALL = MediaItem("image", "tall.png", 1, grid=(1, 5, 2))
CLIP = MediaItem("video", "clip.mkv", 12, grid=(6, 2, 2), time_step=2.5)


def sample_of(*parts, answers=()):
    """Join lengths of text, whose ids count up, and media items, whose ids are all 0."""
    tokens, media, spans = [], [], []
    for part in parts:
        if isinstance(part, MediaItem):
            spans.append(PlaceholderSpan(len(media), len(tokens), int(np.prod(part.grid))))
            media.append(part)
            tokens += [0] * spans[-1].length
        else:
            tokens += range(len(tokens) + 1, len(tokens) + 1 + part)
    starts = tuple(len(tokens) - length for length in answers)
    return Sample(np.array(tokens), np.array(tokens), media, spans, starts)


SAMPLES = [
    sample_of(20, WIDE),  # it was cut, and its last feature is a target only
    sample_of(20, WIDE, 3, CLIP, 4),
    sample_of(9),
    sample_of(20, WIDE, 3, TALL, 6),
    sample_of(2, CLIP, 1, TALL, 14, answers=(11, 5)),
]


def sequences_of(samples):
    """Return the pack, and for each sequence its sample, its rows there, and its token indices."""
    pack = collate(list(enumerate(samples)), share_prefixes=True)
    keys = np.split(pack.kv_indices, pack.cu_seqlens_kv[1:-1])
    sequences = [(sample, rows[:-1]) for sample in samples for rows in sample.sequences()]
    return pack, [(*sequence, found) for sequence, found in zip(sequences, keys[:-1], strict=True)]


def run_of(sample):
    """Return for each token the number of its run, or -1 for text."""
    runs = np.full(len(sample.tokens), -1)
    for span in sample.placeholders:
        runs[span.start : span.start + span.length] = span.media_index
    return runs


def test_pictures_keep_their_three_positions_in_packs_and_after_shared_prompts():
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(tiny_families.qwen("qwen2_5_vl")[0])
    pack, sequences = sequences_of(SAMPLES)
    assert len(pack.kv_indices) > len(pack.tokens) + 50
    is_current = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
    for sample, rows, token_indices in sequences:
        if CLIP in sample.media and not is_current:  # there, text overlaps a long video's times
            continue
        whole = np.append(rows, rows[-1] + 1)
        kinds = np.array([*(1 + (item.kind == "video") for item in sample.media), 0])
        grids = {
            f"{kind}_grid_thw": torch.tensor(
                [np.multiply(m.grid, (1, 2, 2)).tolist() for m in sample.media if m.kind == kind]
            )
            for kind in ("image", "video")
        }
        expected, _ = model.get_rope_index(
            torch.tensor(sample.tokens[whole])[None],
            torch.tensor(kinds[run_of(sample)[whole]])[None],
            second_per_grid_ts=torch.tensor([CLIP.time_step / 2]),
            **grids,
        )
        assert pack.grid_positions[:, token_indices].tolist() == expected[:, 0, :-1].tolist()


@pytest.mark.parametrize(
    "other",
    [WIDE._replace(source="other.png"), WIDE._replace(grid=(1, 5, 2)), WIDE._replace(time_step=2)],
    ids=["picture", "grid", "time_step"],
)
def test_equal_ids_share_no_start_past_media_that_differ(other):
    samples = [sample_of(20, item, 30) for item in (WIDE, other, WIDE)]
    assert samples[0].tokens.tolist() == samples[1].tokens.tolist()
    pack = collate(list(enumerate(samples)), alignment=1, share_prefixes=True)
    assert np.diff(pack.cu_seqlens_q).tolist() == [59, 39]
    assert pack.media == [WIDE, other]


def _attend(pack, heads, windows):
    from nemo_mm.engine.attention import AttentionSettings, PackedAttention, Segments
    from nemo_mm.engine.device_batch import DeviceBatch

    segments, outputs = Segments.of(DeviceBatch(pack, torch.device("cpu"))), []
    for window in windows:
        settings = AttentionSettings(kernel="sdpa", scale=1, window=window, two_way_images=True)
        attention = PackedAttention(settings, SimpleNamespace(attention_dropout=0), 1)
        given = torch.from_numpy(heads)[:, :, None, None]
        outputs.append(attention(*given, None, packed_seq_params=segments)[:, 0].numpy())
    return outputs


def test_an_images_tokens_see_each_other_whatever_the_window_and_the_shared_start():
    pack, sequences = sequences_of(SAMPLES)
    heads = np.random.default_rng(0).normal(size=(3, len(pack.tokens), 4))
    windows = (None, 3, 16)
    for window, output in zip(windows, run_ranks(1, _attend, pack, heads, windows)[0], strict=True):
        for sample, rows, token_indices in sequences:
            runs, places = run_of(sample)[rows], np.arange(len(rows))
            distance = places[:, None] - places
            visible = (distance >= 0) | ((runs[:, None] == runs) & (runs >= 0))
            visible &= distance < (window or len(rows))
            query, key, value = heads[:, token_indices]
            weights = np.exp(query @ key.T) * visible
            expected = weights / weights.sum(1, keepdims=True) @ value
            np.testing.assert_allclose(output[token_indices], expected, atol=1e-9)
