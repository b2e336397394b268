"""NeVA's stored packs: we read theirs, write the same, and train as from the records."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nemo_mm.data.write_packs import pack_dataset, shifted_labels
from nemo_mm.errors import DataError
from tests.support import datasets, models
from tests.support.commands import nemo_mm
from tests.support.ranks import PP2, curve, run_ranks, settings, train
from tests.support.samples import GOLDEN, golden, write_records
from tests.support.text import MISTRAL_FILE

EXPECTED = golden("neva/packed/expected.json")
THEIRS = GOLDEN / "neva/packed/packed_seq_dataset"
PACKED = "model.data.packed_sequence=true"
NEVA = (
    f"model.tokenizer.model={MISTRAL_FILE}",
    "model.data.conv_template=v1",
    "model.mm_cfg.vision_encoder.crop_size=[28,28]",
    "model.mm_cfg.vision_encoder.patch_dim=14",
    "model.encoder_seq_length=180",
)


def assert_golden_packs(prefix):
    (part,) = datasets.run_data(prefix, PACKED, *NEVA).corpus.parts
    found = {tuple(np.concatenate([s.tokens[:-1] for s in part.samples(n)])): n for n in range(3)}
    assert len(part) == 3
    for pack in EXPECTED["packs"]:
        samples = part.samples(found[tuple(pack["tokens"])])
        assert np.cumsum([0, *(s.length for s in samples)]).tolist() == pack["cu_seqlens"]
        assert np.concatenate([shifted_labels(s) for s in samples]).tolist() == pack["labels"]
        images = [(at, m.source.mean()) for at, s in enumerate(samples) for m in s.media]
        expected = [(image["sequence"], image["mean"]) for image in pack["images"] if image["file"]]
        np.testing.assert_allclose(images, expected, atol=1e-5)


def test_nevas_packs_are_read_with_each_picture_in_its_place():
    assert_golden_packs(THEIRS)


def test_we_write_what_neva_writes():
    y, x, c = np.indices((28, 28, 3))
    for k in range(1, 8):
        Image.fromarray(((31 * k + 70 * c + 5 * y + 2 * x) % 256).astype(np.uint8)).save(f"{k}.png")
    data = datasets.prepared(write_records("a.json", EXPECTED["records"]), *NEVA)
    prefix = pack_dataset(*data, Path("out"), "first_fit_decreasing", 0).prefix
    assert_golden_packs(prefix)
    index = hashlib.sha256(Path(f"{prefix}.idx").read_bytes()).hexdigest()
    assert index == EXPECTED["index"]["idx_sha256"]
    ours, theirs = (np.fromfile(f"{path}.bin", np.float32) for path in (prefix, THEIRS))
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)


def pack(data, folder, *more):
    arguments = ("--output_dir", folder, "--max_seq_length=600", *more)
    nemo_mm("data", "pack", "+conf=demo", f"model.data.data_path={data}", *arguments)
    return Path(folder, "packed_seq_dataset")


def _sample_losses(overrides):
    from nemo_mm.data.batches.loader import BatchLoader
    from nemo_mm.data.batches.plan import BatchLimits

    with models.built(overrides) as (job, _, model):
        batches = BatchLoader(job.data.corpus, BatchLimits(tokens=600))(
            job.data.training[0]
        ).micro_batches
        found = zip(batches, models.forward(model, batches), strict=True)
        return np.sort(
            np.concatenate([np.bincount(b.target_sequences, -log_probs) for b, log_probs in found])
        )


@pytest.mark.parametrize("ends", ["false", "true"])
def test_packs_give_the_losses_of_the_records(ends, mixed_data):
    option = f"model.mm_cfg.use_im_start_end={ends}"
    prefix = pack(mixed_data, "out", option)
    (expected,) = run_ranks(1, _sample_losses, settings("run", mixed_data, option))
    (found,) = run_ranks(1, _sample_losses, settings("run", prefix, PACKED, option))
    assert len(expected) == 30
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.slow
def test_training_from_packs_equals_training_from_the_records(mixed_data):
    prefix = pack(mixed_data, "out")
    count = len(datasets.run_data(prefix, PACKED).corpus)
    found = train("packs", prefix, PACKED, f"model.global_batch_size={count}", PP2, ranks=2)
    expected = train("records", mixed_data, "model.global_batch_size=30")
    assert count < 15 and curve(found) == pytest.approx(curve(expected), rel=1e-4)


def test_the_same_seed_gives_the_same_bytes(mixed_data):
    first, again, other = (
        pack_dataset(*datasets.prepared(mixed_data), Path(name), "shuffle_and_pack", seed)
        .prefix.with_suffix(".bin")
        .read_bytes()
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("override", "words"),
    [
        (
            "model.mm_cfg.use_im_start_end=true",
            r"blocks have \[4, 4.*needs 6|blocks have \[4\].*needs 6",
        ),
        ("model.mm_cfg.vision_encoder.crop_size=[42,42]", "no images of 42 pixels"),
        ("model.encoder_seq_length=100", "packs of up to 180 tokens"),
        ("model.tokenizer.model=null", "which the tokenizer lacks"),
    ],
)
def test_packs_made_for_another_model_are_refused(override, words):
    with pytest.raises(DataError, match=words):
        datasets.run_data(THEIRS, PACKED, *NEVA, override)


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_cut_short_packs_are_refused(suffix):
    shutil.copytree(THEIRS.parent, "copy")
    victim = Path("copy", THEIRS.name + suffix)
    victim.write_bytes(victim.read_bytes()[:-40])
    with pytest.raises(DataError, match=f"{suffix} is cut short"):
        datasets.run_data(victim.with_suffix(""), PACKED, *NEVA)


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_flipped_bit_in_our_packs_is_named(mixed_data, suffix):
    prefix = pack_dataset(*datasets.prepared(mixed_data), Path("out"), "shuffle_and_pack", 1).prefix
    content = bytearray(prefix.with_suffix(suffix).read_bytes())
    content[40 if suffix == ".bin" else -len(content) // 3] ^= 1
    prefix.with_suffix(suffix).write_bytes(content)
    with pytest.raises(DataError, match=f"{suffix}.* damaged"):
        datasets.run_data(prefix, PACKED)
