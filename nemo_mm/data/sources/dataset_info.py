"""Read the datasets that LLaMA-Factory's `dataset_info.json` describes."""

import json
import logging
from collections.abc import Iterator
from dataclasses import fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import Columns, DatasetConfig
from nemo_mm.data.remote.paths import AnyPath, as_path
from nemo_mm.data.remote.patterns import as_folder
from nemo_mm.data.sources.base import DataShard, DataSource
from nemo_mm.data.sources.find import open_shards
from nemo_mm.data.sources.hub import hub_shard
from nemo_mm.data.sources.known_columns import KnownColumns
from nemo_mm.data.sources.splits import TRAIN, choose_split, some_of, split_of
from nemo_mm.data.sources.text_files import read_text
from nemo_mm.errors import DataError
from nemo_mm.utils.addresses import OBJECT_STORES, protocol_of

log = logging.getLogger(__name__)

_FILE_NAME = "dataset_info.json"
_OTHER_PLACES = ("ms_hub_url", "om_hub_url", "script_url")
_PLACES = ("file_name", "cloud_file_name", "hf_hub_url", *_OTHER_PLACES)
_TYPES: dict[str, type] = {"ranking": bool, "columns": dict, "tags": dict}
_TYPES |= dict.fromkeys((*_PLACES, "formatting", "split", "subset", "folder"), str)
_TYPE_NAMES: dict[type, str] = {str: "text", bool: "true or false", dict: "an object"}
_SETTINGS = ("formatting", "ranking", "split")
_MAPPED = {option.name for option in fields(Columns)}.difference(_SETTINGS)


class DatasetInfoSource(DataSource):
    """Reads the entries that `subset` names, given the description or its folder as the path."""

    def claims(self, location: str) -> bool:
        is_named = location.rpartition("/")[2] == _FILE_NAME
        return bool((is_named or as_folder(location)) and _entries(_description(location)))

    def shards(self, path: str, dataset: DatasetConfig, split: str, cache: Path) -> list[DataShard]:
        file = _description(path)
        entries = _entries(file)
        return [
            shard
            for name in _chosen_names(entries, file, dataset, split)
            for shard in _Entry(file, name, entries[name]).shards(dataset, split, cache)
        ]


def _description(location: str) -> AnyPath:
    path = as_path(location)
    return path if path.name == _FILE_NAME else path / _FILE_NAME


def _entries(file: AnyPath) -> dict[str, dict[str, Any]]:
    """Return the entries by name. The `datasets` library's file of the same name has none."""
    if not file.is_file():
        return {}
    try:
        content = json.loads(read_text(file, None))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is not valid JSON ({error}). Mend it, or move it.") from error
    items = content.items() if isinstance(content, dict) else ()
    entries = {name: entry for name, entry in items if isinstance(entry, dict)}
    has_place = any(isinstance(one.get(key), str) for one in entries.values() for key in _PLACES)
    return entries if has_place else {}


def _chosen_names(
    entries: dict[str, dict[str, Any]], file: AnyPath, dataset: DatasetConfig, split: str
) -> list[str]:
    asked = dataset.subset or (dataset.name if dataset.name in entries else None)
    if not asked:
        return _all_of_split(entries, file, dataset, split)
    names = [name.strip() for name in asked.split(",") if name.strip()]
    for name in names:
        if name not in entries:
            nearest = get_close_matches(name, entries, len(entries), cutoff=0)
            raise DataError(f"{file} has no dataset {name!r}. Set `subset` to {some_of(nearest)}.")
    return names


def _all_of_split(
    entries: dict[str, dict[str, Any]], file: AnyPath, dataset: DatasetConfig, split: str
) -> list[str]:
    """Take all of a user's own description, but not LLaMA-Factory's catalogue of downloads."""
    if len(entries) > 1 and not all("file_name" in entry for entry in entries.values()):
        raise DataError(
            f"{file} describes {len(entries)} datasets: {some_of(entries)}. Choose some, as in "
            f"{{path: {dataset.path}, subset: 'NAME,NAME'}}."
        )
    files = {name: str(entry.get("file_name", name)) for name, entry in entries.items()}
    listed = {_FILE_NAME, *(Path(name).name for name in files.values())}
    found = sorted(path.name for path in file.parent.glob("[!.]*.json*"))
    if unlisted := [name for name in found if name not in listed]:
        log.warning("Leaving out %s, which %s does not describe.", some_of(unlisted), file)
    if len(entries) == 1:
        return list(entries)
    labels = {name: name if split_of(name) else files[name] for name in entries}
    chosen = choose_split(list(labels.values()), split, bool(dataset.split), file)
    return sorted((name for name in entries if labels[name] in chosen), key=files.__getitem__)


