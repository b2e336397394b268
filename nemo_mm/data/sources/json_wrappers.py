"""Find the records of a JSON document that keeps them under a key, as in {"data": [...]}."""

import logging
import re
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.known_columns import KnownColumns
from nemo_mm.data.sources.splits import TRAIN, missing_split, names_in, some_of, split_of

log = logging.getLogger(__name__)

_WRAPPER_KEYS = frozenset({"data", "records", "examples", "annotations", "train"})
_DOCUMENT_KEYS = frozenset({"text", "output"})
_PAGE_FIELD = re.compile(r"(^|_)(id|version|page|next|cursor|source|name|date|status|object)$")


def resembles_a_wrapper(value: Any) -> bool:
    """Return whether an object's only list has a name under which exports keep their records."""
    if not isinstance(value, dict) or _WRAPPER_KEYS.isdisjoint(value):
        return False
    lists = _lists(value)
    return len(lists) == 1 and lists[0] in _WRAPPER_KEYS and _DOCUMENT_KEYS.isdisjoint(value)


class Wrappers:
    """Opens the wrappers of one file. Its methods return None for a value that is a record."""

    def __init__(self, path: Path, dataset: DatasetConfig) -> None:
        self._path, self._split = path, dataset.split or TRAIN
        self._known = KnownColumns(dataset)
        self._reported: set[str] = set()
        self._has_pages = False

    def of_document(self, value: Any) -> list[Any] | None:
        """Return the records in a value that is the whole file."""
        if not isinstance(value, dict) or self._is_record(value):
            return None
        keys = self._wanted_lists(value)
        if not keys:
            return None
        self._report_others(value, keys)
        return [record for key in keys for record in value[key]]

    def of_page(self, value: Any) -> list[Any] | None:
        """Return the records in one value of several, as when the pages of an export are joined."""
        if not resembles_a_wrapper(value):
            return None
        (key,) = _lists(value)
        if self._known.roles(value) or not all(
            name == key or _is_about_a_page(name, item) for name, item in value.items()
        ):
            return None
        if not (self._holds_records(value[key]) if value[key] else self._has_pages):
            return None
        self._has_pages = True
        self._report_others(value, [key])
        return value[key]

    def _is_record(self, value: dict[str, Any]) -> bool:
        known = self._known
        if known.make_a_record(value, rare=False) or not _DOCUMENT_KEYS.isdisjoint(value):
            return True
        if {"prompt", "response"} <= known.roles(value):
            return True
        if any(self._holds_records(value[key]) for key in _lists(value) if not known.role(key)):
            return False
        return known.make_a_record(value) or "prompt" in known.roles(value, rare=False)

    def _holds_records(self, items: list[Any]) -> bool:
        return _holds_objects(items) and bool(self._known.roles(items[0]))

    def _wanted_lists(self, value: dict[str, Any]) -> list[str]:
        lists = _lists(value)
        if resembles_a_wrapper(value):
            return lists
        tables = [key for key in lists if _holds_objects(value[key])]
        if self._split in tables:
            return [self._split]
        if any(split_of(key) == TRAIN for key in tables):
            if wanted := names_in(self._split, tables):
                return wanted
            raise missing_split(self._path, self._split, tables)
        if len(tables) == 1 and tables[0] in _WRAPPER_KEYS:
            return tables
        if len(tables) > 1:
            # Lists such as COCO's refer to each other, so one alone would be half of each record.
            log.warning(
                "%s holds several lists (%s), so it is one record. Join them in a "
                "model.data.pre_tokenization_hook, or read one with {path: %s, split: NAME}.",
                *(self._path, some_of(tables), self._path),
            )
        return []

    def _report_others(self, value: dict[str, Any], keys: list[str]) -> None:
        others = [key for key in value if key not in keys and key not in self._reported]
        if not others:
            return
        self._reported.update(others)
        may_matter = self._known.roles(others) or any(
            isinstance(value[key], list) or split_of(key) for key in others
        )
        log.log(
            logging.WARNING if may_matter else logging.INFO,
            "%s: reading the records under %s, and leaving out %s.",
            *(self._path, some_of(keys), some_of(others)),
        )


def _is_about_a_page(name: str, value: Any) -> bool:
    """Return whether a field may describe a page. Any other text may be a record's own."""
    return not isinstance(value, str) or bool(_PAGE_FIELD.search(name.lower()))


def _lists(value: dict[str, Any]) -> list[str]:
    return [key for key, item in value.items() if isinstance(item, list)]


def _holds_objects(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict)
