"""Tell the split of a file, a folder or a list from its name, as the `datasets` library does."""

import re
from collections.abc import Iterable

from nemo_mm.errors import DataError

TRAIN = "train"
_KEYWORDS = {
    TRAIN: ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLITS = {keyword: split for split, keywords in _KEYWORDS.items() for keyword in keywords}
_SEPARATOR = "[-._ 0-9/]"


def split_of(name: str) -> str | None:
    """Return the split of a name or a relative path, in which the outermost folder decides.

    Of several keywords in one name the last counts, as in `dev_tools_train.json`.
    """
    for part in name.lower().split("/"):
        if found := [word for word in re.split(_SEPARATOR, part) if word in _SPLITS]:
            return _SPLITS[found[-1]]
    return None


def names_in(split: str, names: Iterable[str]) -> list[str]:
    """Return the names that belong to a split, which may be a custom one such as `train_sft`."""
    usual = _SPLITS.get(split.lower())
    members = [name for name in names if not usual or split_of(name) == usual]
    if split in _KEYWORDS:
        return members
    word = re.compile(f"(^|{_SEPARATOR}){re.escape(split)}($|{_SEPARATOR})", re.IGNORECASE)
    spelled_so = list(filter(word.search, members))
    return spelled_so or (members if usual else [])


def missing_split(place: object, split: str, names: Iterable[str]) -> DataError:
    found = ", ".join(sorted({split_of(name) or name for name in names}))
    return DataError(
        f"The dataset {place} has no split {split!r}, only {found}. Choose one, as in "
        f"{{path: {place}, split: NAME}}. To validate on a part of the training data, set "
        "model.data.val_rate in place of val_dataset."
    )


def some_of(names: Iterable[object], limit: int = 8) -> str:
    """List the first few names for a message, and count the others."""
    listed = list(map(str, names))
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
