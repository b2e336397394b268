"""Files as people, Windows and spreadsheets save them read as the clean file does."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import pytest

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources import json_files, text_files
from nemo_mm.errors import DataError
from tests.support import datasets
from tests.support.samples import noise_image, record, write_records

ROWS = [
    {"instruction": 'Say "é", please; now', "output": "Voilà,\nhere"},
    {"instruction": "Count", "output": "007"},
    {"instruction": "null", "output": " 1,5 "},
]


@pytest.fixture
def clean():
    found = datasets.texts(write_records("clean.json", ROWS))
    assert len(found) == 3 and "007" in found[1]
    return found


def table(separator=",", header=("instruction", "output"), **options):
    csv.writer(
        file := io.StringIO(), delimiter=separator, lineterminator="\n", **options
    ).writerows([header, *(row.values() for row in ROWS)])
    return file.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEXTS = {
    "array.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "one_line.json": json.dumps(ROWS, ensure_ascii=False),
    "array_named.jsonl": "[\n" + LINES.replace("}\n", "},\n") + "]\n",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, ensure_ascii=False, indent=1),
    "pretty.jsonl": "\n".join(json.dumps(row, ensure_ascii=False, indent=1) for row in ROWS),
    "lines.jsonl": LINES,
    "gaps.JSONL": "\n \n" + LINES.replace("}\n", "}  \n\n").rstrip(),
    "joined.jsonl": LINES.replace("}\n{", "}\n\ufeff{", 1),
    "no_suffix": LINES,
    "plain.csv": table(),
    "semicolon.csv": table(";"),
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "hint.csv": "sep=;\n" + table(";"),
    "titled.csv": "Export of May, by team, final,\n\n" + table(),
    "capitals.CSV": table(header=(" Instruction", "OUTPUT ")),
    "gaps.csv": table().replace("Count", "\n,\nCount") + ",\n\n",
    "header_again.csv": table().replace("Count", "instruction,output\nCount"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_layouts_encodings_and_line_ends(name, clean):
    for encoding, line_end in (
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("utf-16-le", "\r"),
    ):
        Path(name).write_bytes(TEXTS[name].replace("\n", line_end).encode(encoding))
        assert datasets.texts(name) == clean, encoding
    Path(f"{name}.gz").write_bytes(gzip.compress(TEXTS[name].encode()))
    assert datasets.texts(f"{name}.gz") == clean


@pytest.mark.parametrize("name", ["array.json", "lines.jsonl", "plain.csv"])
def test_an_old_encoding_is_not_guessed(name, clean):
    Path(name).write_bytes(TEXTS[name].encode("cp1252"))
    assert "0xE9 is not UTF-8" in datasets.only_problem(name)["message"]
    assert datasets.texts(name, "model.data.encoding=cp1252") == clean


def test_records_that_straddle_the_read_buffer(monkeypatch):
    rng = random.Random(0)
    records = [{"text": 'é\\"😀' * rng.randrange(40), "n": [1.5e-7, True, None]} for _ in range(50)]
    path = write_records("a.json", records)
    for size in (1, 2, 7, 64):
        monkeypatch.setattr(json_files, "_BLOCK", size)
        rows = list(json_files.JsonSource().records(path, DatasetConfig()))
        assert [row.value for row in rows] == records
        assert [row.line for row in rows] == [2 + 8 * number for number in range(50)]


@pytest.mark.parametrize(
    ("name", "content", "line", "words"),
    [
        ("a.jsonl", '{"text": "a\n' + LINES, 1, "line 1 is not valid JSON"),
        ("a.jsonl", LINES + '{"text": "a", "text": "b"}', 4, "'text' appears twice"),
        ("a.jsonl", LINES + '{"text": "\\ud83d"}', 4, "surrogate"),
        ("a.jsonl", LINES + '{"a":' * 200 + "1" + "}" * 200, 4, "limit of 100 levels"),
        ("a.jsonl", LINES + '{"a":' * 100_000, 4, "limit of 100 levels"),
        ("a.csv", table() + "one, two, three\n", 6, "more cells than the header"),
        ("a.csv", table() + "Total\n", 6, "'output' is missing"),
    ],
    ids=range(7),
)
def test_a_bad_record_spoils_no_other(name, content, line, words):
    Path(name).write_text(content)
    report = datasets.check(name)
    (problem,) = report["problems"]
    assert (report["usable"], problem["file"], problem["line"]) == (
        3,
        name,
        line,
    ) and words in problem["message"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "a.json",
            b'[\n{"text": "a"},\n{"text" "b"},\n' + b'{"text": "c"},' * 9 + b"]",
            "a.json, line 3: the file is not valid JSON",
        ),
        ("a.json", b'[{"text": "a"},\n', "a.json, line 2: the file is cut short"),
        ("a.json", b"[" * 100_000, "limit of 100 levels"),
        ("a.json", b"", "no usable record"),
        ("a.csv", b'instruction,output\na,"b\nc,d\n', "a.csv, line 2: a cell's quotes"),
        ("a.csv", b"output,instruction,Output\n", "two columns named 'output'"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "a.jsonl.gz is cut short"),
        ("a.parquet", b"PAR1 and no more", "a.parquet is cut short"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_read_is_named(name, content, words):
    Path(name).write_bytes(content)
    with pytest.raises(DataError, match=words):
        datasets.run_data(name)


def test_an_array_with_a_record_over_the_limit_is_refused():
    huge = {"text": "a" * (text_files.MAX_RECORD_CHARACTERS + 10)}
    with pytest.raises(DataError, match="over the limit of 64 MiB"):
        datasets.check(write_records("a.json", [{"text": "a"}, huge]))


def test_a_line_over_the_limit_is_one_bad_record():
    huge = {"text": "a" * (text_files.MAX_RECORD_CHARACTERS + 10)}
    path = write_records("a.jsonl", [{"text": "a"}, huge, {"text": "b"}])
    report = datasets.check(path, "model.data.skip_bad_records=5")
    (problem,) = report["problems"]
    assert (report["total"], report["usable"], problem["line"]) == (3, 2, 2)
    assert "over the limit of 64 MiB" in problem["message"] and not report["would_stop"]


def test_a_text_over_the_limit_is_not_tokenised():
    write_records("a.json", [{"text": "a"}, {"text": "a " * 2_000_001}])
    assert "limit of 4,000,000 characters" in datasets.only_problem("a.json")["message"]


def test_arrow_formats_with_embedded_pictures():
    import datasets as library
    import pyarrow.feather

    records = [record("<image>q", f"a{number}", image=noise_image(number)) for number in range(3)]
    features = library.Dataset.from_list([records[0] | {"image": None}]).features | {
        "image": library.Image()
    }
    source = library.Dataset.from_list(records, library.Features(features))
    Path("repository").mkdir()
    source.to_parquet("repository/train.parquet")
    pyarrow.feather.write_feather(source.data.table, "footer.arrow")
    library.DatasetDict(train=source, validation=source.select([2])).save_to_disk("saved")
    (stream,) = Path("saved/train").glob("*.arrow")
    for path in (
        "repository/train.parquet",
        "repository",
        "repository/*.parquet",
        "footer.arrow",
        stream,
        "saved",
    ):
        (part,) = datasets.run_data(path).corpus.parts
        pictures = [part.library.frames(part.samples(item)[0].media[0])[0] for item in range(3)]
        assert [picture.tobytes() for picture in pictures] == [
            item["image"].tobytes() for item in records
        ]
    assert len(datasets.run_data("saved", "model.data.val_dataset=saved").validation) == 1
    with pytest.raises(DataError, match="no split 'test', only train, validation"):
        datasets.run_data("{path:saved,split:test}")


def test_a_dataset_in_the_hubs_layout(clean, tmp_path, monkeypatch):
    """The library reads a repository's local copy as it reads one on the hub."""
    import datasets as library

    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    Path("repository").mkdir()
    write_records("repository/train.jsonl", ROWS)
    assert datasets.texts(f"hf://{tmp_path}/repository") == clean
