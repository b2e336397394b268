"""WebDataset's tars, and img2dataset's output."""

import base64
import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import random
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import webdataset

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.find import list_dataset
from nemo_mm.data.sources.tar_samples import samples_in
from nemo_mm.data.streaming.lists import can_count, count_records
from nemo_mm.errors import DataError
from tests.support.datasets import check, run_data, show
from tests.support.samples import noise_image, record, write_records, write_video
from tests.support.shards import (
    caption_sample,
    chat_sample,
    jpeg,
    pair_sample,
    write_shard,
    write_shards,
)
from tests.support.sources import answers, raw_records, shards, values, write_files


def sources_in(path, *overrides):
    parts = run_data(path, *overrides).corpus.parts
    samples = [part.samples(at)[0] for part in parts for at in range(len(part))]
    return [item.source for sample in samples for item in sample.media]


def pack(path, members, form=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=form) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return Path(path)


@pytest.mark.parametrize("make", [caption_sample, chat_sample, pair_sample])
def test_a_folder_of_shards_is_checked_shown_and_indexed(make):
    write_shards("set", 2, 3, make)
    overrides = ["model.objective=dpo"] if make is pair_sample else []
    report = check("set", *overrides)
    assert report["problems"] == [] and not report["would_stop"]
    said = [answers(line)[0] for line in show("set", *overrides)]
    assert [text.partition(".")[0] for text in said] == [f"Picture {at}" for at in range(6)]
    sources = sources_in("set", *overrides)
    assert not any(isinstance(source, bytes) for source in sources)
    assert list(map(bytes, sources)) == list(map(jpeg, range(6)))


def test_captions_train_with_the_plain_template_too():
    write_shards("set", 1, 1, caption_sample)
    (line,) = show("set", "model.data.conv_template=plain")
    assert answers(line)[0].startswith("Picture 0.") and len(line["images"]) == 1


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_samples_are_grouped_as_the_library_groups_them(form):
    rng, members = random.Random(form), [("README", b"x"), ("__meta__/a.txt", b"x")]
    for number in range(40):
        key = rng.choice(["", "./", "v1.2/", "ü了/", "long/" * 25]) + f"k{number}"
        parts = rng.sample(["jpg", "0.JPG", "txt", "a.b.json"], rng.randint(1, 4))
        sizes = [0, 1, 511, 512, 513, 3000]
        members += [(f"{key}.{part}", rng.randbytes(rng.choice(sizes))) for part in parts]
    content = pack("a.tar", members, form).read_bytes()
    expected = [
        (one["__key__"], {name: part for name, part in one.items() if name[:2] != "__"})
        for one in webdataset.WebDataset("a.tar", shardshuffle=False)
    ]
    samples = list(samples_in(Path("a.tar")))
    assert len(samples) == 40 and [sample[:2] for sample in samples] == expected
    for sample in samples:
        assert [content[at : at + size] for at, size in sample.place] == [*sample.parts.values()]


@pytest.mark.parametrize(
    ("suffix", "library"), [("tar.gz", gzip), ("tgz", gzip), ("tar.bz2", bz2), ("tar.xz", lzma)]
)
def test_a_compressed_shard_gives_the_same_records(suffix, library):
    (plain,) = write_shards("plain", 1, 3)
    Path("set").mkdir()
    (path := Path(f"set/a.{suffix}")).write_bytes(packed := library.compress(plain.read_bytes()))
    assert values("set") == values(plain)
    if suffix == "tgz":
        assert sources_in("set") == list(map(jpeg, range(3)))
    path.write_bytes(packed[:-5])
    with pytest.raises(DataError, match=f"a.{suffix} is cut short"):
        values("set")


def test_a_shard_is_refused_wherever_it_is_cut_or_damaged():
    (path,) = write_shards("set", 1, 2)
    whole = path.read_bytes()
    with tarfile.open(path) as archive:
        members, end = archive.getmembers(), archive.offset
    flipped = bytearray(whole)
    flipped[members[2].offset + 3] ^= 1
    preallocated = whole[: members[2].offset] + bytes(5 << 20)
    cuts = [whole[:size] for size in (*range(512, end + 1, 512), 1, 700, end + 100)]
    for content in (*cuts, flipped, preallocated, whole + whole):
        path.write_bytes(content)
        with pytest.raises(DataError, match=r"00000.tar is cut short or damaged"):
            values("set")
    for content in (b"", bytes(10240)):
        path.write_bytes(content)
        with pytest.raises(DataError, match=r"00000.tar is empty"):
            values("set")


