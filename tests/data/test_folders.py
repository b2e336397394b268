"""Folders as people lay them out: splits, metadata files, captions, classes and descriptions."""

import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from nemo_mm.errors import DataError
from tests.support import datasets
from tests.support.samples import record
from tests.support.sources import INPUTS, answers, raw_records, shards, values, write_files


def files_read(names, *split, **settings):
    write_files("set", {name: {"text": name} for name in names.split()})
    return " ".join(value["text"] for value in values("set", *split, **settings))


def pictures_and_texts(path, *overrides):
    return [(*line["images"], line["trained_text"][0]) for line in datasets.show(path, *overrides)]


def assert_captions(found, expected):
    assert [name for name, _ in found] == list(expected)
    assert all(expected[name] in text for name, text in found)


def test_only_the_train_split_is_trained_on(caplog):
    (line,) = datasets.show(INPUTS / "splits")
    assert answers(line) == ["From train."]
    assert "leaving out test.jsonl, validation.jsonl" in caplog.text
    (held_out,) = values(INPUTS / "splits", "validation")
    assert held_out["messages"][1]["content"] == "From validation."


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        ("train-00000-of-00002.json train-00001-of-00002.json", "test-00000-of-00001.json"),
        ("data/train-00000-of-00001-0a1b.json", "data/validation-00000-of-00001-ffe0.json"),
        ("train/a.json train/test_cases.json", "test/a.json val/a.json"),
        ("train/a.json", "test.json"),
        ("dev_tools/train.json en/train.json", "dev_tools/test.json en/test.json"),
        ("train.json/part-0.json", "test.json/part-0.json"),
        ("coco_train2017.json", "all.json coco_val2017.json"),
        ("Train.JSON", "Dev.JSON"),
        ("train_sft-00000-of-00001.json", "test_sft-00000-of-00001.json"),
        ("a.json b.json", "a_test.json"),
        ("a_train.json contest.json latest.json", ""),
        ("a/x.json b/x.json", ""),
    ],
)
def test_splits_are_told_by_name(read, left_out, caplog):
    assert files_read(f"{read} {left_out}") == read
    assert all(name in caplog.text for name in left_out.split())
    assert bool(caplog.text) == bool(left_out)


@pytest.mark.parametrize("names", ["chat.json unit_test_writing.json", "test-0.json test-1.json"])
def test_files_that_may_be_held_out_are_named_when_trained_on(names, caplog):
    assert files_read(names) == names
    assert f"{names.split()[1]}, though named like test" in caplog.text


def test_a_pattern_is_read_whole(caplog):
    assert len(values(INPUTS / "splits/*.jsonl")) == 3
    assert "training on test.jsonl, validation.jsonl" in caplog.text


def test_a_split_and_a_subset_can_be_chosen():
    names = "de/train.json en/test.json en/train_gen.json en/train_sft.json"
    assert files_read(names, subset="en", split="train_sft") == "en/train_sft.json"
    assert files_read(names, split="test") == "en/test.json"
    with pytest.raises(DataError, match="no split 'validation', only test, train"):
        files_read(names, "validation")
    with pytest.raises(DataError, match=r"subset 'fr'.* choose from de, en"):
        files_read(names, subset="fr")


def test_sub_folders_do_not_add_to_a_folders_own_files():
    assert files_read("a.json train/b.json dataset_infos.json .hidden.json") == "a.json"


def test_a_link_in_a_circle_is_followed_once():
    write_files("set", {"data/a.json": {"text": "a"}})
    Path("set/data/again").symlink_to("..")
    assert values("set") == [{"text": "a"}]


@pytest.mark.parametrize("overrides", [(), (f"model.data.image_folder={INPUTS}/imagefolder",)])
def test_an_image_folder(overrides):
    found = pictures_and_texts(INPUTS / "imagefolder", *overrides)
    assert_captions(found, {"a.png": "A red square.", "b.png": "A blue square."})


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_an_image_folder_with_splits(suffix):
    for split in ("train", "test"):
        row = {"file_name": f"in/{split}.png", "caption": f"Of {split}."}
        table = "Captions\n\nfile_name,caption\n" + ",".join(row.values())
        files = {row["file_name"]: None, f"metadata.{suffix}": table if suffix == "csv" else row}
        write_files(f"set/{split}", files)
        if suffix == "parquet":
            table = pyarrow.Table.from_pylist([row])
            pyarrow.parquet.write_table(table, f"set/{split}/metadata.parquet")
    for overrides in ((), ("model.data.image_folder=set",)):
        assert_captions(pictures_and_texts("set", *overrides), {"in/train.png": "Of train."})


def test_one_metadata_file_for_all_splits(caplog):
    table = "file_name,text\ntest/a.png,One\ntrain/a.png,Two\n"
    write_files("set", {"metadata.csv": table, "train/a.png": None, "test/a.png": None})
    (raw,) = raw_records("set")
    assert raw.value["text"] == "Two" and raw.corrections and "leaving out test" in caplog.text
    assert values("set", split="test") == [{"file_name": "test/a.png", "text": "One"}]
    assert shards("set")[0].digest != shards("set", split="test")[0].digest


def test_captions_beside_their_pictures():
    files = {"a.png": None, "a.txt": "\ufeffA cat.\r\n", "in/test_tube.jpg": None, "b.png": None}
    write_files("set", files | {"in/test_tube.jpg.txt": "A tube.", "README.txt": "Notes."})
    assert_captions(pictures_and_texts("set"), {"a.png": "A cat.", "in/test_tube.jpg": "A tube."})
    assert "b.png has no caption; write b.txt" in datasets.only_problem("set")["message"]
    before = shards("set")[0].digest
    write_files("set", {"a.txt": "A dog."})
    assert shards("set")[0].digest != before


