"""Read datasets from a hub that answers within this process: the client opens no connection."""

import hashlib
import json
import os
import re
from pathlib import Path
from urllib.parse import parse_qs

import datasets as hf
import huggingface_hub
import pytest
from huggingface_hub.utils import _http, httpx

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.remote import client
from nemo_mm.data.remote.revisions import keeping_revisions
from nemo_mm.data.sources.find import list_dataset
from nemo_mm.data.sources.hub import _shard
from nemo_mm.data.sources.listing import list_files, read_range
from nemo_mm.errors import DataError, NetworkError
from tests.support.sources import shards, values

CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/a-*}
  - {split: dev, path: data/b-*}
dataset_info:
  features:
  - {name: text, dtype: string}
  - {name: label, dtype: {class_label: {names: [cat, dog]}}}
---
"""
_ROUTE = re.compile(r"(?:/api)?/datasets/o/n(?:/([a-z-]+)/([^/]+)/?(.*))?")


class Hub:
    def __init__(self):
        self.commits, self.fetched, self.is_away = {}, [], False

    def commit(self, text, card=CARD):
        files = {"README.md": card, "data/a-0.jsonl": text, "data/b-0.jsonl": "held out"}
        for name in list(files)[1:]:
            files[name] = json.dumps({"text": files[name], "label": 1}) + "\n"
        self.main = hashlib.sha1(text.encode()).hexdigest()
        self.commits[self.main] = {name: content.encode() for name, content in files.items()}
        return self.main

    def answer(self, request):
        if self.is_away:
            raise httpx.ConnectError("no route", request=request)
        if not (match := _ROUTE.fullmatch(request.url.path)):
            return _missing("RepoNotFound")
        action, revision, name = match.groups()
        commit = self.main if revision in (None, "main") else revision
        if (files := self.commits.get(commit)) is None:
            return _missing("RevisionNotFound")
        entries = [{"type": "directory", "path": "data", "oid": "0"}]
        entries += [_entry(*item) for item in files.items()]
        if action == "resolve":
            return self._file(request, commit, name)
        if action == "paths-info":
            asked = parse_qs(request.content.decode())["paths"]
            return httpx.Response(200, json=[one for one in entries if one["path"] in asked])
        if action == "tree":
            is_deep = request.url.params.get("recursive", "").lower() == "true" and not name
            found = [one for one in entries if is_deep or one["path"].rpartition("/")[0] == name]
            return httpx.Response(200, json=found) if found else _missing("EntryNotFound")
        return httpx.Response(200, json={"id": "o/n", "sha": commit})

    def _file(self, request, commit, name):
        if (content := self.commits[commit].get(name)) is None:
            return _missing("EntryNotFound")
        headers = {"X-Repo-Commit": commit, "ETag": _entry(name, content)["oid"]}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", "")):
            content = content[int(span[1]) : int(span[2]) + 1]
        if request.method == "GET" and name != "README.md":
            self.fetched.append((name, len(content)))
        return httpx.Response(206 if span else 200, headers=headers, content=content)


def _entry(name, content):
    oid = hashlib.sha1(content).hexdigest()
    return {"type": "file", "path": name, "size": len(content), "oid": oid}


def _missing(code):
    return httpx.Response(404, headers={"X-Error-Code": code})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    hub.commit("first")
    os.environ |= {"NEMO_MM_CACHE": str(tmp_path / "cache"), client.RETRY_VARIABLE: "0"}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(hf.config, "USE_PARQUET_EXPORT", False)
    for name in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH"):
        monkeypatch.setattr(hf.config, name, tmp_path / name)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # the client's own retries
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(hub.answer))
    )
    huggingface_hub.HfFileSystem.clear_instance_cache()
    client._file_system.cache_clear()
    with keeping_revisions(tmp_path / "run"):
        yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def texts(path, *split):
    return [value["text"] for value in values(path, *split)]


def test_only_the_wanted_split_is_fetched_and_it_equals_that_of_the_whole(hub, tmp_path):
    assert values("hf://o/n") == [{"text": "first", "label": "dog"}]
    assert {name for name, _ in hub.fetched} == {"data/a-0.jsonl"}
    assert texts("hf://datasets/o/n", "validation") == ["held out"]
    # Stored runs know a dataset by this digest.
    whole = _shard(hf.load_dataset("o/n")["train"], "o/n", "train", Path(), tmp_path)
    [shard] = shards("hf://o/n")
    assert (shard.name, shard.digest) == (whole.name, whole.digest)


def test_a_split_is_streamed_unless_its_card_names_labels(hub):
    assert list_dataset(DatasetConfig(path="hf://o/n"), "train") is None
    hub.commit("second", CARD.partition("dataset_info")[0] + "---\n")
    [file] = list_dataset(DatasetConfig(path=f"hf://o/n@{hub.main}"), "train")
    assert file.address == f"hf://datasets/o/n@{hub.main}/data/a-0.jsonl"
    assert not hub.fetched


@pytest.mark.parametrize("path", ["hf://o/n", "hf://datasets/o/n/data/a-*", "hf://o/n/data/a-*"])
def test_a_run_keeps_the_revision_of_its_first_start(hub, tmp_path, path):
    first = hub.main
    assert texts(path) == ["first"]
    hub.commit("second")
    for run, expected in (("run", "first"), ("new", "second")):
        with keeping_revisions(tmp_path / run):
            assert texts(path) == [expected]
    with keeping_revisions(tmp_path / "new"):
        assert texts(path.replace("o/n", f"o/n@{first}")) == ["first"]


def test_a_split_that_was_read_once_needs_no_hub(hub, tmp_path):
    assert texts("hf://o/n") == ["first"]
    hub.is_away = True
    for run in ("run", "new"):
        with keeping_revisions(tmp_path / run):
            assert texts("hf://o/n") == ["first"]
    with pytest.raises(NetworkError):
        texts("hf://datasets/o/n/data/a-0.jsonl")


def test_a_range_is_fetched_without_reading_ahead(hub):
    [file] = list_files("hf://datasets/o/n/data/a-0.jsonl")
    assert read_range(file, 2, 4) == b"text"
    assert hub.fetched == [("data/a-0.jsonl", 4)]


def test_what_the_hub_lacks_is_named(hub):
    for path, split, message in (
        ("hf://o/other", "train", "no dataset o/other that you may read"),
        ("hf://o/n@v9", "train", "no revision 'v9'"),
        ("hf://o/n", "test", "no split 'test', only train, dev"),
        ("hf://datasets/o/n/data/c.jsonl", "train", "c.jsonl does not exist"),
    ):
        with pytest.raises(DataError, match=message):
            values(path, split)
