"""Join indexed files into one numbered corpus, and split it into training and validation sets."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_mm.config.data_schema import DataConfig, DatasetConfig
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.formats.rated_answers import balance_notes
from nemo_mm.data.index.file_index import FileIndex
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.order import permutation
from nemo_mm.data.packs.stored import StoredPacks
from nemo_mm.data.processor import Processor
from nemo_mm.data.records import Problem, Readers, RecordReader
from nemo_mm.data.sample import Ids, Sample
from nemo_mm.data.sources.find import brings_validation
from nemo_mm.data.verdict import check_unread, count_skipped, log_notes, warn_of_problems
from nemo_mm.errors import ConfigError, DataError

log = logging.getLogger(__name__)
_LOG_SECONDS = 10.0


class Part(Protocol):
    """A part is an indexed file (its items are samples) or stored packs (its items are packs)."""

    name: str
    digest: str
    library: MediaLibrary

    @property
    def columns(self) -> Mapping[str, NDArray[Any]]: ...
    @property
    def metadata(self) -> Mapping[str, Any]: ...
    def __len__(self) -> int: ...
    def samples(self, item: int) -> list[Sample]: ...
    def problem(self, item: int, message: str) -> Problem: ...
    def problems(self) -> list[Problem]: ...


class Corpus:
    """Numbers the items of all parts of all datasets consecutively.

    A streamed corpus has further items, of which its arrays and `parts` know nothing. So look a
    step's items up with `locate`, `sizes` and `dataset_of`.
    """

    def __init__(self, datasets: Mapping[str, Sequence[Part]]) -> None:
        self.names, self._parts_by_dataset = list(datasets), list(datasets.values())
        self.parts = [part for parts in datasets.values() for part in parts]
        self._part_starts = np.cumsum([0, *map(len, self.parts)])
        self.dataset_starts = np.cumsum([0, *(sum(map(len, parts)) for parts in datasets.values())])
        self.lengths, self.frames = self.column("length"), self.column("frames")

    def __len__(self) -> int:
        return len(self.lengths)

    def column(self, name: str) -> Ids:
        return np.concatenate([np.empty(0, np.int32), *(part.columns[name] for part in self.parts)])

    def counts(self, name: str, datasets: int | None = None) -> Counter[str]:
        """Sum the counters of one name, as in `ReadStats`, over all or the first `datasets`."""
        parts = (part for parts in self._parts_by_dataset[:datasets] for part in parts)
        return sum((Counter(part.metadata.get(name, {})) for part in parts), Counter())

    def records(self) -> Ids:
        """Return a number for each item, which the items that one record has given share."""
        files: dict[str, int] = {}
        numbers = np.array([files.setdefault(part.name, len(files)) for part in self.parts], "i8")
        return numbers.repeat(np.diff(self._part_starts)) << 32 | self.column("record")

    def locate(self, item: int) -> tuple[Part, int]:
        """Return the part that holds an item, and the item's index within that part."""
        at = int(self._part_starts.searchsorted(item, "right")) - 1
        return self.parts[at], int(item - self._part_starts[at])

    def sizes(self, items: Ids) -> tuple[Ids, Ids]:
        """Return the items' lengths, and their numbers of frames."""
        return self.lengths[items], self.frames[items]

    def holding(self, items: Ids) -> AbstractContextManager[object]:
        """Keep these items readable during the block, also in the workers that it starts."""
        return nullcontext()

    def digests(self) -> list[str]:
        """Return a hash of each part's content, in which the copies of all nodes agree."""
        return [part.digest for part in self.parts]

    def files(self) -> list[list[Any]]:
        """Return the name, the digest and the number of items of each file."""
        return [[part.name, part.digest, len(part)] for part in self.parts]

    def dataset_of(self, items: Ids) -> Ids:
        return self.dataset_starts.searchsorted(items, "right") - 1

    def problem(self, item: int, message: str) -> Problem:
        part, local = self.locate(item)
        return part.problem(local, message)

    def problems(self) -> list[Problem]:
        return [problem for part in self.parts for problem in part.problems()]


