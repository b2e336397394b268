"""Listing, reading and fetching give the same on a disk and in a store, whatever fails."""

import json
import os

import pytest

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.find import list_dataset, open_file
from nemo_mm.data.sources.listing import ListedFile, fetch, list_files, open_listed, read_range
from nemo_mm.errors import DataError, JobError, NetworkError

NAMES = ["a-00.bin", "a-01.bin", "a-02.bin", "b.bin", ".hidden", "sub/c.bin", "sub/deep/d.bin"]
NAMES += ["sub-2/c.bin", "__pycache__/e.bin"]


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("/b.bin", ["b.bin"]),
        ("/a-{02..00}.bin", NAMES[2::-1]),
        ("/{b,a-01}.bin", ["b.bin", "a-01.bin"]),
        ("/a-0[12].bi?", NAMES[1:3]),
        ("/*/c.bin", ["sub/c.bin", "sub-2/c.bin"]),
        ("/{sub,sub-2}/*.bin", ["sub/c.bin", "sub-2/c.bin"]),
        ("/", [*NAMES[:4], *NAMES[5:8]]),
    ],
)
def test_patterns_list_the_same_files_on_a_disk_and_in_a_store(s3, folder, pattern, expected):
    for root in (str(folder), s3.upload(folder)):
        files = list_files(root + pattern)
        assert [(one.address, one.size) for one in files] == [
            (f"{root}/{name}", len(name)) for name in expected
        ]
        assert [ListedFile.from_json(json.loads(json.dumps(f.to_json()))) for f in files] == files
    assert not s3.fetched()


def test_a_missing_member_of_braces_is_named(s3, folder):
    for root in (str(folder), s3.upload(folder)):
        with pytest.raises(DataError, match=f"{root}/a-03.bin does not exist .2 of the 5 files"):
            list_dataset(DatasetConfig(path=root + "/a-{00..04}.bin"), "train")


def test_a_request_lists_a_thousand_shards(s3):
    for at in range(1200):
        s3.put(f"x/{at:04}.jsonl", "{}")
    for pattern in ("x/{0000..1199}.jsonl", "x/*.jsonl", "x"):
        s3.requests.clear()
        assert len(list_dataset(DatasetConfig(path=f"{s3.address}/{pattern}"), "train")) == 1200
        # For a folder, each source also looks for the files that mark its own kind.
        assert s3.count() <= (20 if pattern == "x" else 2)
        assert not s3.fetched()


def test_a_range_fetches_no_more_than_it_asks_for(s3):
    content = os.urandom(1 << 20)
    [file] = list_files(s3.put("a.bin", content))
    assert read_range(file, 1000, 512) == content[1000:1512]
    assert s3.bytes_fetched() == 512
    with open_listed(file) as opened:
        opened.seek(-8, os.SEEK_END)
        assert opened.read() == content[-8:]
    assert s3.bytes_fetched() == 520


@pytest.mark.parametrize("kind", ["error", "slow_down", "cut"])
def test_a_passing_fault_is_retried_and_a_lasting_one_stops(s3, tmp_path, kind):
    [file] = list_files(s3.put("a.bin", b"0123456789"))
    fault = s3.fail(kind, method="GET", times=2)
    assert fetch(file, tmp_path / "one").read_bytes() == b"0123456789"
    assert fault.hits == 2
    s3.fail(kind, method="GET")
    os.environ["NEMO_MM_RETRY_SECONDS"] = "0"
    assert fetch(file, tmp_path / "one").exists()
    for read in (lambda: fetch(file, tmp_path / "two"), lambda: read_range(file, 2, 6)):
        with pytest.raises(NetworkError, match=f"Cannot read {file.address}, after 2 attempts"):
            read()
    assert [path.name for path in (tmp_path / "two").glob("*/*")] == [".lock"]


@pytest.mark.parametrize(
    ("content", "change"), [(b"abcd", "written again"), (b"12", "and has 2"), (None, "is gone")]
)
def test_a_changed_file_is_refused(s3, tmp_path, content, change):
    (local := tmp_path / "a.bin").write_bytes(b"1234")
    os.utime(local, (1, 1))
    files = list_files(s3.upload(local)) + list_files(str(local))
    if content:
        local.write_bytes(content)
        s3.upload(local)
    else:
        local.unlink()
        s3.delete("a.bin")
    for file in files:
        with pytest.raises(JobError, match=f"{file.address} has changed .* {change}"):
            fetch(file, tmp_path / "copies")


def test_a_remote_file_keeps_its_address_as_its_name_and_its_folder_for_media(s3, tmp_path):
    dataset = DatasetConfig(path=s3.put("set/a.jsonl", '{"text": "one"}\n'))
    [file] = list_dataset(dataset, "train")
    [shard] = open_file(file, dataset, "train", tmp_path / "cache", tmp_path / "window")
    assert (shard.name, str(shard.home)) == (dataset.path, f"{s3.address}/set")
    assert shard.digest == file.digest
    assert [raw.value for raw in shard.records()] == [{"text": "one"}]
    assert len(list((tmp_path / "window").glob("*/a.jsonl"))) == 1
    assert not (tmp_path / "cache").exists()