def test_a_json_file_beside_each_picture():
    write_files("set", {"0.jpg": None, "0.json": {"caption": "A cat.", "key": "0"}})
    assert values("set") == [{"caption": "A cat.", "key": "0", "image": "0.jpg"}]
    own = record("<image>q", "a", photo="0.jpg")
    write_files("set", {"0.json": own})
    assert values("set") == [own]


def test_class_folders():
    write_files("set", dict.fromkeys(["train/bus/0.png", "train/train/0.png", "val/bus/1.png"]))
    with pytest.raises(DataError, match=r"2 media file.*\(bus, train\).*model.data.prompt=label"):
        shards("set")
    found = pictures_and_texts("set", "model.data.prompt=label")
    assert_captions(found, {"train/bus/0.png": "bus", "train/train/0.png": "train"})


def test_what_holds_no_records_gets_a_true_message():
    write_files("pictures", {"a.png": None})
    write_files("notes", {"a.txt": "A text."})
    with tarfile.open("shard.tar", "w") as archive:
        archive.add("pictures")
    for path, words in (
        ("pictures", "1 media file.*this folder in model.data.image_folder"),
        ("notes", r"holds no data files.*notes/\*.txt"),
        ("shard.tar", "is a tar archive"),
    ):
        with pytest.raises(DataError, match=words):
            shards(path)


TAGS = {"role_tag": "who", "content_tag": "says", "user_tag": "me", "assistant_tag": "it"}
INFO = {
    "chats": {
        "file_name": "in/chats.json",
        "formatting": "sharegpt",
        "columns": {"messages": "talk", "images": "shots", "labels": "y"},
        "tags": TAGS,
        "num_samples": 9,
    },
    "pairs": {
        "file_name": "pairs.json",
        "ranking": True,
        "columns": {"prompt": "prompt", "query": "", "chosen": "good", "rejected": "bad"},
    },
    "documents": {"file_name": "documents.json", "columns": {"prompt": "body"}},
    "parts": {"file_name": "parts", "split": "test"},
    "missing": {"file_name": "missing.json"},
    "script": {"script_url": "loader"},
    "mistyped": {"file_name": "pairs.json", "ranking": "yes"},
}


@pytest.fixture
def described():
    talk = [{"who": "me", "says": "<image>What?"}, {"who": "it", "says": "Noise."}]
    files = {
        "dataset_info.json": INFO,
        "a.png": None,
        "in/chats.json": [{"talk": talk, "shots": ["a.png"]}],
        "pairs.json": [{"prompt": "Sum?", "good": "Four.", "bad": "Five."}],
        "documents.json": [{"body": "A story.", "title": "Another."}],
        "parts/train.json": {"text": "train"},
        "parts/test.json": {"text": "test"},
    }
    write_files("data", files)


def test_datasets_are_read_as_their_description_says(described, caplog):
    chat, pair, document = datasets.show("{path:data,subset:'chats,pairs,documents'}")
    assert (chat["images"], answers(chat)) == (["a.png"], ["Noise."])
    assert (pair["chosen"], pair["rejected"]) == ("Four.", "Five.")
    assert "<|im_start|>user\nSum?" in pair["text"]
    assert "A story." in document["trained_text"][0] and "<|im_start|>" not in document["text"]
    assert "no effect here: num_samples" in caplog.text and "columns.labels" in caplog.text


def test_the_users_settings_go_before_the_description(described):
    assert values("data/dataset_info.json", name="parts") == [{"text": "test"}]
    assert values("data", subset="parts", split="train") == [{"text": "train"}]
    assert shards("data", subset="documents", prompt="title")[0].dataset.prompt == "title"


@pytest.mark.parametrize(
    ("subset", "words"),
    [
        (None, "describes 7 datasets: chats, pairs.*subset"),
        ("chat", "no dataset 'chat'. Set `subset` to chats"),
        ("missing", "dataset 'missing'.*missing.json is no data file"),
        ("script", "only 'script_url'"),
        ("mistyped", "'ranking' must be true or false"),
    ],
)
def test_a_description_that_cannot_be_followed(described, subset, words):
    with pytest.raises(DataError, match=words):
        shards("data", subset=subset)


def test_a_description_of_local_files_needs_no_choice(caplog):
    info = {name: {"file_name": f"{name[0]}.json"} for name in ("b_train", "a_train", "c_eval")}
    write_files("data", {"dataset_info.json": info} | {f"{n}.json": {"text": n} for n in "abcd"})
    assert values("data") == [{"text": "a"}, {"text": "b"}]
    assert "c_eval" in caplog.text and "d.json" in caplog.text


def test_a_description_of_a_dataset_on_the_hub(tmp_path, monkeypatch):
    import datasets as library

    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    write_files("repository/en", {f"{name}.jsonl": {"text": name} for name in ("train", "test")})
    entry = {"hf_hub_url": str(tmp_path / "repository"), "folder": "en", "split": "test"}
    write_files("data", {"dataset_info.json": {"remote": entry}})
    assert values("data") == [{"text": "test"}]


def test_the_description_of_the_datasets_library_is_passed_over():
    info = {"features": {"file_name": {"dtype": "string", "_type": "Value"}}}
    write_files("data", {"dataset_info.json": info, "a.json": {"text": "a"}})
    assert values("data") == [{"text": "a"}]