@dataclass(frozen=True)
class RunData:
    corpus: Corpus
    training: list[Ids]
    """The items of each training dataset."""
    validation: Ids
    bad_records: int
    """How much of `skip_bad_records` is used up before step 1."""
    was_tolerated: bool = False
    """Whether a new run would have been refused this data."""


def validation_entries(data: DataConfig) -> list[DatasetConfig]:
    """Return the validation datasets.

    A built-in dataset brings its own, unless the settings ask for another.
    """
    if data.val_dataset or data.val_rate or data.valid_size:
        return data.validation_sets()
    drawn = [entry for entry in data.training_sets() if brings_validation(entry)]
    return [replace(entry, max_samples=data.val_max_samples, split="validation") for entry in drawn]


def named_datasets(data: DataConfig) -> dict[str, tuple[DatasetConfig, str]]:
    """Return the training datasets, then those for validation, each with its split."""
    training, validation = data.training_sets(), validation_entries(data)
    if not training:
        raise ConfigError("There is no data. Set model.data.data_path.")
    datasets: dict[str, tuple[DatasetConfig, str]] = {}
    for split, entries in (("train", training), ("validation", validation)):
        for entry in entries:
            name = entry.name or Path(entry.path).name.partition(".")[0] or "data"
            name += f"_{len(datasets)}" if name in datasets else ""
            datasets[name] = entry, split
    return datasets


def open_corpus(data: DataConfig, processor: Processor, takes_pairs: bool = False) -> Corpus:
    """Open the training datasets, then those for validation. Bad records do not raise here."""
    entries, datasets = named_datasets(data), dict[str, list[Part]]()
    readers, opened, logged = Readers(data, processor, takes_pairs), 0, time.monotonic()
    for name, (entry, split) in entries.items():
        datasets[name] = []
        for part in open_parts(entry, split, readers):
            datasets[name].append(part)
            opened += 1
            if opened % 100 == 0 and time.monotonic() - logged > _LOG_SECONDS:
                log.info("Indexed %d files so far.", opened)
                logged = time.monotonic()
    return Corpus(datasets)


def open_readers(
    entry: DatasetConfig,
    split: str,
    data: DataConfig,
    processor: Processor,
    takes_pairs: bool = False,
) -> list[RecordReader]:
    return list(Readers(data, processor, takes_pairs).open(entry, split))


def open_parts(entry: DatasetConfig, split: str, readers: Readers) -> Iterator[Part]:
    data, remaining = readers.data, entry.max_samples
    if data.packed_sequence and (split == "train" or Path(f"{entry.path}.idx").exists()):
        yield StoredPacks(entry, data, readers.processor)
        return
    for reader in readers.open(entry, split):
        if remaining:  # the limit is the dataset's, not each file's
            reader.dataset = replace(
                reader.dataset, max_samples=min(remaining, reader.dataset.max_samples or remaining)
            )
        yield (part := FileIndex.open(reader, data))
        if remaining and not (remaining := remaining - part.metadata["total"]):
            return


def open_run_data(
    model: ModelConfig, processor: Processor, takes_pairs: bool | None = None
) -> RunData:
    """Open the corpus, judge it, and split off the validation items.

    `takes_pairs` is what the objective needs, or None if the data is not to be trained on here.
    """
    corpus = open_corpus(model.data, processor, bool(takes_pairs))
    run_data = judge(corpus, corpus.problems(), model, takes_pairs)
    _warn(corpus, model.data)
    for note in notes_on_balance(corpus, model):
        log.warning("%s", note)
    return run_data


def open_tolerantly(model: ModelConfig, processor: Processor, takes_pairs: bool | None) -> RunData:
    """Open the data that a stored run has trained on, even if `judge` refuses it."""
    data = model.data
    corpus = open_corpus(data, processor, bool(takes_pairs))
    try:
        count_skipped(corpus.problems(), len(corpus), data)
    except DataError:  # the cause may be a field that the run has never read
        if fields := sorted(corpus.counts("extra_fields")):
            log.warning("This run goes on without the fields %s.", ", ".join(fields))
            corpus = open_corpus(data.ignoring(fields), processor, bool(takes_pairs))
    _check_objective_fits(corpus, model.objective, takes_pairs)
    _warn(corpus, data)
    bad = sum(not problem.left_out for problem in corpus.problems())
    return replace(_split(corpus, model, min(bad, data.skip_bad_records)), was_tolerated=True)


