"""Parquet files with embedded images, written by `datasets` as the well-known collections are."""

import tarfile
from pathlib import Path

import datasets
import pytest

from nemo_mm.errors import DataError
from tests.support.datasets import check, run_data, show
from tests.support.samples import noise_image, record, write_records
from tests.support.shards import jpeg
from tests.support.sources import answers, values

RATINGS = ("relevance", "formatting", "visual_dependency", "image_correspondence")


def write(path, rows, **media):
    table = datasets.Dataset.from_list(rows)
    for name, feature in media.items():
        table = table.cast_column(name, feature)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table.to_parquet(path)
    return Path(path)


def picture(seed):
    return {"bytes": jpeg(seed), "path": None}


def indexed_pictures(path, *overrides):
    (part,) = run_data(path, *overrides).corpus.parts
    sources = [[item.source for item in part.samples(at)[0].media] for at in range(len(part))]
    assert not any(isinstance(source, bytes) for own in sources for source in own)
    return [list(map(bytes, own)) for own in sources]


def test_llava_onevision_with_its_subsets(caplog):
    rows = [
        record("<image>\nWhat?", "A cat.", id="1", image=picture(0), data_source="ai2d"),
        record("Why?", "So.", id="2", image=None, data_source="magpie"),
        record("Untagged?", "Yes.", id="3", image=picture(1), data_source="ai2d"),
    ]
    write("set/ai2d(gpt4v)/train-00000-of-00001.parquet", rows, image=datasets.Image())
    write("set/other/train-00000-of-00001.parquet", rows[:1], image=datasets.Image())
    assert len(values("set")) == 4
    assert indexed_pictures("{path: set, subset: 'ai2d(gpt4v)'}") == [[jpeg(0)], [], [jpeg(1)]]
    assert not [one.message for one in caplog.records if one.levelname == "WARNING"]


def test_a_subset_of_json_with_a_compressed_tar_of_images():
    Path("set").mkdir()
    noise_image(0).save("a.png")
    with tarfile.open("set/images.tar.gz", "w:gz") as archive:
        archive.add("a.png")
    write_records("set/kg.json", [record("<image>\nWhat?", "A cat.", image="a.png")])
    assert check("set", "model.data.image_folder=set/images.tar.gz")["problems"] == []


def test_finevision_puts_all_pictures_before_the_first_question(caplog):
    texts = [{"user": "One?", "assistant": "1."}, {"user": "Two?", "assistant": "2."}]
    ratings = {f"{name}_ratings": [5, 3] for name in RATINGS} | {f"{n}_min": 3 for n in RATINGS}
    rows = [
        {"images": pictures, "texts": texts, "source": "a", **ratings}
        for pictures in ([picture(0), picture(1)], [])
    ]
    path = write("train.parquet", rows, images=datasets.List(datasets.Image()))
    with_pictures, without = show(path)
    assert answers(with_pictures) == answers(without) == ["1.", "2."]
    assert with_pictures["text"].partition("One?")[2] == without["text"].partition("One?")[2]
    assert indexed_pictures(path) == [[jpeg(0), jpeg(1)], []]
    assert not [one.message for one in caplog.records if one.levelname == "WARNING"]


def test_pairs_with_an_embedded_image():
    rows = [{"image": picture(0), "question": "What?", "chosen": "A cat.", "rejected": "A dog."}]
    path = write("pairs.parquet", rows, image=datasets.Image())
    assert indexed_pictures(path, "model.objective=dpo") == [[jpeg(0)]]


@pytest.mark.parametrize("size", [0, 3, 600, -4])
def test_a_cut_or_empty_file_is_named(size):
    path = write("set/a.parquet", [record("What?", "A cat.", image=picture(0))])
    write("set/b.parquet", [record("What?", "A cat.", image=picture(0))])
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(DataError, match=r"a\.parquet is (cut short|empty)"):
        values("set")