def test_a_bad_sample_is_one_bad_record_with_its_key():
    members = [
        *[("a.txt", b"Fine."), ("b.json", b"{"), ("c.txt", b"1"), ("c.TXT", b"2")],
        *[("d.txt", b"caf\xe9"), ("._e.txt", b"\0"), ("e.txt.gz", gzip.compress(b"Packed."))],
    ]
    first, *bad, last = raw_records(pack("a.tar", members))
    assert (first.value["text"], last.value["text"]) == ("Fine.", "Packed.")
    causes = ["sample b, the part 'json' is not valid", "c has the part 'txt' twice", "encoding="]
    assert all(cause in raw.error for cause, raw in zip(causes, bad, strict=True))


def test_parts_become_fields_and_media():
    a, b, c = map(jpeg, range(3))
    part = {"role": "user", "content": [{"type": "image", "image": "x.jpg"}, "x.jpg"]}
    filled = {"role": "user", "content": [{"type": "image", "image": a}, "x.jpg"]}
    cases = [
        ({"10.jpg": c, "2.jpg": b, "1.jpg": a, "txt": "T"}, {"images": [a, b, c], "text": "T"}),
        ({"jpg": a, "json": {"image": "coco/1.jpg", "x": 1}}, {"image": a, "x": 1}),
        ({"a.jpg": a, "b.jpg": b, "json": {"images": ["k.b.jpg", "a.jpg"]}}, {"images": [b, a]}),
        ({"0.jpg": a, "1.jpg": b, "json": {"video": ["0.jpg", "1.jpg"]}}, {"video": [a, b]}),
        ({"x.jpg": a, "json": {"messages": [part]}}, {"messages": [filled]}),
        ({"jpg": a, "depth.png": b, "cls": 3}, {"image": a, "depth_png": b, "label": "3"}),
        ({"question.txt": "Q", "answer.txt": "A"}, {"question": "Q", "answer": "A"}),
        ({"json": [{"from": "human"}]}, {"conversations": [{"from": "human"}]}),
        ({"json": {"text": "A"}, "txt": "B"}, {"text": "A", "text_txt": "B"}),
        ({"jpgs": pickle.dumps([a, b]), "txt": "T"}, {"images": [a, b], "text": "T"}),
    ]
    for parts, expected in cases:
        write_shard("a.tar", [{"__key__": "k", **parts}])
        assert values("a.tar") == [{"__key__": "k", **expected}]
    write_shard("a.tar", [{"jpg": a, "txt": "A cat.", "json": {"question": "What?"}}])
    assert answers(*show("a.tar", "model.data.response=txt")) == ["A cat."]


def test_videos_pickled_lists_and_base64_stay_in_the_shard():
    clips = [write_video("v.mp4", [noise_image(at, 32, 32)] * 4).read_bytes() for at in range(2)]
    chat = record("What?", "That.")
    samples = [
        {"0.mp4": clips[0], "1.mp4": clips[1], "json": chat},
        {"jpgs": pickle.dumps([jpeg(0), jpeg(1)]), "json": chat},
        {"json": chat | {"image": base64.b64encode(jpeg(2)).decode()}},
    ]
    sources = sources_in(write_shard("a.tar", samples), "model.data.num_frames=2")
    assert not any(isinstance(source, bytes | list) for source in sources)
    assert list(map(bytes, sources)) == [*clips, *map(jpeg, range(3))]


def test_no_pickle_runs_code():
    class Touches:
        def __reduce__(self):
            return os.mkdir, ("touched",)

    harmful = pickle.dumps([Touches()])
    samples = [{"jpgs": harmful}, {"jpgs": pickle.dumps({})}, {"pickle": harmful, "txt": "T"}]
    members = [
        (f"{at}.{name}", part if isinstance(part, bytes) else part.encode())
        for at, parts in enumerate(samples)
        for name, part in parts.items()
    ]
    names_code, no_list, other = raw_records(pack("a.tar", members))
    assert ".mkdir, and no code is run" in names_code.error and "no pickled list" in no_list.error
    assert other.value["pickle"] == harmful and not Path("touched").exists()


