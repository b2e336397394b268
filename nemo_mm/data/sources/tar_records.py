"""Turn the parts of a tar's sample into an ordinary record, for the formats to recognise."""

import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.conversation import PLACEHOLDERS
from nemo_mm.data.formats.columns import USUAL_NAMES
from nemo_mm.data.formats.fields import column_name
from nemo_mm.data.formats.media_fields import kind_of
from nemo_mm.data.sources.base import RawRecord
from nemo_mm.data.sources.known_columns import KnownColumns
from nemo_mm.data.sources.pickled_lists import COLUMN_OF_PICKLED, read_pickled_list
from nemo_mm.data.sources.tar_samples import TarSample
from nemo_mm.data.sources.text_files import MAX_RECORD_CHARACTERS, TOO_LARGE, encoding_problem
from nemo_mm.errors import ConfigError, DataError

_TEXT_SUFFIXES = ("txt", "text", "transcript", "cls")
_FIELD_OF_PART = {"txt": "text", "cls": "label", **COLUMN_OF_PICKLED}
_NUMBER = re.compile(r"(\d+)")


def raw_records(
    samples: Iterable[TarSample], convert: Callable[[TarSample], dict[str, Any]]
) -> Iterator[RawRecord]:
    """Yield each sample as `convert` makes it. What that refuses is a bad record."""
    for sample in samples:
        if sample.error:
            yield RawRecord(None, None, sample.error)
            continue
        try:
            record = {"__key__": sample.key} | convert(sample)
        except DataError as error:
            yield RawRecord(None, None, f"in the sample {sample.key}, {error}")
        else:
            size = sum(map(len, sample.parts.values()))
            yield RawRecord(None, record, size=size, place=sample.place)


@lru_cache(maxsize=1024)
def kind_of_part(part: str) -> str | None:
    return kind_of(f"key.{part}")


def decode_part(part: str, content: bytes, encoding: str | None) -> Any:
    """Decode JSON and text. Media stay bytes, and so do arrays, tensors and other pickles."""
    if part.endswith(".gz"):
        return decode_part(part.removesuffix(".gz"), _gunzip(part, content), encoding)
    if kind_of_part(part):
        return content
    if (suffix := part.rpartition(".")[2]) in COLUMN_OF_PICKLED:
        return read_pickled_list(part, content)
    try:
        text = content.decode(encoding or "utf-8-sig", "surrogateescape")
    except LookupError as error:
        raise ConfigError(f"model.data.encoding={encoding} is no text encoding.") from error
    problem = encoding_problem(text)
    if suffix != "json" and suffix not in _TEXT_SUFFIXES:
        return content if problem or "\0" in text else text.strip()
    if problem:
        raise DataError(f"in the part {part!r}, {problem}")
    try:
        return json.loads(text) if suffix == "json" else text.strip()
    except (ValueError, RecursionError) as error:
        raise DataError(f"the part {part!r} is not valid JSON ({error})") from error


def _gunzip(part: str, content: bytes) -> bytes:
    unpacker = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        unpacked = unpacker.decompress(content, MAX_RECORD_CHARACTERS)
    except zlib.error as error:
        raise DataError(f"the part {part!r} cannot be unpacked ({error})") from error
    if not unpacker.eof:
        raise DataError(
            TOO_LARGE if unpacker.unconsumed_tail else f"the part {part!r} is cut short"
        )
    return unpacked


