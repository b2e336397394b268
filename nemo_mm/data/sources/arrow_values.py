"""Turn Arrow's rows back into the records that were stored: JSON, class names and no padding."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from nemo_mm.data.sources.base import RawRecord
from nemo_mm.utils.console import counted, quoted

# A decoder takes a value that is not null, and adds the corrections that it makes to the set.
Decoder = Callable[[Any, set[str]], Any]

JSON_DECODED = "values of Arrow's JSON type are decoded"
PADDING_REMOVED = "the nulls that pad tools and their calls in a table are removed"
LABELS_NAMED = "values of the type ClassLabel are read as their names"
MAPS_CONVERTED = "values of Arrow's map type are read as objects"

# These are written into the text whole, so their padding changes what is trained.
_RENDERED_FIELDS = (
    "tools",
    "tool_calls",
    "arguments",
    "parameters",
    "input_schema",
    "input",
    "args",
)
_MEDIA_FIELDS = {"bytes", "path"}
_FLAGS = {"false": False, "true": True}


def features_of(schema: Any) -> Mapping[str, Any]:
    """Return the description of the columns that `datasets` keeps in a file, if there is one."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


def decode_batch(batch: Any, features: Mapping[str, Any]) -> Iterator[RawRecord]:
    """Yield a batch's rows. Columns with nothing to decode in this batch cost nothing per row."""
    decoders = {
        name: decoder
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
        if (decoder := _decoder(column, features.get(name), name in _RENDERED_FIELDS))
    }
    size = batch.nbytes // max(len(batch), 1)
    for row in batch.to_pylist():
        yield _decode_row(row, decoders, size) if decoders else RawRecord(None, row, size=size)


def _decode_row(row: dict[str, Any], decoders: Mapping[str, Decoder], size: int) -> RawRecord:
    corrections: set[str] = set()
    for name, decoder in decoders.items():
        try:
            if row[name] is not None:
                row[name] = decoder(row[name], corrections)
        except (ValueError, RecursionError) as error:
            return RawRecord(None, None, f"the column {name!r} cannot be decoded: {error}")
    return RawRecord(None, row, size=size, corrections=tuple(sorted(corrections)))


def _decoder(array: Any, feature: Any, is_rendered: bool) -> Decoder | None:
    """Return what decodes an array's values, or None if they are right as they are."""
    from pyarrow import types

    kind = feature.get("_type") if isinstance(feature, dict) else None
    is_text = types.is_string(array.type) or types.is_large_string(array.type)
    if getattr(array.type, "extension_name", None) == "arrow.json" or (kind == "Json" and is_text):
        return _decode_json
    if kind == "ClassLabel" and feature.get("names") and types.is_integer(array.type):
        return _label_decoder(feature["names"])
    if types.is_struct(array.type):
        return _struct_decoder(array, feature, is_rendered)
    if types.is_map(array.type):
        return partial(_decode_map, _decoder(array.items, None, is_rendered))
    if types.is_nested(array.type) and not types.is_union(array.type):
        inner = _decoder(array.flatten(), _item_feature(feature), is_rendered)
        return partial(_decode_list, inner) if inner else None
    return None


def _item_feature(feature: Any) -> Any:
    """Return the feature of a list's items, in the spelling of any version of `datasets`."""
    if isinstance(feature, list):
        return feature[0] if feature else None
    is_list = isinstance(feature, dict) and isinstance(feature.get("_type"), str)
    return feature.get("feature", feature) if is_list else feature


def _struct_decoder(array: Any, feature: Any, is_rendered: bool) -> Decoder | None:
    children = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    if children.keys() == _MEDIA_FIELDS and not is_rendered:
        return None
    # Old versions of `datasets` store a sequence of structs as a struct of lists.
    features = _item_feature(feature) or {}
    decoders = {}
    for name, child in children.items():
        if decoder := _decoder(child, features.get(name), is_rendered or name in _RENDERED_FIELDS):
            decoders[name] = decoder
    is_padded = any(child.null_count > array.null_count for child in children.values())
    # In a message or a content part, the record formats read a null as absent anyway.
    is_message = children.keys() & {"role", "from"} or children.keys() >= {"type", "text"}
    if is_padded and (is_rendered or not is_message):
        return partial(_decode_padded, decoders, is_rendered)
    return partial(_decode_struct, decoders) if decoders else None


class _Unpadded(dict[str, Any]):
    """Holds a struct without its nulls. A user's hook that asks for one by name still gets None."""

    padding: Collection[str] = ()

    def __missing__(self, name: str) -> None:
        if name not in self.padding:
            raise KeyError(name)


def _decode_padded(
    decoders: Mapping[str, Decoder], is_rendered: bool, value: dict[str, Any], corrections: set[str]
) -> dict[str, Any]:
    # The padding goes first, so that a null which is written in JSON stays.
    present = _Unpadded((name, item) for name, item in value.items() if item is not None)
    present.padding = value.keys() - present.keys()
    if is_rendered and present.padding:
        corrections.add(PADDING_REMOVED)
    return _decode_struct(decoders, present, corrections)


def _decode_struct(
    decoders: Mapping[str, Decoder], value: dict[str, Any], corrections: set[str]
) -> dict[str, Any]:
    for name, decoder in decoders.items():
        if value[name] is not None:
            value[name] = decoder(value[name], corrections)
    return value


def _decode_list(inner: Decoder, items: list[Any], corrections: set[str]) -> list[Any]:
    return [None if item is None else inner(item, corrections) for item in items]


def _decode_map(
    inner: Decoder | None, pairs: list[tuple[Any, Any]], corrections: set[str]
) -> dict[Any, Any]:
    corrections.add(MAPS_CONVERTED)
    return {
        key: inner(item, corrections) if inner and item is not None else item for key, item in pairs
    }


def _decode_json(text: str, corrections: set[str]) -> Any:
    corrections.add(JSON_DECODED)
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"its type is JSON, but {quoted(text)} is not ({error.msg})") from error


def _label_decoder(names: list[str]) -> Decoder | None:
    """Labels that are named by their own numbers stay numbers, and true and false become flags."""
    if names == [str(number) for number in range(len(names))]:
        return None
    if {str(name).lower() for name in names} == _FLAGS.keys():
        return partial(_decode_label, [_FLAGS[str(name).lower()] for name in names])
    return partial(_decode_label, names)


def _decode_label(names: list[Any], number: int, corrections: set[str]) -> Any:
    corrections.add(LABELS_NAMED)
    if number >= len(names):
        raise ValueError(
            f"it holds the label {number}, but names only {counted(len(names), 'class', 'classes')}"
        )
    return names[number] if number >= 0 else None  # `datasets` marks a missing label with -1.
