"""Tell the split of a file, a folder or a list from its name, and choose those of one split."""

import logging
import re
from collections.abc import Collection, Iterable

from nemo_mm.errors import DataError

log = logging.getLogger(__name__)

TRAIN = "train"
_KEYWORDS = {
    TRAIN: ("train", "training", "trainset"),
    "validation": ("validation", "valid", "val", "dev", "valset", "devset", "holdout", "heldout"),
    "test": ("test", "testing", "eval", "evaluation", "testset", "testdev", "testmini"),
}
_SPLITS = {keyword: split for split, keywords in _KEYWORDS.items() for keyword in keywords}
_SEPARATOR = "[-._ 0-9/]"
_ENDING = re.compile(r"-\d+-of-\d+.*|(\.(gz|bz2|xz|jsonl?|ndjson|csv|tsv|parquet|arrow|tar|tgz))+$")


def split_of(name: str) -> str | None:
    """Return the split of a name or a relative path.

    The outermost part that is nothing but a split's name decides. Else the last keyword of the
    outermost part does, as in `dev_tools_train.json`.
    """
    for part in sorted(name.split("/"), key=lambda part: not is_only_a_split(part)):
        if found := [word for word in _words(part) if word in _SPLITS]:
            return _SPLITS[found[-1]]
    return None


def is_only_a_split(name: str) -> bool:
    """Return whether a name is like `test`, `val2017` or `train-00000-of-00002.parquet`."""
    return " ".join(_words(name)) in _SPLITS


def _words(name: str) -> list[str]:
    return list(filter(None, re.split(_SEPARATOR, _ENDING.sub("", name.lower()))))


def names_in(split: str, names: Iterable[str]) -> list[str]:
    """Return the names that belong to a split, which may be a custom one such as `train_sft`."""
    usual = _SPLITS.get(split.lower())
    members = [name for name in names if not usual or split_of(name) == usual]
    if split in _KEYWORDS:
        return members
    word = re.compile(f"(^|{_SEPARATOR}){re.escape(split)}($|{_SEPARATOR})", re.IGNORECASE)
    spelled_so = list(filter(word.search, members))
    return spelled_so or (members if usual else [])


def choose_split(names: Collection[str], split: str, is_named: bool, place: object) -> set[str]:
    """Return the names to read for a split, and warn of the others.

    `is_named` says that the settings ask for this split, and that it is not just the default.
    """
    chosen = _members(names, split, is_named, place)
    if others := [name for name in names if name not in chosen]:
        log.warning(
            "%s: reading the split %r, and leaving out %s. To read those, name their files or "
            "their split in model.data.data_path or val_dataset, as in {path: %s, split: NAME}.",
            *(place, split, some_of(others), place),
        )
    if split == TRAIN:
        warn_of_held_out([name for name in names if name in chosen], place)
    return chosen


def _members(names: Collection[str], split: str, is_named: bool, place: object) -> set[str]:
    wanted = set(names_in(split, names))
    others = {name for name in names if name not in wanted and split_of(name)}
    if wanted and (others or is_named):
        return wanted
    if not others:
        return set(names)
    if len(others) < len(names) and (split == TRAIN or not is_named):
        # With no `train` beside it, a name such as `unit_test_writing` may well be a topic.
        return set(names) - {name for name in others if _ends_in_a_split(name)}
    if not is_named and len(set(map(split_of, names))) == 1:
        return set(names)
    raise missing_split(place, split, names)


def _ends_in_a_split(name: str) -> bool:
    return any(word in _SPLITS for part in name.split("/") for word in _words(part)[-1:])


def warn_of_held_out(names: Iterable[str], place: object) -> None:
    """Warn of training data whose name suggests that it was meant to be held out."""
    if suspects := [name for name in names if split_of(name) not in (None, TRAIN)]:
        log.warning(
            "%s: training on %s, though named like test or validation data. If that is not meant, "
            "name only the training files in model.data.data_path.",
            *(place, some_of(suspects)),
        )


def missing_split(place: object, split: str, names: Iterable[str]) -> DataError:
    found = some_of(sorted({split_of(name) or name for name in names}))
    return DataError(
        f"The dataset {place} has no split {split!r}, only {found}. Choose one, as in "
        f"{{path: {place}, split: NAME}}, or name the files. To validate on a part of the training "
        "data, set model.data.val_rate in place of val_dataset."
    )


def some_of(names: Iterable[object], limit: int = 8) -> str:
    """List the first few names for a message, and count the others."""
    listed = list(map(str, names))
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
