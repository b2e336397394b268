"""Count what happens to records while they are read, so that nothing happens in silence."""

from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path

from nemo_mm.data.remote import client
from nemo_mm.data.remote.paths import AnyPath
from nemo_mm.utils.addresses import protocol_of


def modified(path: AnyPath | str) -> list[int] | None:
    """Return a path's size and modification time, which its copies on other nodes share."""
    if protocol_of(address := str(path)):  # only a missing file is watched there
        return [found.size] if (found := client.status(address)) else None
    try:
        status = Path(address).stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]


class Watched(dict[AnyPath, list[int] | None]):
    """Holds what `modified` said of each path before it was read, so that no change is missed."""

    def add(self, path: AnyPath | None) -> None:
        if path and path not in self:
            self[path] = modified(path)


@dataclass(slots=True)
class ReadStats:
    """Each counter maps a short text to how often it applied. The index stores all of them."""

    repairs: Counter[str] = field(default_factory=Counter)
    """Harmless changes, such as "added a missing <image>"."""
    warnings: Counter[str] = field(default_factory=Counter)
    """Whole sentences that name what may be unintended, and the key that changes it."""
    corrections: Counter[str] = field(default_factory=Counter)
    """Readings that differ from those of runs with checkpoints of format 1 or 2, such as "answers
    with a weight of 0 are not trained". Resuming such a run lists them."""
    extra_fields: Counter[str] = field(default_factory=Counter)
    """The fields that were read although a record is whole without them, such as a `weight`. Runs
    with checkpoints of format 1 or 2 did not read them."""
    formats: Counter[str] = field(default_factory=Counter)
    columns: Counter[str] = field(default_factory=Counter)
    """The columns that the settings name."""
    reward_columns: Counter[str] = field(default_factory=Counter)
    """The columns that prompts hand to the reward functions."""
    contents: Counter[str] = field(default_factory=Counter)
    """Records with each kind of media, and trained and untrained answers."""
    unread: Counter[str] = field(default_factory=Counter)
    """Fields that nothing has read, as encoded by `UnreadField.key`."""
    watched: Watched = field(default_factory=Watched)
    """The paths whose change would outdate what was read."""

    def counters(self) -> dict[str, Counter[str]]:
        return {name: getattr(self, name) for name in _COUNTERS}

    def add(self, other: "ReadStats") -> None:
        """Add the counts of `other`."""
        for name in _COUNTERS:
            # This runs for each record, and `Counter.update` is slow to start.
            for key, count in getattr(other, name).items():
                getattr(self, name)[key] += count


_COUNTERS = tuple(option.name for option in fields(ReadStats) if option.name != "watched")
