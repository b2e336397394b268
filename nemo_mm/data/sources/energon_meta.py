"""Read what `energon prepare` writes into `.nv-meta`: the shards of each split, and the fields."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import yaml

from nemo_mm.data.remote.paths import AnyPath, RemotePath
from nemo_mm.data.remote.patterns import expand_braces
from nemo_mm.data.sources.splits import names_in, some_of, split_of
from nemo_mm.errors import DataError
from nemo_mm.utils.console import counted, quoted, shorten

log = logging.getLogger(__name__)

META = ".nv-meta"
_FEW_SHARDS = 8
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TYPE_NAMES: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}


class PreparedShard(NamedTuple):
    path: AnyPath
    samples: int | None
    """How many the shard held when it was prepared, the excluded ones too."""
    excluded_keys: list[str]


def is_prepared(folder: AnyPath) -> bool:
    return folder.is_dir() and (folder / META).is_dir()


def read_mapping(file: AnyPath) -> dict[str, Any]:
    """Read YAML or JSON as plain values. Nothing that it names is imported."""
    try:
        content = file.read_bytes()
        value = json.loads(content) if file.suffix == ".json" else yaml.load(content, _LOADER)
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise DataError(
            f"{file} is not valid: {shorten(' '.join(str(error).split()), 300)}"
        ) from error
    return expect(value, dict, file, "its content")


def expect(value: Any, kind: type, file: object, what: str) -> Any:
    if not isinstance(value, kind):
        raise DataError(f"{file}: {what} must be {_TYPE_NAMES[kind]}, not {quoted(value)}.")
    return value


def named_split(split: str, parts: Collection[str], file: AnyPath) -> str:
    """Return what a file calls a split. Our `validation` is most often its `val`."""
    if split in parts:
        return split
    usual = split_of(split) if split in ("validation", "val") else None
    if len(alike := names_in(usual, map(str, parts)) if usual else []) == 1:
        return alike[0]
    raise DataError(
        f"{file} has no split {split!r}, only {some_of(parts)}. Choose one, as in {{path: PATH, "
        "split: NAME}. To validate on a part of the training data, set model.data.val_rate."
    )


def shards_of_split(folder: AnyPath, split: str, config: str | None) -> list[PreparedShard]:
    file = _required(folder, *([config] if config else ["split.yaml", "split.json"]))
    content = read_mapping(file)
    parts = expect(content.get("split_parts"), dict, file, "`split_parts`")
    split = named_split(split, parts, file)
    excluded = set(_names(content.get("exclude"), file, "`exclude`"))
    names = [name for name in _names(parts[split], file, f"`{split}`") if name not in excluded]
    if not names:
        raise DataError(
            f"{file} gives the split {split!r} no shards. Choose another, as in {{path: {folder}, "
            "split: NAME}. To validate on a part of the training data, set model.data.val_rate."
        )
    keys = defaultdict(list)
    for entry in sorted(excluded):
        shard, mark, key = entry.partition(".tar/")
        if mark:
            keys[f"{shard}.tar"].append(key)
    if isinstance(folder, RemotePath) and len(names) > _FEW_SHARDS:
        folder.files_below()  # one request then tells of a thousand shards
    counts = _shard_counts(folder)
    shards = [PreparedShard(folder / name, counts.get(name), keys[name]) for name in names]
    if missing := [shard.path for shard in shards if not shard.path.is_file()]:
        raise DataError(
            f"{file} lists {counted(len(missing), 'shard that does', 'shards that do')} not exist: "
            f"{some_of(missing, 3)}. Fetch what is missing, or add it to its `exclude`."
        )
    return shards


def field_map_of(folder: AnyPath, config: str | None) -> dict[str, str] | None:
    """Return where each field of a sample lies, or None if code was meant to decide that."""
    file = _required(folder, config or "dataset.yaml")
    content = read_mapping(file)
    if not content.get("field_map"):
        named = content.get("sample_type") or content
        code = content.get("sample_loader") or expect(named, dict, file, "the type").get(
            "__class__"
        )
        log.warning(
            "%s leaves its fields to code (%s), which is never run here. The parts are read by "
            "their names instead. Look at the result with `nemo-mm data show`; to map them "
            "otherwise, add a `field_map`, or set model.data.pre_tokenization_hook.",
            *(file, code),
        )
        return None
    field_map = expect(content["field_map"], dict, file, "`field_map`")
    return {
        str(name): expect(place, str, file, f"the place of the field {name!r}")
        for name, place in field_map.items()
    }


def _names(patterns: Any, file: AnyPath, what: str) -> list[str]:
    listed = expect(patterns or [], list, file, what)
    return [name for pattern in listed for name in expand_braces(str(pattern))]


def _shard_counts(folder: AnyPath) -> dict[str, int]:
    if (file := _first(folder, ".info.json", ".info.yaml")) is None:
        return {}
    counts = expect(read_mapping(file).get("shard_counts"), dict, file, "`shard_counts`")
    return {name: count for name, count in counts.items() if isinstance(count, int)}


def _first(folder: AnyPath, *names: str) -> AnyPath | None:
    return next((file for name in names if (file := folder / META / name).is_file()), None)


def _required(folder: AnyPath, *names: str) -> AnyPath:
    if (file := _first(folder, *names)) is None:
        raise DataError(
            f"{folder / META / names[0]} does not exist. Run `energon prepare` again, or read the "
            f"shards without it, as '{folder}/*.tar'."
        )
    return file
