"""The index is reused only when nothing that shaped it has changed, and is never half there."""

import os
from pathlib import Path

import numpy as np
import pytest

from nemo_mm.data.index import build, codec
from nemo_mm.data.index.columns import ColumnWriter
from nemo_mm.data.sample import IGNORE_INDEX
from nemo_mm.errors import DataError
from tests.support import datasets
from tests.support.ranks import run_ranks
from tests.support.samples import noise_image, record, write_records

SMALL_PIECES = "model.data.preprocessing_batch_size=4"
HOOK = """
def hook(record):
    with open("seen", "a") as file:
        file.write("x")
    return record
"""
COUNTED = "model.data.pre_tokenization_hook=hook.py:hook"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_MM_CACHE", str(tmp_path / "cache"))
    Path("pictures").mkdir()
    noise_image(0).save("pictures/0.png")
    Path("hook.py").write_text(HOOK)
    records = [record(f"<image>q{n}", "a" * (n + 1), image="pictures/0.png") for n in range(20)]
    return write_records("data.json", records)


def index(*overrides):
    (part,) = datasets.run_data("data.json", *overrides).corpus.parts
    return part


def contents(part):
    found = [part.samples(item)[0] for item in range(len(part))]
    return [(s.tokens.tolist(), s.labels.tolist(), s.media, s.placeholders) for s in found]


def test_runs_survive_storing():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        ids = rng.choice([IGNORE_INDEX, 0, 1, 2**30], 12).repeat(rng.integers(1, 4, 12))
        np.testing.assert_array_equal(codec.unpack_runs(codec.pack_runs(ids)), ids)
    assert len(codec.pack_runs(np.full(576, 7))) == 2


@pytest.mark.parametrize(
    "change",
    [
        "model.data.conv_template=v1",
        "model.data.default_system=Hello",
        "model.data.train_on_prompt=true",
        "model.data.max_samples=3",
        "model.data.sep_image_conv_front=true",
        "model.encoder_seq_length=150",
        "model.mm_cfg.use_im_start_end=true",
        "model.mm_cfg.vision_encoder.patch_dim=16",
        "model.mm_cfg.mm_mlp_adapter_type=mlp_downsample",
        "model.tokenizer.additional_special_tokens=[q1]",
    ],
)
def test_a_setting_that_shapes_samples_is_in_the_key(change):
    write_records("data.json", [record("<image>q1", "a" * 200, image="pictures/0.png")] * 5)
    assert contents(index()) != contents(index(change))


def test_other_settings_and_a_copy_of_the_file_reuse_the_index():
    built = index().metadata["built"]
    Path("data.json").write_bytes(Path("data.json").read_bytes())
    assert index("model.seed=5", "model.global_batch_size=2").metadata["built"] == built
    assert index("model.data.overwrite_cache=true").metadata["built"] > built


def test_an_edit_that_keeps_size_and_time_is_noticed(data):
    before, status = contents(index()), data.stat()
    data.write_text(data.read_text().replace("q0", "z0"))
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert contents(index())[0] != before[0]


def test_an_edited_hook_is_noticed():
    index(COUNTED)
    Path("hook.py").write_text(HOOK + "LIMIT = 2\n")
    index(COUNTED)
    assert len(Path("seen").read_text()) == 40


@pytest.mark.parametrize("damage", ["cut", "missing", "manifest"])
def test_a_damaged_index_is_rebuilt(damage):
    before = contents(index())
    (folder,) = (path for path in Path("cache/index").iterdir() if path.is_dir())
    victim = folder / ("manifest.json" if damage == "manifest" else "7.bin")
    content = victim.read_bytes()
    victim.unlink()
    if damage != "missing":
        victim.write_bytes(content[:-8])
    assert contents(index()) == before


def test_an_interrupted_build_goes_on_where_it_stopped(monkeypatch):
    options = (COUNTED, SMALL_PIECES, "model.data.preprocessing_num_workers=1")
    commit = ColumnWriter.commit

    def commit_twice(writer):
        if writer.metadata["total"] > 8:  # the third piece is appended, but not committed
            raise KeyboardInterrupt
        commit(writer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(build, "_COMMIT_SECONDS", 0)
        patch.setattr(ColumnWriter, "commit", commit_twice)
        index(*options)
    assert contents(index(*options)) == contents(index())
    assert len(Path("seen").read_text()) == 12 + 12


def test_workers_give_the_same_index():
    assert contents(index(SMALL_PIECES, "model.data.preprocessing_num_workers=3")) == contents(
        index("model.data.overwrite_cache=true")
    )


def test_one_of_several_processes_builds():
    found = run_ranks(3, _contents_with_hook)
    assert found[0] == found[1] == found[2] and len(Path("seen").read_text()) == 20


def _contents_with_hook():
    return contents(index(COUNTED))


def test_media_that_come_and_go_are_noticed():
    built = index().metadata["built"]
    noise_image(1).save("pictures/other.png")
    assert index().metadata["built"] == built
    Path("pictures/0.png").rename("0.png")
    with pytest.raises(DataError, match="20 bad record"):
        index()
    Path("0.png").rename("pictures/0.png")
    assert len(index()) == 20


def test_a_picture_whose_size_counts_is_watched():
    before = contents(index("model.data.image_aspect_ratio=keep"))
    noise_image(0, 30, 30).save("pictures/0.png")
    assert len(contents(index("model.data.image_aspect_ratio=keep"))[0][0]) < len(before[0][0])
