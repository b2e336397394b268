"""Read all of a stream's data for `data check` and `data show`, with the cache of one window."""

from collections.abc import Callable, Iterator, Sequence

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.dataset import Corpus, Part, named_datasets, open_parts
from nemo_mm.data.records import Problem, Readers, RecordReader
from nemo_mm.data.sample import Sample
from nemo_mm.data.streaming.shards import Shards
from nemo_mm.utils.progress import counting

_COLUMNS = ("record", "line", "length", "targets", "frames", "was_cut", "is_pair")


class _Summary:
    """Keeps what a report needs of a part, once its files have left the cache."""

    def __init__(self, part: Part) -> None:
        self.name, self.digest, self.library = part.name, part.digest, part.library
        self.columns = {name: part.columns[name].copy() for name in _COLUMNS}
        self.metadata, self._problems = part.metadata, part.problems()

    def __len__(self) -> int:
        return len(self.columns["length"])

    def samples(self, item: int) -> list[Sample]:
        raise LookupError(f"{self.name} has left the cache.")

    def problem(self, item: int, message: str) -> Problem:
        record, line = (int(self.columns[name][item]) for name in ("record", "line"))
        return Problem(self.name, record, line or None, message)

    def problems(self) -> list[Problem]:
        return self._problems


def survey(
    readers: Readers, find_broken: Callable[[Corpus], dict[int, str]]
) -> tuple[Corpus, dict[int, str]]:
    """Return a corpus without its samples, and the items that `find_broken` has named in it."""
    datasets, broken, first = dict[str, list[Part]](), dict[int, str](), 0
    for name, (entry, split) in named_datasets(readers.data).items():
        datasets[name] = []
        for parts in _windows(entry, split, readers):
            window = Corpus({name: parts})
            broken |= {first + item: why for item, why in find_broken(window).items()}
            datasets[name] += map(_Summary, parts)
            first += len(window)
    return Corpus(datasets), broken


def readers_in_turn(entry: DatasetConfig, split: str, readers: Readers) -> Iterator[RecordReader]:
    """Yield a dataset's readers. Each can be read until the next is asked for."""
    shards = Shards(readers)
    if (numbers := shards.add_dataset(0, entry, split)) is None:
        yield from readers.open(entry, split)
    for number in numbers or ():
        with shards.holding([number]):
            yield from shards.readers(number)


def _windows(entry: DatasetConfig, split: str, readers: Readers) -> Iterator[Sequence[Part]]:
    shards, size = Shards(readers), readers.data.streaming_window
    if (numbers := shards.add_dataset(0, entry, split)) is None:
        yield list(open_parts(entry, split, readers))
        return
    with counting(f"Checking {entry.path}", "shards") as advance:
        for start in range(0, len(numbers), size):
            with shards.holding(window := numbers[start : start + size]):
                yield shards.parts(window)
            advance(len(window))
