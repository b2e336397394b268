"""A record comes out of a JSON document or an Arrow table as it went in."""

import json
import pickle
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from nemo_mm.data.sources import text_files
from nemo_mm.data.sources.memory import store_records
from tests.support import datasets
from tests.support.samples import write_records
from tests.support.sources import INPUTS, answers, raw_records, values

ROWS = [{"question": "a", "answer": "b"}, {"question": "c", "answer": "d"}]
WRAPPERS = ["annotations", "examples", "data", "records", "train"]


@pytest.mark.parametrize("key", WRAPPERS)
def test_a_record_with_a_list_is_one_record(key):
    fields = [ROWS[0], {"query": "a", "response": "b"}, {"problem": "a", "solution": "b"}]
    records = [one | {key: items} for one in fields for items in ([], ["x"], ROWS)]
    unknown = [{"q": "a", key: ROWS}, {"id": 1, key: []}, {"id": 1, key: [{"box": 1}]}]
    for name in ("a.jsonl", "a.json"):
        found = raw_records(write_records(name, records + unknown))
        assert [raw.value for raw in found] == records + unknown
        assert all(raw.corrections for raw in found)
    for one in [*records, {"file_name": "a.png", "caption": "b", key: [{"box": 1}]}]:
        assert values(write_records("a.jsonl", [one])) == [one]


@pytest.mark.parametrize("key", WRAPPERS)
def test_a_wrapper_gives_its_records(key):
    for indent in (None, 1):
        Path("a.json").write_text(json.dumps({"user": "me", key: ROWS}, indent=indent))
        assert values("a.json") == ROWS
    pages = [{"page": 1, key: ROWS}, {"next_page": "b", key: ROWS}, {"page": 3, key: []}]
    found = raw_records(write_records("a.jsonl", pages))
    assert [raw.value for raw in found] == ROWS * 2 and not any(raw.corrections for raw in found)


def test_a_document_with_several_splits(caplog):
    Path("a.json").write_text(json.dumps({"train": ROWS[:1], "dev": ROWS[1:]}))
    assert (values("a.json"), values("a.json", "validation")) == (ROWS[:1], ROWS[1:])
    assert "leaving out dev" in caplog.text


def test_a_line_over_the_limit_is_never_held_whole(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 1 << 16)
    write_records("a.jsonl", [{"text": "a" * (32 << 20)}, ROWS[0]])
    values("a.jsonl")  # The first reading imports the sources.
    tracemalloc.start()
    bad, good = raw_records("a.jsonl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "over the limit" in bad.error and (good.line, good.value) == (2, ROWS[0])
    assert peak < 16 << 20


def shown(name):
    return datasets.show(INPUTS / name, f"model.data.image_folder={INPUTS}")


def test_content_of_the_json_type():
    first, second = shown("json_typed_content.parquet")
    assert (answers(first), answers(second)) == (["Red."], ["Four."])
    assert first["images"] == ["red.png"] and "Name the colour." in first["text"]
    assert '"' not in first["text"] + second["text"]


@pytest.mark.parametrize("name", ["json_typed_messages.parquet", "tool_arguments.parquet"])
def test_calls_keep_only_their_own_arguments(name):
    first, second = shown(name)
    assert '{"factor": 2}' in answers(first)[0] and '{"side": "left"}' in answers(second)[0]
    assert "null" not in first["text"] + second["text"]
    assert all(raw.corrections for raw in raw_records(INPUTS / name))


def test_the_cauldrons_texts():
    (line,) = shown("texts_column.parquet")
    assert len(line["images"]) == 1 and answers(line) == ["Red.", "A square."]


def test_every_way_to_store_a_dataset_gives_its_records_back(tmp_path):
    import datasets as library

    records = [
        {"answer": "dog", "tags": ["b"], "meta": {"a": 1}, "extra": {"a": None}},
        {"answer": None, "tags": ["a", "b"], "meta": {"b": "x"}, "extra": [1, "2"]},
    ]
    features = {
        "answer": library.ClassLabel(names=["cat", "dog"]),
        "tags": library.List(library.ClassLabel(names=["a", "b"])),
        "meta": {"a": library.Value("int64"), "b": library.Value("string")},
        "extra": library.Json(),
    }
    table = library.Dataset.from_list(records, library.Features(features))
    table.to_parquet("a.parquet")
    table.save_to_disk("saved")
    in_memory = store_records(table, "records", tmp_path)
    for path in ("a.parquet", "saved", "saved/*.arrow", in_memory):
        assert values(path) == records, path


def test_a_hook_can_still_ask_for_a_padded_field():
    table = pyarrow.Table.from_pylist([{"meta": {"a": 1}}, {"meta": {"b": 2}}])
    pyarrow.parquet.write_table(table, "a.parquet")
    raw = pickle.loads(pickle.dumps(raw_records("a.parquet")[0]))
    assert raw.value["meta"]["b"] is None and not raw.corrections
    with pytest.raises(KeyError):
        raw.value["meta"]["c"]


def test_a_value_that_is_not_json_is_one_bad_record():
    column = pyarrow.array(['"a"', "{"], pyarrow.json_())
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), "a.parquet")
    good, bad = raw_records("a.parquet")
    assert good.value == {"text": "a"} and "the column 'text' cannot be decoded" in bad.error


def test_a_rare_column_name_in_a_row_is_no_header():
    Path("a.csv").write_text("speaker,words\nuser,Hello\n")
    assert values("a.csv") == [{"speaker": "user", "words": "Hello"}]
