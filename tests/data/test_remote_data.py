"""Datasets in object stores give what the same files on a disk give, and show no credentials."""

import gzip
import json
import os
import sys
from pathlib import Path

import datasets as hf
import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from nemo_mm.config import load_config
from nemo_mm.data.remote import client
from nemo_mm.errors import ConfigError, DataError, NetworkError
from tests.support import datasets
from tests.support.commands import nemo_mm
from tests.support.object_store import SECRET_KEY
from tests.support.shards import write_shards
from tests.support.sources import shards, values, write_files

ROWS = [{"prompt": f"Question {at}?", "response": f"Answer {at}."} for at in range(3)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
PATHS = [
    *("a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "a.json*", "a.{csv,parquet}", "splits"),
    *("tars", "tars/{00000..00001}.tar", "captions", "described", "metadata", "saved"),
    *("saved/validation", "described/dataset_info.json"),
]


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    root, table = tmp_path_factory.mktemp("remote") / "all", hf.Dataset.from_list(ROWS)
    files = {"a.jsonl": LINES, "splits/train/1.jsonl": LINES, "splits/test/1.jsonl": ROWS[0]}
    files |= {"captions/x/1.png": None, "captions/x/1.txt": "One.", "captions/2.png": None}
    files |= {"captions/2.json": {"caption": "Two."}, "described/d.jsonl": LINES}
    files["described/dataset_info.json"] = {"d": {"file_name": "d.jsonl"}}
    for split in ("train", "test"):
        files[f"metadata/{split}/1.png"] = None
        files[f"metadata/{split}/metadata.jsonl"] = {"file_name": "1.png", "text": split}
    write_files(root, files)
    (root / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))
    table.to_csv(root / "a.csv")
    table.to_parquet(root / "a.parquet")
    hf.DatasetDict(train=table, validation=table.select([1])).save_to_disk(root / "saved")
    write_shards(root / "tars", 2, 2)
    return root


class Mirror(MemoryFileSystem):
    """Stands in for a store that no test may reach."""

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + str(path).rpartition("://")[2].strip("/")


@pytest.fixture
def mirror(monkeypatch):
    for protocol in ("gs", "hf"):
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, protocol, Mirror)
    client._file_system.cache_clear()
    yield Mirror()
    Mirror.store.clear()
    client._file_system.cache_clear()


@pytest.mark.parametrize("root", ["s3", "gs://b/all", "hf://datasets/o/n@v1/all", "memory://all"])
def test_every_source_reads_a_store_as_it_reads_a_disk(s3, mirror, collection, root):
    if root == "s3":
        root = s3.upload(collection)
    else:
        mirror.put(str(collection), root, recursive=True)
    for path in PATHS:
        assert values(f"{root}/{path}") == values(collection / path) != [], path
        assert all(shard.name.startswith(root) for shard in shards(f"{root}/{path}")), path
    assert str(shards(f"{root}/metadata")[0].home) == f"{root}/metadata/train"
    assert not [key for key in s3.fetched() if "/test/" in key or key.endswith(".png")]


def test_a_description_may_name_a_file_in_a_store(s3):
    write_files(".", {"dataset_info.json": {"d": {"cloud_file_name": s3.put("d.jsonl", LINES)}}})
    assert values(".") == ROWS


def test_only_the_files_that_are_needed_are_fetched_and_only_once(s3):
    for at in range(3):
        s3.put(f"set/{at}.jsonl", LINES)
    for _ in range(2):
        assert len(datasets.run_data(f"{s3.address}/set", "model.data.max_samples=4").corpus) == 4
    assert s3.fetched() == ["set/0.jsonl", "set/1.jsonl"]
    s3.put("set/0.jsonl", LINES.replace("Answer", "Reply"))
    assert "Reply 0." in datasets.show(f"{s3.address}/set/0.jsonl")[0]["text"]


def test_errors_name_the_address_and_not_the_copy(s3, collection):
    for name in ("a.parquet", "a.jsonl.gz", "tars/00000.tar"):
        address = s3.put(name, (collection / name).read_bytes()[:60])
        with pytest.raises(DataError, match=f"{address} is cut short"):
            values(address)
    with pytest.raises(DataError, match=f"The dataset {s3.address}/none does not exist"):
        values(f"{s3.address}/none")


def test_a_failed_listing_is_not_a_missing_dataset(s3):
    os.environ["NEMO_MM_RETRY_SECONDS"] = "0"
    s3.put("set/0.jsonl", LINES)
    for kind, hint in (("error", "once the store answers"), ("denied", "AWS_PROFILE")):
        s3.fail(kind, method="LIST")
        for path in ("set", "set/*.jsonl"):
            with pytest.raises(NetworkError, match=hint) as caught:
                values(f"{s3.address}/{path}")
            assert SECRET_KEY not in str(caught.value)
        s3.mend()


def test_a_store_without_its_package_names_the_way_out(monkeypatch):
    def missing(protocol):
        raise ImportError(protocol)

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    client._file_system.cache_clear()
    for address, hint in (("gs://b/a", r"nemo-mm\[gcs\]"), ("msc://p/a", "s3:// or gs:// address")):
        with pytest.raises(ConfigError, match=hint):
            values(address)


SECRETS = [
    "s3://KEY:hush/hush+@bucket/a.jsonl",
    "s3://KEY:hush,hush@bucket/a.jsonl",
    "https://hush@127.0.0.1:1/a.jsonl",
    "https://127.0.0.1:1/a.jsonl?X-Amz-Date=1&X-Amz-Signature=hush",
    "simplecache::s3://KEY:hush@bucket/a.jsonl",
    "zip://a.jsonl::https://127.0.0.1:1/a.zip?token=hush",
]


@pytest.mark.parametrize("address", SECRETS)
def test_a_setting_with_credentials_is_refused_without_showing_them(s3, address):
    for setting in (
        f"data_path={address}",
        f"data_path='{address}'",
        f"val_dataset=[{{path: '{address}'}}]",
        f"data_path={{path: a.jsonl, video_folder: ['{address}']}}",
        f"image_folder='{address}'",
        f"data_path={{pth: '{address}'}}",
        f"image_folder={{path: '{address}'}}",
    ):
        with pytest.raises(ConfigError) as caught:
            load_config(["+conf=demo", f"model.data.{setting}"])
        assert "hush" not in str(caught.value), setting


def test_credentials_in_records_reach_no_report_and_no_page(s3, capfd):
    rows = [ROWS[0] | {"image": address} for address in SECRETS] + [ROWS[0] | {"url": SECRETS[3]}]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    report = datasets.check("a.jsonl")
    assert len(report["problems"]) == len(SECRETS)
    shown = nemo_mm(
        "data", "show", "+conf=demo", "model.data.data_path=a.jsonl", "--html", "a.html"
    )
    assert "hush" not in f"{report} {shown} {capfd.readouterr()} {Path('a.html').read_text()}"
    assert not s3.requests
