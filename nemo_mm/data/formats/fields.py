"""Hand out the fields of a record, and remember those that nobody has asked for."""

from collections.abc import Iterator
from typing import Any

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.read_stats import ReadStats


def column_name(name: object) -> str:
    """Normalise a field's name: letter case and outer white space do not tell fields apart."""
    return str(name).strip().lower()


def column_value(record: dict[str, Any], name: str) -> Any:
    """Return the record's field whose normalised name is `name`, or None."""
    return next((value for key, value in record.items() if column_name(key) == name), None)


def is_empty(value: Any) -> bool:
    """Return whether a field holds nothing. pandas writes NaN for an empty cell."""
    if isinstance(value, float):
        return value != value
    return value is None or (isinstance(value, str | list | dict) and not value)


class Fields:
    """Holds one object of a record: the record itself, a message, a content part or a call.

    Names are asked for in lower case. A field counts as read once it has been taken.
    """

    __slots__ = ("_left", "path")

    def __init__(self, value: dict[Any, Any], path: str, ignored: frozenset[str]) -> None:
        self.path = path
        self._left = {column_name(name): (name, item) for name, item in value.items()}
        if len(self._left) < len(value):  # of `Text` and `text`, the later is read
            read = [name for name, _ in self._left.values()]
            self._left |= {f" {n}": (n, item) for n, item in value.items() if n not in read}
        if ignored:
            self._left = {
                key: entry
                for key, entry in self._left.items()
                if ignored.isdisjoint((key.strip().lower(), column_name(self._name(entry[0]))))
            }

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def names(self) -> list[str]:
        return list(self._left)

    def peek(self, name: str) -> Any:
        return entry[1] if (entry := self._left.get(name)) else None

    def find(self, *names: str) -> str | None:
        """Return the first of the names whose field holds something."""
        for name in names:
            if name in self._left and not is_empty(self._left[name][1]):
                return name
        return None

    def take(self, *names: str) -> Any:
        """Take the first of the fields that is not null, and return its value."""
        for name in names:
            if (entry := self._left.pop(name, None)) and entry[1] is not None:
                return entry[1]
        return None

    def adopt(self, other: "Fields", name: str) -> None:
        """Move a field here from an object within this one."""
        if other.find(name) and not self.find(name):
            self._left[name] = other._left.pop(name)

    def full_name(self, name: str) -> str:
        """Return a field's name as reports spell it, such as `messages.weight`."""
        return self._name(self._left[name][0])

    def unread(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._left.values():
            if not is_empty(value):
                yield self._name(name), value

    def _name(self, name: object) -> str:
        return f"{self.path}.{str(name).strip()}" if self.path else str(name).strip()


class Reading:
    """Follows the reading of one record: its settings, its counts and all of its objects."""

    def __init__(self, record: dict[Any, Any], dataset: DatasetConfig, stats: ReadStats) -> None:
        self.dataset, self.stats = dataset, stats
        self._ignored = frozenset(map(column_name, dataset.ignore_fields or ()))
        self._objects: list[Fields] = []
        self.record = self.open(record, "")

    def open(self, value: dict[Any, Any], path: str) -> Fields:
        self._objects.append(fields := Fields(value, path, self._ignored))
        return fields

    def take_extra(self, fields: Fields, name: str) -> Any:
        """Take a field that the record could also be read without, and count it as such."""
        self.stats.extra_fields[fields.full_name(name)] = 1
        return fields.take(name)

    def unread(self) -> Iterator[tuple[str, Any]]:
        for fields in self._objects:
            yield from fields.unread()


class WatchedRecord(dict[Any, Any]):
    """Notes the keys that a user's converter asks for. Going through them asks for all."""

    def __init__(self, fields: Fields, record: dict[Any, Any]) -> None:
        super().__init__((key, item) for key, item in record.items() if column_name(key) in fields)
        self._fields = fields

    def _note(self, *keys: object) -> None:
        for key in keys:
            self._fields.take(column_name(key))

    def __getitem__(self, key: Any) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self._note(key)
        return super().get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        self._note(key)
        return super().pop(key, *default)

    def __iter__(self) -> Iterator[Any]:
        self._note(*super().keys())
        return super().__iter__()

    def items(self) -> Any:
        self._note(*super().keys())
        return super().items()

    def values(self) -> Any:
        self._note(*super().keys())
        return super().values()

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)  # so that `copy.deepcopy` gives a plain record
