"""Turn one file's records into samples, or into the reasons why they give none."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from nemo_mm.config.data_schema import DataConfig, DatasetConfig
from nemo_mm.data.conversation import ANSWERING_ROLES, Conversation, LeftOutError, UnwantedError
from nemo_mm.data.formats import rated_videos
from nemo_mm.data.formats.columns import USUAL_NAMES
from nemo_mm.data.formats.converters import CONVERTERS
from nemo_mm.data.formats.fields import Fields, Reading, column_name
from nemo_mm.data.formats.grounding import fill_objects
from nemo_mm.data.formats.prompts import still_unread, to_prompt
from nemo_mm.data.formats.rated_answers import RATINGS, rated_sides, to_rated
from nemo_mm.data.formats.recognise import to_conversation
from nemo_mm.data.formats.unread import judge_unread
from nemo_mm.data.media.library import MediaLibrary, MissingEncoderError
from nemo_mm.data.processor import Processor
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.remote.paths import AnyPath
from nemo_mm.data.sample import Sample
from nemo_mm.data.sources.base import DataShard, RawRecord
from nemo_mm.data.sources.find import iter_shards
from nemo_mm.errors import DataError
from nemo_mm.utils import plugins
from nemo_mm.utils.code_identity import code_identity
from nemo_mm.utils.console import quoted, shorten
from nemo_mm.utils.files import cache_folder, fingerprint

_RATED_COLUMN = re.compile(r"path_[ab]|prompt|(mos_[ab]_)?(vq|mq|ta)|(fps|num_frames)_[ab]")
_UNWRITTEN_LABEL = (
    "Answers have a `label`, which only a SteerLM template writes, such as "
    "model.data.conv_template=nv_steerlm."
)


class Problem(NamedTuple):
    file: str
    index: int  # type: ignore[assignment]
    """The index of the record in its file, from 0."""
    line: int | None
    message: str
    left_out: bool = False
    """Whether the record is valid, but has nothing to train or is too long."""
    unwanted: bool = False
    """Whether it is left out because it says so itself. No limit applies to such records."""
    needs_encoder: bool = False
    """Whether it is the model that lacks something, so that skipping records is no remedy."""

    def __str__(self) -> str:
        line = f" (line {self.line})" if self.line else ""
        return f"{self.file}, record {self.index}{line}: {self.message}"


class Usable(NamedTuple):
    conversation: Conversation
    sample: Sample
    record: dict[Any, Any]


class Readers:
    """Makes a run's readers, and once only what they share, since there may be thousands."""

    def __init__(
        self,
        data: DataConfig,
        processor: Processor,
        takes_pairs: bool = False,
        needs_labels: bool = True,
    ) -> None:
        """`takes_pairs` decides for a record that is whole with or without its rejected answer.

        Without `needs_labels`, KTO takes an answer that has no label as desirable.
        """
        self.data, self.processor, self.takes_pairs = data, processor, takes_pairs
        self.rates_answers = processor.settings.rates_answers and not takes_pairs
        self.needs_labels = needs_labels
        self.norm_bbox = processor.media.box_unit if data.norm_bbox == "auto" else data.norm_bbox
        self.hook = None
        if name := data.pre_tokenization_hook:
            self.hook = plugins.find_function(name, "model.data.pre_tokenization_hook")
        self._libraries: dict[str, MediaLibrary] = {}
        self._code: dict[int, object] = {}

    def open(self, entry: DatasetConfig, split: str) -> Iterator["RecordReader"]:
        files = iter_shards(entry, split, cache_folder(self.data.cache_dir))
        return (RecordReader(file, entry, self) for file in files)

    def library(self, dataset: DatasetConfig, home: AnyPath) -> MediaLibrary:
        key = str([dataset.image_folder or home, dataset.video_folder, dataset.audio_folder])
        if key not in self._libraries:
            self._libraries[key] = self.processor.library(dataset, home)
        return self._libraries[key]

    def code_identity(self, code: object) -> object:
        if id(code) not in self._code:  # a user's callable need not be hashable
            self._code[id(code)] = code_identity(code)
        return self._code[id(code)]

    @cached_property
    def identity(self) -> str:
        boxes = [self.norm_bbox, self.processor.media.region_key()]
        hook = code_identity(self.hook)
        wanted = [self.takes_pairs, self.rates_answers, self.needs_labels]
        return fingerprint([boxes, wanted, self.processor.identity(), hook])


