"""Read a folder of media whose texts lie in files beside them, or are their folders' names."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.formats.media_fields import kind_of
from nemo_mm.data.remote.paths import AnyPath, RemotePath
from nemo_mm.data.sources.base import DataShard, RawRecord
from nemo_mm.data.sources.json_wrappers import resembles_a_wrapper
from nemo_mm.data.sources.known_columns import KnownColumns
from nemo_mm.data.sources.listing import listed
from nemo_mm.data.sources.splits import choose_split, is_only_a_split, some_of
from nemo_mm.data.sources.text_files import encoding_problem, read_text
from nemo_mm.data.sources.walking import walk
from nemo_mm.errors import DataError
from nemo_mm.utils.console import counted
from nemo_mm.utils.files import check_stamp, file_stamp, fingerprint

_CLASS_COLUMN = "label"
_CAPTION_SUFFIXES = (".txt", ".TXT", ".caption")
_LARGEST_DESCRIPTION_BYTES = 1 << 20


def describe_media_beside(folder: AnyPath, files: list[str], dataset: DatasetConfig) -> bool:
    """Return whether the data files are one `.json` per media file, which they do not name."""
    if not all(name.endswith(".json") for name in files):
        return False
    first = _small_object(folder / files[0], dataset.encoding)
    if not first or resembles_a_wrapper(first):
        return False
    if KnownColumns(dataset).roles(first) & {"images", "videos", "audios"}:
        return False
    media = {_stem(name): name for name in walk(folder) if kind_of(name)}
    if not all(_stem(name) in media for name in files):
        return False
    return Path(media[_stem(files[0])]).name not in str(first)


def _small_object(path: AnyPath, encoding: str | None) -> dict[str, Any]:
    """Return the object that is a small file's whole content, or else an empty one."""
    if not path.is_file() or listed(path).size > _LARGEST_DESCRIPTION_BYTES:
        return {}
    try:
        value = json.loads(read_text(path, encoding))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def media_shard(folder: AnyPath, dataset: DatasetConfig, split: str) -> DataShard:
    """Return one shard with a record for each image, video or audio clip in the folder."""
    names = list(walk(folder))
    media = _of_split([name for name in names if kind_of(name)], folder, dataset, split)
    # The names start from this folder, wherever the media of other datasets lie.
    dataset = replace(dataset, image_folder=None, video_folder=None, audio_folder=None)
    if _CLASS_COLUMN in (dataset.prompt, dataset.response) and media:
        if not dataset.response:
            dataset = replace(dataset, formatting=dataset.formatting or "text")
        labelled = partial(map, _class_record, media)
        return DataShard(str(folder), folder, fingerprint(media), labelled, dataset=dataset)
    texts = {name for name in names if name.endswith((*_CAPTION_SUFFIXES, ".json"))}
    if not any(_texts_of(name, texts) for name in media):
        raise DataError(f"The dataset {folder} {_why_no_records(folder, media, names)}")
    digest, stamps = _digest(folder, media, texts)
    records = partial(_captioned_records, folder, media, texts, stamps, dataset.encoding)
    return DataShard(str(folder), folder, digest, records, dataset=dataset)


def _of_split(media: list[str], folder: AnyPath, dataset: DatasetConfig, split: str) -> list[str]:
    """Only a folder can be a split here, since a file's or a class's name may hold any word."""
    parents = {parent: _split_folder(parent) for parent in dict.fromkeys(map(_parent, media))}
    if not any(is_only_a_split(group.rpartition("/")[2]) for group in parents.values()):
        return media
    chosen = choose_split(sorted(set(parents.values())), split, bool(dataset.split), folder)
    return [name for name in media if parents[_parent(name)] in chosen]


def _parent(name: str) -> str:
    return name.rpartition("/")[0]


def _split_folder(parent: str) -> str:
    parts = parent.split("/")
    depth = next((at + 1 for at, part in enumerate(parts) if is_only_a_split(part)), 0)
    return "/".join(parts[:depth]) or "the other files"


def _class_record(name: str) -> RawRecord:
    if not (parent := _parent(name)):
        return RawRecord(None, None, f"{name} lies in no class's folder")
    return RawRecord(None, {kind_of(name): name, _CLASS_COLUMN: parent.rpartition("/")[2]})


def _texts_of(name: str, texts: set[str]) -> list[str]:
    """Return the `.json` and the caption of a media file: `a.txt` or `a.jpg.txt` for `a.jpg`."""
    stem = _stem(name)
    captions = [base + suffix for base in (name, stem) for suffix in _CAPTION_SUFFIXES]
    described = [f"{stem}.json"] if f"{stem}.json" in texts else []
    return described + [caption for caption in captions if caption in texts][:1]


def _digest(folder: AnyPath, media: list[str], texts: set[str]) -> tuple[str, dict[str, str]]:
    """Hash the texts' content, since their times differ between the copies on several nodes.

    Return each one's stamp too, by which a change before it is read will show.
    """
    digest, stamps = hashlib.sha256(), {}
    for name in media:
        digest.update(os.fsencode(name) + b"\0")
        for text in _texts_of(name, texts):
            if isinstance(path := folder / text, RemotePath):  # its listing has its version
                digest.update(listed(path).digest.encode())
                continue
            # A file that cannot be read is reported later, as a bad record.
            with suppress(OSError):
                stamps[text] = file_stamp(path)
                digest.update(path.read_bytes() + b"\0")
    return digest.hexdigest(), stamps


def _captioned_records(
    folder: AnyPath, media: list[str], texts: set[str], stamps: dict[str, str], encoding: str | None
) -> Iterator[RawRecord]:
    for name in media:
        own = _texts_of(name, texts)
        try:
            fields = _fields(folder, name, own, encoding)
            record = RawRecord(None, fields | {kind_of(name): name}, size=len(str(fields)))
        except DataError as error:
            record = RawRecord(None, None, str(error))
        for text in filter(stamps.__contains__, own):
            check_stamp(Path(str(folder), text), stamps[text])
        yield record


def _fields(folder: AnyPath, name: str, texts: list[str], encoding: str | None) -> dict[Any, Any]:
    if not texts:
        raise DataError(f"{name} has no caption; write {_stem(name)}.txt, or remove the file")
    fields: dict[Any, Any] = {}
    for file in texts:
        text = read_text(folder / file, encoding)
        if problem := encoding_problem(text):
            raise DataError(f"in {file}, {problem}")
        try:
            fields |= json.loads(text) if file.endswith(".json") else {"text": text.strip()}
        except (ValueError, TypeError, RecursionError) as error:
            raise DataError(f"{file} is not one JSON object ({error})") from error
    return fields


def _why_no_records(folder: AnyPath, media: list[str], names: list[str]) -> str:
    if not media:
        has_texts = any(name.endswith(".txt") for name in names)
        hint = f" To read its text files line by line, name '{folder}/*.txt'." if has_texts else ""
        return f"holds no data files. Check model.data.data_path and val_dataset.{hint}"
    classes = sorted({_parent(name).rpartition("/")[2] for name in media})
    hint = (
        f" To train on the names of their folders ({some_of(classes)}) as captions, set "
        f"model.data.prompt={_CLASS_COLUMN}."
    )
    return (
        f"holds {counted(len(media), 'media file')}, but no records or captions. Name the file of "
        "records in model.data.data_path, and this folder in model.data.image_folder; or add a "
        f"metadata.jsonl, or a .txt beside each file.{hint if len(classes) > 1 else ''}"
    )