def write_img2dataset(folder, form):
    """Two shards of three addresses each, of which the second failed."""
    Path(folder).mkdir()
    for shard in range(2):
        rows = []
        for number in range(3 * shard, 3 * shard + 3):
            status = "failed_to_download" if number % 3 == 1 else "success"
            about = {"key": f"{number:09}", "caption": f"Picture {number}.", "status": status}
            about |= {"url": f"https://example.com/{number}.jpg", "error_message": None}
            rows.append(about | {"width": 40, "original_width": 80, "exif": "{}", "sha256": "ab"})
        samples = [
            {"__key__": row["key"], "json": row, **caption_sample(int(row["key"]))}
            for row in rows[::2]
        ]
        stem = f"{folder}/{shard:05}"
        if form == "parquet":
            rows = [row | {"jpg": jpeg(0) if row["status"] == "success" else None} for row in rows]
        else:
            write_shard(f"{stem}.tar", samples)
        if form == "files":
            with tarfile.open(f"{stem}.tar") as archive:
                archive.extractall(stem, filter="data")
            Path(f"{stem}.tar").unlink()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"{stem}.parquet")
        Path(f"{stem}_stats.json").write_text(json.dumps({"count": 3, "successes": 2}))


@pytest.mark.parametrize("form", ["webdataset", "files", "parquet"])
def test_each_output_of_img2dataset(form, caplog):
    write_img2dataset("set", form)
    lines = show("set")
    assert [answers(line)[0][:10] for line in lines] == [f"Picture {at}." for at in (0, 2, 3, 5)]
    assert all(len(line["images"]) == 1 for line in lines)
    assert len(run_data("set").corpus) == 4
    assert not [one.message for one in caplog.records if one.levelname == "WARNING"]


def test_side_files_are_left_out_of_patterns_and_give_counts():
    write_img2dataset("set", "webdataset")
    files = list_dataset(DatasetConfig(path="set"), "train")
    assert can_count(files) and count_records(files) == 4
    expected = values("set")
    assert len(expected) == 4 and values("set/*") == values("set/{00000..00001}.tar") == expected
    Path("set/00001_stats.json").unlink()
    assert values("set") == expected and not can_count(files[1:])
    assert [one.name for one in shards("set", image_folder="set/*.tar")] == ["set/00001.parquet"]


def test_a_comma_in_braces_parts_no_datasets():
    write_shards("set", 3, 1)
    corpus = run_data("set/0000{0,2}.tar,set/00001.tar").corpus
    assert corpus.dataset_starts.tolist() == [0, 2, 3]


def test_shards_are_divided_into_splits_by_their_names():
    write_shards("set/train", 2, 1)
    write_shards("set", 1, 1, name="val/{:05}.tar", first=7)
    assert [one["__key__"][-1] for one in values("set")] == ["0", "1"]
    assert [one["__key__"][-1] for one in values("set", "validation")] == ["7"]


def test_tars_beside_other_data_are_not_read_as_shards():
    for folder in ("records", "nested", "captions"):
        write_shards(folder, 1, 1)
    write_records("records/chats.jsonl", [record("Q", "A")])
    write_files("nested", {"data/train.json": [record("Q", "A")]})
    write_files("captions", {"a.png": None, "a.txt": "A", "b.png": None, "b.txt": "B"})
    names = [one.name for folder in ("records", "nested", "captions") for one in shards(folder)]
    assert names == ["records/chats.jsonl", "nested/data/train.json", "captions"]


def test_a_tar_whose_parts_are_not_adjacent_is_explained():
    pack("a.tar", [("a.jpg", jpeg(0)), ("b.jpg", jpeg(1)), ("a.txt", b"A"), ("b.txt", b"B")])
    with pytest.raises(DataError, match="tar --sort=name"):
        shards("a.tar")