class PartsToRecord:
    """Gives the fields of a sample's JSON, its texts by their parts' names, and its media."""

    def __init__(self, dataset: DatasetConfig) -> None:
        self._encoding, self._known = dataset.encoding, KnownColumns(dataset)
        named = {role: getattr(dataset, role) for role in USUAL_NAMES}
        self._named = {column_name(name) for name in named.values() if name}
        self._columns = {
            kind: (named[f"{kind}s"],) if named[f"{kind}s"] else USUAL_NAMES[f"{kind}s"]
            for kind in PLACEHOLDERS
        }

    def __call__(self, sample: TarSample) -> dict[str, Any]:
        record: dict[str, Any] = {}
        media: dict[str, bytes] = {}
        for part in sorted(sample.parts, key=lambda part: part != "json"):
            value = decode_part(part, sample.parts[part], self._encoding)
            if part in self._named:  # as in model.data.response=txt
                record[part] = value
            elif kind_of_part(part):
                media[part] = value
            else:
                self._add_fields(record, part.removesuffix(".gz"), value)
        if media:
            self._add_media(record, MediaParts(sample.key, media))
        return record

    def _add_fields(self, record: dict[str, Any], part: str, value: Any) -> None:
        stem, _, suffix = part.rpartition(".")
        is_plain = suffix == "json" or suffix in _TEXT_SUFFIXES
        name = stem if stem and is_plain else _FIELD_OF_PART.get(part, part)
        if isinstance(value, dict) and (part == "json" or self._known.make_a_record(value)):
            fields = value
        else:
            fields = {"conversations" if name == "json" and type(value) is list else name: value}
        for name, item in fields.items():
            # A second value keeps its part's name, under which it is reported as unread.
            is_taken = record.get(name) not in (None, "", item) and part not in COLUMN_OF_PICKLED
            record[f"{name}_{part}".replace(".", "_") if is_taken else name] = item

    def _add_media(self, record: dict[str, Any], media: "MediaParts") -> None:
        """Put the media where the JSON names them, and the others in the usual columns."""
        columns = [name for names in self._columns.values() for name in names]
        for name, value in record.items():
            if name in columns or isinstance(value, list | dict):
                record[name] = media.fill_in(value, is_reference=name in columns)
        used_kinds = set(map(kind_of_part, media.used))
        for kind, names in self._columns.items():
            if kind in used_kinds or not (parts := _main_parts(media.parts, kind)):
                continue
            # These name the files from which the shard was made.
            given = [name for name in names if record.pop(name, None) is not None]
            items = [media.take(part) for part in parts]
            if len(items) == 1 and names[0] in (given or names):
                record[names[0]] = items[0]
            else:
                record[names[-1]] = items
        for part in media.parts.keys() - media.used:
            record[part.replace(".", "_")] = media.parts[part]


class MediaParts:
    """Hands out a sample's media, and remembers which."""

    def __init__(self, key: str, parts: dict[str, bytes]) -> None:
        self._prefix, self.parts, self.used = (
            f"{key.rpartition('/')[2]}.".lower(),
            parts,
            set[str](),
        )

    def take(self, part: str) -> bytes:
        self.used.add(part)
        return self.parts[part]

    def fill_in(self, value: Any, is_reference: bool) -> Any:
        """Replace names such as `0.jpg` or `KEY.0.jpg`, in media columns and in content parts."""
        if isinstance(value, list):
            return [self.fill_in(item, is_reference) for item in value]
        if isinstance(value, dict):
            is_part = is_reference or str(value.get("type")).removesuffix("_url") in PLACEHOLDERS
            return {name: self.fill_in(item, is_part) for name, item in value.items()}
        if is_reference and isinstance(value, str):
            part = value.lower().rpartition("/")[2].removeprefix(self._prefix)
            return self.take(part) if part in self.parts else value
        return value


def _main_parts(parts: Collection[str], kind: str) -> list[str]:
    """List a kind's parts in natural order. Beside a plain `jpg`, a `depth.png` is not one."""
    own = [part for part in parts if kind_of_part(part) == kind and not part.startswith("rejected")]
    if len(own) < 2:
        return own
    if any("." not in part for part in own):
        own = [part for part in own if "." not in part or _NUMBER.search(part.rpartition(".")[0])]
    return sorted(own, key=_natural_order)


def _natural_order(part: str) -> list[Any]:
    pieces = _NUMBER.split(part.rpartition(".")[0])
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]
