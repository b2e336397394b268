"""A dataset's path becomes the files to read, each with an identity and a reader."""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data import drawings
from nemo_mm.data.formats import rated_videos
from nemo_mm.data.formats.recognise import USUAL_NAMES, column_name
from nemo_mm.data.sources import arrow_files
from nemo_mm.data.sources.csv_files import read_csv
from nemo_mm.data.sources.json_files import read_json_records
from nemo_mm.data.sources.text_files import Row, open_binary, open_text, read_plain_text
from nemo_mm.errors import DataError
from nemo_mm.files import file_digest, fingerprint

HUB = "hf://"
_DATA_FILE = re.compile(r"[^.].*\.(jsonl?|ndjson|csv|tsv|parquet|arrow)(\.gz)?", re.IGNORECASE)


@dataclass(frozen=True)
class RecordFile:
    name: str
    home: Path
    """Where its media lie by default."""
    digest: str
    """Of its content."""
    rows: Callable[[], Iterator[Row]]


def find_files(dataset: DatasetConfig, default_split: str, cache: Path) -> list[RecordFile]:
    split = dataset.split or default_split
    if dataset.path.startswith(drawings.PREFIX):
        return [_file(drawings.draw(dataset.path, split, cache), dataset, cache)]
    if dataset.path.startswith(HUB):
        return [_split(dataset.path.removeprefix(HUB), split, dataset.subset, None, cache)]
    path = Path(dataset.path).expanduser()
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return [_split(str(path), split, None, path, cache)]
    if path.is_dir():
        paths = sorted(file for file in path.iterdir() if _DATA_FILE.fullmatch(file.name))
    else:
        paths = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207
    if not paths:
        cause = "holds no data files" if path.is_dir() else "does not exist"
        raise DataError(
            f"The dataset {dataset.path} {cause}. Check model.data.data_path and val_dataset; "
            f"a dataset on the hub is named {HUB}OWNER/NAME."
        )
    return [_file(file, dataset, cache) for file in paths]


def _split(
    name: str, split: str, subset: str | None, folder: Path | None, cache: Path
) -> RecordFile:
    table = arrow_files.load_split(name, split, subset, from_disk=folder is not None)
    digests = [file_digest(Path(part["filename"]), cache) for part in table.cache_files]
    rows = partial(arrow_files.read_split, table, name)
    return RecordFile(f"{name}[{split}]", folder or Path(), fingerprint(digests), rows)


def _file(path: Path, dataset: DatasetConfig, cache: Path) -> RecordFile:
    if not path.is_file():
        raise DataError(f"{path} is not a regular file. Data is read twice, so a pipe will not do.")
    rows = _reader(path, dataset)
    return RecordFile(str(path), path.parent, file_digest(path, cache), rows)


def _reader(path: Path, dataset: DatasetConfig) -> Callable[[], Iterator[Row]]:
    with open_binary(path) as file:
        head = file.read(32)
    if head.startswith(b"PAR1"):
        return partial(arrow_files.read_parquet, path)
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return partial(arrow_files.read_arrow, path)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{path} is a workbook or a zip file. Unpack it, or save it as CSV.")
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is only a Git LFS pointer. Run `git lfs pull`.")
    with open_text(path, dataset.encoding) as text:
        opening = text.read(4096).lstrip()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'(\[\s*)?\{\s*"', opening):
        return partial(read_json_records, path, dataset.encoding)
    if suffix == ".txt" and "\t" not in opening.partition("\n")[0]:
        return partial(read_plain_text, path, dataset.encoding)
    known = {name for names in USUAL_NAMES.values() for name in names}
    known |= set(rated_videos.COLUMNS)
    known |= {column_name(name) for role in USUAL_NAMES if (name := getattr(dataset, role))}
    return partial(read_csv, path, dataset.encoding, known)
