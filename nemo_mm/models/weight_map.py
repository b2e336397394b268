"""Translate our names of weights into those in transformers' files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class RowMapping(NamedTuple):
    """This maps a row range of one of our tensors to a row range of one of transformers'."""

    name: str
    our_start: int
    their_start: int
    rows: int


def whole_tensor(name: str, rows: int) -> list[RowMapping]:
    """Return the row mapping of a tensor that transformers stores whole under `name`."""
    return [RowMapping(name, 0, 0, rows)]


@dataclass(frozen=True)
class WeightMap:
    """Each table maps the start of a name to another. The first entry that fits counts.

    The names to map are `tower.…`, `projector.…`, and for the decoder those of transformers'
    causal language models: `model.…` and `lm_head.…`. A name that nothing fits stays as it is.
    """

    files: Mapping[str, str] = field(default_factory=dict)
    """The names in the files, which an export writes and loading looks for first."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """The names in the loaded model, where those differ. PEFT's adapters go by these."""
    aliases: Sequence[Mapping[str, str]] = ()
    """Other tools' names, which are read but never written."""

    def file_name(self, name: str) -> str:
        return _rename(name, self.files) or name

    def module_name(self, name: str) -> str:
        return _rename(name, self.modules) or self.file_name(name)

    def spellings(self, name: str) -> list[str]:
        """List the names under which a file may hold this weight, the likeliest first."""
        renamed = (_rename(name, table) for table in (self.files, *self.aliases, self.modules))
        return [*filter(None, renamed), name]

    def respelt(self, stored: str) -> str:
        """Return the name in an export of a weight that a file holds under any of its spellings."""
        for table in (self.files, *self.aliases, self.modules):
            if ours := _rename(stored, {theirs: start for start, theirs in table.items()}):
                return self.file_name(ours)
        return stored


def _rename(name: str, table: Mapping[str, str]) -> str | None:
    for ours, theirs in table.items():
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    return None
