"""Read the records to evaluate on: each with its question, and the answers that are right."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nemo_mm.config.schema import Config
from nemo_mm.data.conversation import Conversation
from nemo_mm.data.dataset import Corpus, open_tolerantly, validation_entries
from nemo_mm.data.formats.columns import parse_cell
from nemo_mm.data.formats.fields import column_name, column_value
from nemo_mm.data.formats.unread import UnreadField
from nemo_mm.data.index.file_index import FileIndex
from nemo_mm.data.order import permutation
from nemo_mm.data.processor import Processor
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.records import Problem, Readers, RecordReader, Usable
from nemo_mm.data.sample import Ids
from nemo_mm.data.sources.base import RawRecord
from nemo_mm.data.streaming.lists import SHARD_LIST
from nemo_mm.data.streaming.start import open_stream
from nemo_mm.data.verdict import enforce_limits, log_notes
from nemo_mm.errors import ConfigError
from nemo_mm.inference.prompts import as_question
from nemo_mm.objectives.base import OBJECTIVES

_ANSWER_LISTS = ("answers", "answer", "solution")
_BOX = "bbox"


@dataclass(frozen=True, eq=False)
class Case:
    reader: RecordReader
    index: int
    """The record's index in its file."""
    conversation: Conversation
    """The record as training takes it."""
    columns: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.reader.file.name}, record {self.index}"

    @property
    def asked(self) -> Conversation:
        """Return the prompt with the expected answer. A plain text has no prompt."""
        return as_question(self.conversation)

    @property
    def question(self) -> str:
        return self.asked.prompt[-1].content if self.asked.prompt else ""

    @property
    def expected(self) -> str:
        """Return the record's one answer, which is empty if it has none or only a list."""
        return self.asked.response[0].content

    @property
    def listed_answers(self) -> list[str]:
        """Return the answers of a column that lists several, as VQA's and DocVQA's files do."""
        for value in (column_value(self.columns, name) for name in _ANSWER_LISTS):
            value = parse_cell(value) if isinstance(value, str) and value[:1] == "[" else value
            value = value.get("text") if isinstance(value, dict) else value  # SQuAD's form
            if isinstance(value, list) and value and value != parse_cell(self.expected):
                return [str(one.get("answer") if isinstance(one, dict) else one) for one in value]
        return []

    @property
    def solution(self) -> str | list[str] | None:
        """Return what a user's function gets as the right answer."""
        return self.expected or self.listed_answers or None

    @property
    def box(self) -> Any:
        return column_value(self.columns, _BOX)


def read_cases(config: Config, processor: Processor, data_path: str | None) -> list[Case]:
    """Read `data_path`, or else the run's validation data."""
    data, cases = config.model.data, []
    entries = validation_entries(replace(data, val_dataset=data_path or data.val_dataset))
    if not entries:
        return _held_out_cases(config, processor)
    for entry in entries:
        for reader in Readers(data, processor, needs_labels=False).open(entry, "validation"):
            stats = ReadStats()
            outcomes = [one for pair in reader.records() for one in _read(reader, *pair, stats)]
            own = [one for one in outcomes if isinstance(one, Case)]
            enforce_limits([one for one in outcomes if isinstance(one, Problem)], len(own), data)
            unread = {
                key: count
                for key, count in stats.unread.items()
                if column_name(UnreadField.of_key(key).name) not in (*_ANSWER_LISTS, _BOX)
            }
            log_notes(stats.warnings, unread)
            cases += own
    return cases


def has_records(corpus: Corpus, items: Ids) -> bool:
    """Return whether the items come from files of records, and not from stored packs."""
    with corpus.holding(items):
        return all(isinstance(corpus.locate(item)[0], FileIndex) for item in items)


