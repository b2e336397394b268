"""Which samples a step takes depends on the seed and the step alone."""

from collections import Counter

import numpy as np
import pytest

from nemo_mm.data.batches.loader import BatchLoader
from nemo_mm.data.batches.plan import BatchLimits, plan_step
from nemo_mm.data.order import SampleOrder
from nemo_mm.errors import ConfigError, DataError
from tests.support import datasets
from tests.support.ranks import train
from tests.support.samples import record, write_records


def random_layout(rng):
    return BatchLimits(
        ranks=int(rng.integers(1, 9)),
        tokens=int(rng.integers(20, 400)),
        frames=int(rng.integers(1, 9)),
        samples=rng.choice([None, 1, 3]),
        count_multiple=int(rng.integers(1, 5)),
        attention_cost=rng.random() / 100,
        frame_cost=rng.random() * 50,
    )


@pytest.mark.parametrize("seed", range(40))
def test_each_sample_appears_once_per_epoch_under_any_layout(seed):
    rng = np.random.default_rng(seed)
    size, batch, layout = int(rng.integers(1, 90)), int(rng.integers(1, 40)), random_layout(rng)
    lengths, frames = rng.integers(1, 300, size), rng.integers(0, 4, size)
    order, stream = SampleOrder([np.arange(size)], None, seed, shuffle=True), []
    for position in range(0, 3 * size, batch):
        taken = order.take(position, batch)
        plan = plan_step(lengths[taken], frames[taken], layout)
        packs = [pack for rank in plan for pack in rank]
        assert sorted(at for pack in packs for at in pack) == list(range(batch))
        assert len(plan) == layout.ranks and len(set(map(len, plan))) == 1
        assert len(plan[0]) % layout.count_multiple == 0
        for pack in (taken[pack] for pack in packs if len(pack) > 1):
            if layout.samples:
                assert len(pack) <= layout.samples
            else:
                assert lengths[pack].sum() <= layout.tokens and frames[pack].sum() <= layout.frames
        stream += taken.tolist()
    epochs = [stream[at * size : (at + 1) * size] for at in range(3)]
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    assert size < 10 or epochs[0] != epochs[1]
    assert order.take(0, len(stream)).tolist() == stream


def test_the_order_is_the_same_in_every_release():
    order = SampleOrder([np.arange(8)], None, 1234, shuffle=True)
    assert order.take(0, 16).tolist() == [2, 0, 7, 6, 1, 4, 5, 3, 4, 0, 3, 6, 5, 7, 2, 1]


@pytest.mark.parametrize("seed", range(20))
def test_a_blend_keeps_to_its_weights_at_every_step(seed):
    rng = np.random.default_rng(seed)
    sets = np.split(np.arange(60), [7, 25])
    weights = [*rng.random(2) + 0.05, rng.choice([0, 1.0])]
    order, drawn = SampleOrder(sets, weights, seed, shuffle=True), Counter()
    for step in range(40):
        drawn.update(order.take(step * 5, 5).tolist())
        for items, weight in zip(sets, weights, strict=True):
            counts = [drawn[item] for item in items]
            assert abs(sum(counts) - 5 * (step + 1) * weight / sum(weights)) < 1.5
            assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("count", [3, 65, 500])
def test_a_blend_of_many_datasets_draws_each_sample_when_it_is_due(count):
    weights = np.random.default_rng(count).integers(0, 9, count) + np.eye(count)[0]
    due = [
        ((draw + 0.5) / (weight / weights.sum()), dataset)
        for dataset, weight in enumerate(weights)
        for draw in range(int(3000 * weight / weights.sum()))
    ]
    expected = [dataset for _, dataset in sorted(due)]
    order = SampleOrder(np.arange(count)[:, None], list(weights), 0, shuffle=True)
    for start in range(0, 2000, 125):
        assert order.take(start, 125).tolist() == sorted(expected[start : start + 125])


@pytest.mark.parametrize("ranks", [1, 8, 16_384])
def test_a_huge_step_is_packed_tightly(ranks):
    lengths = np.random.default_rng(0).integers(1, 2000, 16_384)
    plan = plan_step(lengths, lengths % 3, BatchLimits(ranks=ranks, tokens=4096))
    packs = [pack for rank in plan for pack in rank]
    assert sorted(at for pack in packs for at in pack) == list(range(16_384))
    assert max(lengths[pack].sum() for pack in packs) <= 4096
    assert len(plan[0]) <= np.ceil(1.01 * lengths.sum() / 4096 / ranks)


def test_micro_batches_are_aligned_and_hold_each_picture_once(mixed_data):
    corpus = datasets.run_data(mixed_data).corpus
    step = BatchLoader(corpus, BatchLimits(tokens=100_000))(np.arange(30))
    (batch,) = step.micro_batches
    names = [
        media_item.source
        for item in range(30)
        for media_item in corpus.parts[0].samples(item)[0].media
    ]
    assert len(batch.pixels) == len(set(names)) < len(names)
    assert len(batch.tokens) % 64 == 0 and batch.padding < 64
    assert batch.stats().tokens == corpus.lengths.sum() == len(batch.tokens) - batch.padding


def texts(name, count, answer="a"):
    return write_records(name, [record(f"q{number}", answer) for number in range(count)])


@pytest.mark.parametrize(
    ("options", "training", "validation"),
    [
        ((), [20, 10], 0),
        (("max_samples=12",), [12, 10], 0),
        (("max_samples=500",), [20, 10], 0),
        (("val_dataset=b.json", "val_max_samples=4"), [20, 10], 4),
        (("val_dataset=b.json", "val_rate=0.5", "valid_size=3"), [20, 10], 3),
        (("val_rate=0.2",), 24, 6),
        (("valid_size=5",), 25, 5),
        (("val_rate=0.5", "valid_size=2"), 28, 2),
    ],
)
def test_limits_and_validation(options, training, validation):
    texts("a.json", 20), texts("b.json", 10)
    data = datasets.run_data("a.json, b.json", *(f"model.data.{option}" for option in options))
    sizes = [len(items) for items in data.training]
    assert (sizes if isinstance(training, list) else sum(sizes)) == training
    assert len(data.validation) == validation
    assert not np.isin(data.validation, np.concatenate(data.training)).any()


def test_holding_out_everything_is_refused():
    with pytest.raises(ConfigError, match="none to train on"):
        datasets.run_data(texts("a.json", 3), "model.data.valid_size=3")


def test_a_few_records_may_be_left_out_but_not_many():
    records = [record("q", "a")] * 19 + [record("q" * 99, "a")]
    short = "model.encoder_seq_length=50"
    assert len(datasets.run_data(write_records("a.json", records), short).corpus) == 19
    with pytest.raises(DataError, match=r"(?s)10\.0%.*record 9.*max_dropped_share"):
        datasets.run_data(write_records("b.json", records[10:]), short)


def test_the_loss_is_logged_per_dataset():
    texts("a.json", 4), texts("b.json", 4, "the left shape")
    both = train("both", "[a.json,b.json]", "trainer.max_steps=1")[0]
    for name in "ab":
        alone = train(name, f"{name}.json", "trainer.max_steps=1")[0]
        assert both[f"loss/{name}"] == pytest.approx(alone["loss"], rel=1e-5)