class _Entry:
    """Holds the description of one dataset."""

    def __init__(self, file: AnyPath, name: str, keys: dict[str, Any]) -> None:
        self._home, self._place = file.parent, f"{file}, dataset {name!r}"
        self._keys = {key: value for key, value in keys.items() if value is not None}
        for key, value in self._keys.items():
            self._check_type(key, value, _TYPES.get(key, object))
        self._names = self._keys.get("columns", {}) | self._keys.get("tags", {})
        if unused := list(self._unused_keys()):
            log.warning("%s: these keys have no effect here: %s.", self._place, ", ".join(unused))

    def shards(self, dataset: DatasetConfig, split: str, cache: Path) -> list[DataShard]:
        settings = self._settings(dataset)
        shards = self._open(settings, split, cache)
        if settings.prompt and not settings.formatting and _holds_documents(shards[0], settings):
            settings = replace(settings, formatting="text")
            shards = self._open(settings, split, cache)
        return [replace(one, home=self._home, dataset=one.dataset or settings) for one in shards]

    def _check_type(self, key: str, value: Any, kind: type) -> None:
        if not isinstance(value, kind):
            raise DataError(f"{self._place}: {key!r} must be {_TYPE_NAMES[kind]}, not {value!r}.")

    def _unused_keys(self) -> Iterator[str]:
        for key in self._keys:
            if key == "num_samples":
                yield f"{key} (set `max_samples` or model.data.concat_sampling_probabilities)"
            elif key not in _TYPES:
                yield key
            elif key in ("subset", "folder") and "hf_hub_url" not in self._keys:
                yield f"{key} (it is for `hf_hub_url`)"
        for group in ("columns", "tags"):
            yield from (f"{group}.{key}" for key in self._keys.get(group, ()) if key not in _MAPPED)

    def _settings(self, dataset: DatasetConfig) -> DatasetConfig:
        """Fill in the settings that the user has left open."""
        described = {key: name for key, name in self._names.items() if key in _MAPPED and name}
        for key, name in described.items():
            self._check_type(key, name, str)
        # LLaMA-Factory gives such columns the chat template, even under the names that TRL uses.
        if described.keys() & {"response", "chosen"} and "messages" not in described:
            described["formatting"] = "alpaca"
        described |= {key: self._keys[key] for key in _SETTINGS if key in self._keys}
        added = {key: value for key, value in described.items() if getattr(dataset, key) is None}
        return replace(dataset, subset=None, **added)

    def _open(self, settings: DatasetConfig, split: str, cache: Path) -> list[DataShard]:
        keys = self._keys
        if name := keys.get("hf_hub_url"):
            subset, folder = keys.get("subset"), keys.get("folder")
            return [hub_shard(name, settings.split or TRAIN, subset, cache, folder)]
        place = keys.get("cloud_file_name") or keys.get("file_name")
        if protocol_of(place) in OBJECT_STORES:
            return open_shards(replace(settings, path=str(place)), split, cache)
        if protocol_of(place):
            raise DataError(f"{self._place}: {place} is not in s3://, gs:// or hf://. Download it.")
        if "file_name" not in keys:
            found = "".join(f", only {key!r}" for key in _PLACES if key in keys)
            raise DataError(
                f"{self._place} has no 'file_name' or 'hf_hub_url'{found}. Download its files, and "
                "name them in 'file_name'."
            )
        path = self._home / keys["file_name"]
        if not path.exists() or _description(str(path)).resolve().parent == self._home.resolve():
            raise DataError(f"{self._place}: its 'file_name' {path} is no data file or sub-folder.")
        return open_shards(replace(settings, path=str(path)), split, cache)


def _holds_documents(shard: DataShard, settings: DatasetConfig) -> bool:
    """Return whether records have no answer. An entry for pretraining names only a `prompt`."""
    first = next((raw.value for raw in shard.records() if isinstance(raw.value, dict)), None)
    return first is not None and not KnownColumns(settings).make_a_record(first, rare=False)