def judge(
    corpus: Corpus, problems: list[Problem], model: ModelConfig, takes_pairs: bool | None
) -> RunData:
    """Return the run's data, or raise the reason why training must not start."""
    bad_records = count_skipped(problems, len(corpus), model.data)
    check_trainable(corpus, model.objective, takes_pairs)
    return _split(corpus, model, bad_records)


def check_trainable(corpus: Corpus, objective: str, takes_pairs: bool | None) -> None:
    """Raise if the samples do not suit the objective, or lack a field that would change them."""
    _check_objective_fits(corpus, objective, takes_pairs)
    for part in corpus.parts:
        check_unread(part.name, part.metadata.get("unread", {}))


def notes_on_balance(corpus: Corpus, model: ModelConfig) -> list[str]:
    return balance_notes(corpus.counts("contents", len(model.data.training_sets())), model.kto)


def _warn(corpus: Corpus, data: DataConfig) -> None:
    warn_of_problems(corpus.problems())
    log_notes(corpus.counts("warnings"), corpus.counts("unread"))
    warn_of_unused_rate(data)


def warn_of_unused_rate(data: DataConfig) -> None:
    if data.val_rate and data.val_dataset:
        log.warning("model.data.val_rate is not used, since model.data.val_dataset is set.")


def _check_objective_fits(corpus: Corpus, objective: str, takes_pairs: bool | None) -> None:
    if takes_pairs is None:
        return
    if len(misfits := np.flatnonzero(corpus.column("is_pair") != takes_pairs)):
        kinds = ("one answer", "a chosen and a rejected answer")
        problem = corpus.problem(int(misfits[0]), f"it holds {kinds[not takes_pairs]}")
        remedy = (
            "Name the pair's columns in model.data.chosen and rejected, or set "
            "model.objective=sft. For answers with a `label`, set model.objective=kto."
            if takes_pairs
            else "Set model.objective=dpo, or train on the chosen answers with "
            "model.data.ranking=false model.data.response=chosen."
        )
        raise DataError(
            f"{problem}, and model.objective={objective} takes {kinds[takes_pairs]}. {remedy}"
        )


def _split(corpus: Corpus, model: ModelConfig, bad_records: int) -> RunData:
    data = model.data
    starts, count = corpus.dataset_starts, len(data.training_sets())
    for name, size in zip(corpus.names, np.diff(starts), strict=True):
        if not size:
            raise DataError(f"The dataset {name} has no usable record. See `nemo-mm data check`.")
    training = [np.arange(starts[at], starts[at + 1]) for at in range(count)]
    validation = np.arange(starts[count], starts[-1])[: data.valid_size]
    if not len(validation) and (data.val_rate or data.valid_size):
        records = corpus.records() if model.rates_answers else None
        validation = held_out(int(starts[count]), data, model.seed, records)
        training = [np.setdiff1d(items, validation, assume_unique=True) for items in training]
        if not all(map(len, training)):
            raise ConfigError(
                f"The data has {starts[count]} samples, and those held out for validation leave a "
                "dataset with none to train on. Lower model.data.val_rate or valid_size."
            )
    return RunData(corpus, training, validation, bad_records)


def held_out(total: int, data: DataConfig, seed: int, records: Ids | None = None) -> Ids:
    """Choose which of `total` samples serve for validation.

    With `records`, as `Corpus.records` gives them, the two halves of a pair stay together.
    """
    by_rate = max(round(total * data.val_rate), 1) if data.val_rate else total
    order, count = permutation(total, seed, stream=-1), min(by_rate, data.valid_size or total)
    if records is None or not count:
        return order[:count]
    _, firsts, record_of = np.unique(records[order], return_index=True, return_inverse=True)
    turns = firsts[record_of]  # the place in the order at which a sample's record first comes up
    return order[turns <= np.sort(turns)[min(count, total) - 1]]