def cases_of_items(corpus: Corpus, items: Ids) -> list[Case]:
    """Read the items' records again, since the index holds only their tokens."""
    wanted: dict[RecordReader, set[int]] = {}
    cases: list[Case] = []
    with corpus.holding(items):
        for part, local in map(corpus.locate, items):
            assert isinstance(part, FileIndex)
            wanted.setdefault(part.reader, set()).add(part.problem(local, "").index)
        for reader, indices in wanted.items():
            last = max(indices)
            for index, record in reader.records():
                if index in indices:
                    outcomes = _read(reader, index, record, ReadStats())
                    cases += [one for one in outcomes if isinstance(one, Case)]
                if index == last:
                    break
    return cases


def with_shuffled_media(cases: list[Case]) -> list[Case]:
    """Rotate the media among the records of a file that have equally many items of each kind."""
    shuffled = list(cases)
    by_reader: dict[RecordReader, list[int]] = {}
    for at, case in enumerate(cases):
        by_reader.setdefault(case.reader, []).append(at)
    for places in by_reader.values():
        rings: dict[tuple[str, ...], list[int]] = {}
        for at in (places[one] for one in permutation(len(places), seed=0, stream=0)):
            kinds = tuple(kind for kind, _ in cases[at].conversation.media())
            rings.setdefault(kinds, []).append(at)
        for ring in rings.values():
            for at, donor in zip(ring, ring[1:] + ring[:1], strict=True):
                other = cases[donor].conversation
                media = {"images": other.images, "videos": other.videos, "audios": other.audios}
                swapped = replace(cases[at].conversation, **media)  # type: ignore[arg-type]
                shuffled[at] = replace(cases[at], conversation=swapped)
    return shuffled


def _held_out_cases(config: Config, processor: Processor) -> list[Case]:
    data = config.model.data
    if not (data.val_rate or data.valid_size) or data.packed_sequence:
        raise ConfigError("The run has no validation records. Name a dataset with --data.")
    objective = OBJECTIVES.get(config.model.objective)  # its plugin may be absent
    takes_pairs = objective.sample_format == "pair" if objective else None
    if data.streaming:  # it has held out samples of its first windows only
        readers = Readers(data, processor, bool(takes_pairs))
        stored = config.exp_manager.run_folder / SHARD_LIST
        # A length in steps spares the stream from counting its samples.
        config = replace(config, trainer=replace(config.trainer, max_steps=1))
        run_data, _ = open_stream(config, readers, takes_pairs, stored_list=stored)
    else:
        run_data = open_tolerantly(config.model, processor, takes_pairs)
    items = run_data.validation.copy()
    items.sort()
    return cases_of_items(run_data.corpus, items)


def _read(
    reader: RecordReader, index: int, record: RawRecord, stats: ReadStats
) -> Iterator[Case | Problem]:
    outcomes = reader.read(index, record, stats)
    problems = [one for one in outcomes if isinstance(one, Problem) and not one.unwanted]
    if problems and len(problems) == len(outcomes):
        # A file for tests may give a list of answers or a box, on which nothing could train.
        retried = reader.read(index, record, ReadStats(), as_prompt=True)
        cases = [_case(reader, index, one) for one in retried if isinstance(one, Usable)]
        if cases and all(one.solution or one.box for one in cases):
            yield from cases
            return
        if cases and not problems[0].left_out:
            advice = "add a column `answer`, or answer the file with `nemo-mm generate --prompts`"
            outcomes = [
                Problem(reader.file.name, index, record.line, f"it has no answer; {advice}")
            ]
    for outcome in outcomes:
        if isinstance(outcome, Problem):
            yield outcome
        elif outcome.conversation.is_desirable is not False:
            yield _case(reader, index, outcome)


def _case(reader: RecordReader, index: int, usable: Usable) -> Case:
    """Of a pair, the chosen answer is the expected one."""
    rewarded = usable.conversation.for_rewards
    columns = rewarded["columns"] if rewarded else {str(k): v for k, v in usable.record.items()}
    return Case(reader, index, usable.conversation.chosen(), columns)
