"""Work that is done once, or taken from a cache, changes no result."""

from pathlib import Path

import numpy as np
import pytest

from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.sample import IGNORE_INDEX, MediaItem, PlaceholderSpan, Sample
from tests.support import models
from tests.support.ranks import FROZEN_TOWER, TP2, curve, run_ranks, settings, train
from tests.support.samples import noise_image, record, write_records

CACHED = (
    FROZEN_TOWER,
    "model.data.cache_dir=cache",
    "model.data.feature_cache_gib=1",
    "trainer.max_steps=6",
)


def relatives(seed):
    """Sequences that begin alike for any length, with the same or another picture."""
    rng, samples = np.random.default_rng(seed), []
    stem = rng.integers(0, 300, 70)
    for _ in range(6):
        tokens = np.append(stem[: rng.integers(38, 70)], rng.integers(0, 300, rng.integers(0, 9)))
        labels = np.where(rng.random(len(tokens)) < 0.5, tokens, IGNORE_INDEX)
        samples.append(
            Sample(
                tokens,
                labels,
                [MediaItem("image", str(rng.integers(2)), 1, 32, 32)],
                [PlaceholderSpan(0, 20, 16)],
            )
        )
    return list(enumerate(samples))


def _shared_and_not(overrides):
    batches = [
        collate(relatives(seed), share_prefixes=shares)
        for seed in range(10)
        for shares in (True, False)
    ]
    for batch in batches:
        batch.pixels.extend(
            np.array(noise_image(int(media_item.source), 32, 32))[None]
            for media_item in batch.media
        )
    with models.built(overrides) as (_, _, model):
        return models.forward(model, batches), [batch.stats().tokens for batch in batches]


def test_common_starts_are_computed_once(mixed_data):
    ((outputs, rows),) = run_ranks(1, _shared_and_not, settings("run", mixed_data))
    for shared, separate in zip(outputs[::2], outputs[1::2], strict=True):
        np.testing.assert_allclose(shared, separate, atol=1e-5)
    assert sum(rows[::2]) < sum(rows[1::2]) / 2


def test_a_long_system_text_is_shared_in_training(mixed_data):
    system = "model.data.conv_template=v1", "model.micro_batch_tokens=4096"
    shared, separate = (
        train(f"run_{on}", mixed_data, *system, f"model.data.share_starts={on}")
        for on in ("true", "false")
    )
    assert curve(shared) == pytest.approx(curve(separate), rel=1e-4)
    assert (
        operations(shared) < 0.6 * operations(separate)
        and shared[0]["tokens"] == separate[0]["tokens"]
    )


def operations(metrics):
    return sum(line["model_flops_per_second"] * line["step_seconds"] for line in metrics)


def features():
    return sorted(Path("cache/features").glob("*/*/*.entry"))


@pytest.mark.slow_matrix(every=2)
@pytest.mark.parametrize(
    "layout", [(1,), (2, TP2, "trainer.precision=bf16")], ids=["one", "tp2_bf16"]
)
def test_cached_features_give_the_same_run(layout, mixed_data):
    def run(name, *more):
        return train(name, mixed_data, *CACHED, *layout[1:], *more, ranks=layout[0])

    plain, cold = run("plain", "model.data.feature_cache_gib=0"), run("cold")
    features()[0].write_bytes(features()[0].read_bytes()[:200])
    warm = run("warm")
    assert curve(cold) == pytest.approx(curve(plain), rel=1e-5) and curve(warm) == pytest.approx(
        curve(plain), rel=1e-5
    )
    assert operations(warm) < operations(cold) < operations(plain)


def test_the_key_is_complete_and_the_size_is_limited():
    data = write_records("a.json", [record("<image>Why?", "So.", image="0.png")])
    changes = (
        "model.seed=1",
        "model.seed=2",
        "model.data.image_aspect_ratio=pad",
        "model.mm_cfg.vision_encoder.vision_select_layer=-1",
    )
    noise_image(0).save("0.png")
    for count, change in enumerate(changes, 1):
        train(f"run{count}", data, *CACHED, "trainer.max_steps=1", change)
        assert len(features()) == count
    noise_image(1).save("0.png")
    train("edited", data, *CACHED, "trainer.max_steps=1", changes[0])
    size = sum(path.stat().st_size for path in features())
    train(
        "full",
        data,
        *CACHED,
        "trainer.max_steps=1",
        f"model.data.feature_cache_gib={(size + 99) / 2**30:.12f}",
    )
    assert len(features()) == 5