class RecordReader:
    def __init__(self, file: DataShard, dataset: DatasetConfig, shared: Readers) -> None:
        dataset = file.dataset or dataset
        self._converter = None
        if dataset.formatting:
            converter = CONVERTERS.look_up(dataset.formatting, "model.data.formatting")
            self._converter = converter if dataset.formatting in CONVERTERS.registered else None
        if not self._converter:  # the formats go by the file's own name, however it was found
            dataset = replace(dataset, path=Path(file.name).name)
        self.file, self.dataset, self.processor = file, dataset, shared.processor
        self._shared, self._hook = shared, shared.hook
        self.library = shared.library(dataset, file.home)
        self.named_columns = {
            column_name(name): role for role in USUAL_NAMES if (name := getattr(dataset, role))
        }

    def identity(self) -> dict[str, Any]:
        """Return all that decides what comes out of `read`, but for our own code."""
        code = [self._shared.code_identity(one) for one in (self.file.source, self._converter)]
        settings = {name: value for name, value in vars(self.dataset).items() if value is not None}
        if not any(code):  # a user's code is given the settings, and may read any of them
            # The path and the folders count by their content; the suffix takes part in the format.
            settings["path"] = ".jsonl" in self.dataset.path
            for unused in ("name", "image_folder", "video_folder", "audio_folder"):
                settings.pop(unused, None)
        return {
            "content": [self.file.digest, self.file.description],
            "dataset": settings,
            "media": self.library.identity(),
            "run": self._shared.identity,
            "code": code,
        }

    def records(self) -> Iterator[tuple[int, RawRecord]]:
        return enumerate(islice(self.file.records(), self.dataset.max_samples))

    def read(
        self, index: int, raw_record: RawRecord, stats: ReadStats, as_prompt: bool = False
    ) -> list[Usable | Problem]:
        """Return a record's outcomes: one, unless the hook makes several records of it, or none.

        With `as_prompt` the record needs no answer, whatever the objective.
        """
        try:
            if raw_record.error:
                raise DataError(raw_record.error)
            records = self._apply_hook(raw_record.value)
        except DataError as error:
            return [Problem(self.file.name, index, raw_record.line, str(error))]
        stats.corrections.update(raw_record.corrections)
        outcomes: list[Usable | Problem] = []
        for record in records:
            own = ReadStats(watched=stats.watched)
            try:
                outcomes += self._convert(record, own, as_prompt)
            except DataError as error:
                outcomes.append(self._problem(error, index, raw_record.line, own))
                # What was repaired in a record that gives no sample is of no interest.
                own = ReadStats(columns=own.columns, extra_fields=own.extra_fields)
            stats.add(own)
        return outcomes

    def _problem(self, error: DataError, index: int, line: int | None, own: ReadStats) -> Problem:
        message, left_out = str(error), isinstance(error, LeftOutError)
        if own.extra_fields and not left_out:
            names = ",".join(own.extra_fields)
            message += (
                f" (model.data.ignore_fields=[{shorten(names, 200)}] reads it without those fields)"
            )
        kinds = (isinstance(error, kind) for kind in (UnwantedError, MissingEncoderError))
        return Problem(self.file.name, index, line, message, left_out, *kinds)

    def _apply_hook(self, record: Any) -> list[Any]:
        if self._hook is None:
            return [record]
        try:
            result = self._hook(record)
        except Exception as error:  # a user's code, failing on this record
            raise DataError(f"the hook raised {error!r}") from error
        return [] if result is None else result if isinstance(result, list) else [result]

    def _convert(self, record: Any, stats: ReadStats, as_prompt: bool) -> list[Usable]:
        if not isinstance(record, dict):
            raise DataError(f"a record must be an object with named fields, not {quoted(record)}")
        if self.named_columns:
            stats.columns.update(self.named_columns.keys() & map(column_name, record))
        reading = Reading(record, self.dataset, stats)
        if (
            any(map(reading.record.__contains__, rated_videos.COLUMNS))
            and not self.dataset.formatting
        ):
            conversation, format_name = self._rated_videos(reading), "rated videos"
        else:
            if as_prompt or self.processor.settings.reads_prompts:
                conversation, format_name, reading = to_prompt(record, reading)
            elif self._shared.rates_answers:
                conversation, format_name = to_rated(record, reading, self._shared.needs_labels)
            else:
                takes_pairs = self._shared.takes_pairs
                conversation, format_name = to_conversation(record, reading, takes_pairs)
            region_of = partial(self.library.visible_region, stats=stats)
            fill_objects(conversation, reading, region_of, self._shared.norm_bbox)
            if len(conversation.response) == 2 and not self._shared.rates_answers:
                conversation.ratings = _reference_scores(reading.record)
        # A user's converter has chosen what to read.
        unread = judge_unread(reading, conversation, format_name, may_stop=not self._converter)
        if conversation.for_rewards:
            unread = still_unread(unread)
        if len(conversation.response) == 2:
            format_name = "preference"
        stats.formats[format_name] += 1
        if "dropped a tie" in stats.repairs:
            return []
        stats.unread.update(field.key for field in unread)
        is_rated = self._shared.rates_answers and not as_prompt
        sides = rated_sides(conversation) if is_rated else [conversation]
        self._count_contents(conversation, stats)
        stats.contents.update(
            RATINGS[not s.is_desirable] for s in sides if s.is_desirable is not None
        )
        usable = []
        for piece in (piece for side in sides for piece in self.processor.adapt(side, stats)):
            media = self.library.describe_all(piece.media(), stats)
            usable.append(Usable(piece, self.processor.sample(piece, media), record))
        return usable

    def _count_contents(self, conversation: Conversation, stats: ReadStats) -> None:
        stats.contents.update({kind for kind, _ in conversation.media()})
        if conversation.for_rewards:
            stats.reward_columns.update(conversation.for_rewards["columns"].keys())
            return
        history = [message for message in conversation.prompt if message.role in ANSWERING_ROLES]
        own = [*conversation.response, *(m for side in conversation.branches for m in side[::2])]
        is_single = len(conversation.response) == 1 and conversation.is_desirable is None
        trains_history = is_single and not self.processor.supervision.mask_history
        trained = sum(answer.trained for answer in (history + own if trains_history else own))
        stats.contents["trained"] += trained
        stats.contents["untrained"] += len(history) + len(own) - trained
        if any(answer.label for answer in history + own) and not self.processor.template.label:
            stats.warnings[_UNWRITTEN_LABEL] += 1

    def _rated_videos(self, reading: Reading) -> Conversation:
        model, record, repairs = self.processor.settings, reading.record, reading.stats.repairs
        if not self.processor.spec.scores:
            raise DataError("it compares two videos, which needs model.objective=reward")
        dimensions = [name.lower() for name in model.reward.eval_dim]
        columns = {
            name: record.take(name)
            for name in record.names()
            if _RATED_COLUMN.fullmatch(name) or name.rpartition("_")[2] in dimensions
        }
        conversation = rated_videos.convert(columns, model.reward)
        labels = conversation.ratings[0]
        if count := labels.count(rated_videos.INVALID):
            repairs["ignored a label that is not A, B or same"] += count
        if not model.reward.use_tied_data and set(labels) == {rated_videos.TIE}:
            repairs["dropped a tie"] += 1
        return conversation


def _reference_scores(record: Fields) -> list[float]:
    """Return the reference model's log-probabilities, which TRL stores with a pair."""
    scores = [record.take(f"ref_{side}_logps") for side in ("chosen", "rejected")]
    try:
        return [] if None in scores or "" in scores else [float(str(score)) for score in scores]
    except ValueError as error:
        raise DataError("'ref_chosen_logps' and 'ref_rejected_logps' must be numbers") from error
