"""The index refers to the media that a data file embeds, and copies only what it must."""

import base64
import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.dataset import open_corpus
from nemo_mm.data.media.embedded import Embedded
from nemo_mm.data.sources.memory import store_records
from nemo_mm.errors import JobError
from tests.support import datasets

RANDOM = np.random.default_rng(0)
# Half of each file compresses, and together they fill several of Snappy's blocks.
FILES = [RANDOM.bytes(30_000 + n) + b"abc" * 10_000 for n in range(40)]
TOTAL = sum(map(len, FILES))


def rows(spell=bytes):
    return [{"prompt": "<image>\u00e9?", "response": "A.", "image": spell(one)} for one in FILES]


def plain(content):
    return base64.b64encode(content).decode()


def uri(content):
    return f"data:image/png;base64,{plain(content)}"


def table(spell=lambda content: {"bytes": content, "path": None}):
    return pyarrow.Table.from_pylist(rows(spell))


def lines(spell):
    return "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows(spell)).encode()


def parquet(*spell, **options):
    return lambda path: pyarrow.parquet.write_table(table(*spell), path, **options)


def arrow(path):
    with pyarrow.ipc.new_file(path, table().schema) as file:
        file.write_table(table(), 16)


def saved(path):
    import datasets as library

    library.Dataset(table()).save_to_disk(path, num_shards=2)


WRITERS = {
    "a.jsonl": lambda path: path.write_bytes(lines(uri)),
    "broken_lines.jsonl": lambda path: path.write_bytes(
        lines(lambda content: base64.encodebytes(content).decode())
    ),
    "array.json": lambda path: path.write_text(json.dumps(rows(plain)).replace("/", "\\/")),
    "wrapped.json": lambda path: path.write_text(json.dumps({"data": rows(uri)})),
    "a.tsv": lambda path: path.write_text(
        "prompt\tresponse\timage\n" + "".join(f"Q?\tA.\t{plain(one)}\n" for one in FILES)
    ),
    "snappy.parquet": parquet(),
    "groups.parquet": parquet(row_group_size=7, use_dictionary=False, compression="zstd"),
    "v2.parquet": parquet(data_page_version="2.0", use_dictionary=False),
    "text.parquet": parquet(uri, compression="none"),
    "a.arrow": arrow,
    "saved": saved,
    "memory": lambda path: path.symlink_to(store_records(rows(), "data", Path.cwd())),
}


@pytest.fixture(scope="module")
def prepared():
    return datasets.prepared("unused")


def sources(path, prepared):
    model, processor = prepared
    model.data.data_path, model.data.cache_dir = DatasetConfig(path=str(path)), "cache"
    (part,) = open_corpus(model.data, processor).parts
    return [part.samples(item)[0].media[0].source for item in range(len(part))]


def index_size():
    return sum(path.stat().st_size for path in Path("cache/index").iterdir())


@pytest.mark.parametrize("name", WRITERS)
def test_embedded_media_are_not_copied(name, prepared):
    WRITERS[name](Path(name))
    found = sources(name, prepared)
    assert all(isinstance(source, Embedded) for source in found)
    assert list(map(bytes, found)) == FILES and index_size() < TOTAL / 50
    if name == "snappy.parquet":
        assert max(source.address[1] for source in found) < 200_000


def test_media_in_a_compressed_stream_are_kept_raw(prepared):
    Path("a.jsonl.gz").write_bytes(gzip.compress(lines(uri), 1))
    assert sources("a.jsonl.gz", prepared) == FILES and index_size() < 1.02 * TOTAL


def test_a_reference_follows_a_moved_file_and_notices_a_changed_one(prepared):
    Path("a.jsonl").write_bytes(lines(uri))
    sources("a.jsonl", prepared)
    moved = Path("a.jsonl").rename("b.jsonl")
    found = sources(moved, prepared)
    assert bytes(found[3]) == FILES[3] and len(list(Path("cache/index").glob("*.index"))) == 1
    moved.write_bytes(lines(lambda content: uri(content[::-1])))
    with pytest.raises(JobError, match=r"b\.jsonl has changed"):
        bytes(found[3])
