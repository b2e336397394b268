"""Turn one file's records into samples, or into the reasons why they give none."""

import re
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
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
from nemo_mm.data.formats.recognise import to_conversation
from nemo_mm.data.formats.unread import judge_unread
from nemo_mm.data.media.library import MissingEncoderError
from nemo_mm.data.processor import Processor
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.sample import Sample
from nemo_mm.data.sources.base import DataShard, RawRecord
from nemo_mm.errors import DataError
from nemo_mm.utils import plugins
from nemo_mm.utils.code_identity import code_identity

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


class RecordReader:
    def __init__(
        self,
        file: DataShard,
        dataset: DatasetConfig,
        data: DataConfig,
        processor: Processor,
        takes_pairs: bool = False,
    ) -> None:
        """`takes_pairs` decides for a record that is whole with or without its rejected answer."""
        dataset = file.dataset or dataset
        self.file, self.dataset, self.processor = file, dataset, processor
        self._takes_pairs = takes_pairs
        self._norm_bbox = processor.media.box_unit if data.norm_bbox == "auto" else data.norm_bbox
        self.library = processor.library(dataset, file.home)
        self.named_columns = {
            column_name(name): role for role in USUAL_NAMES if (name := getattr(dataset, role))
        }
        self._converter = self._hook = None
        if dataset.formatting:
            converter = CONVERTERS.look_up(dataset.formatting, "model.data.formatting")
            self._converter = converter if dataset.formatting in CONVERTERS.registered else None
        if name := data.pre_tokenization_hook:
            self._hook = plugins.find_function(name, "model.data.pre_tokenization_hook")

    def identity(self) -> dict[str, Any]:
        """Return all that decides what comes out of `read`."""
        # The path and the folders count by their content; the suffix takes part in the format.
        settings = asdict(self.dataset) | {"path": Path(self.file.name).suffixes}
        for unused in ("name", "image_folder", "video_folder"):
            del settings[unused]
        return {
            "content": self.file.digest,
            "dataset": settings,
            "media": self.library.identity(),
            "boxes": [self._norm_bbox, self.processor.media.region_key()],
            "takes_pairs": self._takes_pairs,
            "processor": self.processor.identity(),
            "code": [
                code_identity(code) for code in (self.file.source, self._converter, self._hook)
            ],
        }

    def records(self) -> Iterator[tuple[int, RawRecord]]:
        return enumerate(islice(self.file.records(), self.dataset.max_samples))

    def read(self, index: int, raw_record: RawRecord, stats: ReadStats) -> list[Usable | Problem]:
        """Return a record's outcomes: one, unless the hook makes several records of it, or none."""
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
                outcomes += self._convert(record, own)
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
            message += f" (model.data.ignore_fields=[{names:.200}] reads it without those fields)"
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

    def _convert(self, record: Any, stats: ReadStats) -> list[Usable]:
        if not isinstance(record, dict):
            raise DataError(f"a record must be an object with named fields, not {record!r:.60}")
        if self.named_columns:
            stats.columns.update(self.named_columns.keys() & map(column_name, record))
        reading = Reading(record, self.dataset, stats)
        if (
            any(map(reading.record.__contains__, rated_videos.COLUMNS))
            and not self.dataset.formatting
        ):
            conversation, format_name = self._rated_videos(reading), "rated videos"
        else:
            conversation, format_name = to_conversation(record, reading, self._takes_pairs)
            region_of = partial(self.library.visible_region, stats=stats)
            fill_objects(conversation, reading, region_of, self._norm_bbox)
            if len(conversation.response) == 2:
                conversation.ratings = _reference_scores(reading.record)
        # A user's converter has chosen what to read.
        unread = judge_unread(reading, conversation, format_name, may_stop=not self._converter)
        if len(conversation.response) == 2:
            format_name = "preference"
        stats.formats[format_name] += 1
        if "dropped a tie" in stats.repairs:
            return []
        stats.unread.update(field.key for field in unread)
        self._count_contents(conversation, stats)
        usable = []
        for piece in self.processor.adapt(conversation, stats):
            media = self.library.describe_all(piece.media(), stats)
            usable.append(Usable(piece, self.processor.sample(piece, media)))
        return usable

    def _count_contents(self, conversation: Conversation, stats: ReadStats) -> None:
        stats.contents.update({kind for kind, _ in conversation.media()})
        history = [message for message in conversation.prompt if message.role in ANSWERING_ROLES]
        own = [*conversation.response, *(m for side in conversation.branches for m in side[::2])]
        trains_history = (
            len(conversation.response) == 1 and not self.processor.supervision.mask_history
        )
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
