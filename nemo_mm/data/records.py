"""Turn one file's records into samples, or into the reasons why they give none."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from nemo_mm.config.data_schema import DataConfig, DatasetConfig
from nemo_mm.data.conversation import Conversation, LeftOutError
from nemo_mm.data.formats import rated_videos
from nemo_mm.data.formats.converters import CONVERTERS
from nemo_mm.data.formats.recognise import USUAL_NAMES, column_name, to_conversation
from nemo_mm.data.processor import Processor
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.sample import Sample
from nemo_mm.data.sources.base import DataShard, RawRecord
from nemo_mm.errors import DataError
from nemo_mm.utils import plugins
from nemo_mm.utils.code_identity import code_identity


class Problem(NamedTuple):
    file: str
    index: int  # type: ignore[assignment]
    """The index of the record in its file, from 0."""
    line: int | None
    message: str
    left_out: bool = False
    """Whether the record is valid, but has nothing to train or is too long."""

    def __str__(self) -> str:
        line = f" (line {self.line})" if self.line else ""
        return f"{self.file}, record {self.index}{line}: {self.message}"


class Usable(NamedTuple):
    conversation: Conversation
    sample: Sample


class RecordReader:
    def __init__(
        self, file: DataShard, dataset: DatasetConfig, data: DataConfig, processor: Processor
    ) -> None:
        self.file, self.dataset, self.processor = file, dataset, processor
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
        outcomes: list[Usable | Problem] = []
        for record in records:
            try:
                outcomes += self._convert(record, stats)
            except DataError as error:
                left_out = isinstance(error, LeftOutError)
                outcomes.append(
                    Problem(self.file.name, index, raw_record.line, str(error), left_out)
                )
        return outcomes

    def _apply_hook(self, record: Any) -> list[Any]:
        if self._hook is None:
            return [record]
        try:
            result = self._hook(record)
        except Exception as error:  # a user's code, failing on this record
            raise DataError(f"the hook raised {error!r}") from error
        return [] if result is None else result if isinstance(result, list) else [result]

    def _convert(self, record: Any, stats: ReadStats) -> list[Usable]:
        columns = (
            {column_name(str(k)): v for k, v in record.items()} if isinstance(record, dict) else {}
        )
        stats.columns.update(self.named_columns.keys() & columns.keys())
        repairs: Counter[str] = Counter()
        if columns.keys() & rated_videos.COLUMNS and not self.dataset.formatting:
            conversation = self._rated_videos(columns, repairs)
            format_name = "rated videos"
        else:
            conversation, format_name = to_conversation(record, self.dataset, repairs)
            if len(conversation.response) == 2:
                conversation.ratings = _reference_scores(columns)
                format_name = "preference"
        usable = []
        if "dropped a tie" not in repairs:
            for piece in self.processor.adapt(conversation, stats):
                media = [self.library.describe(*item, stats) for item in piece.media()]
                usable.append(Usable(piece, self.processor.sample(piece, media)))
        stats.repairs.update(repairs)
        stats.formats[format_name] += 1
        return usable

    def _rated_videos(self, columns: dict[str, Any], repairs: Counter[str]) -> Conversation:
        model = self.processor.settings
        if not self.processor.spec.scores:
            raise DataError("it compares two videos, which needs model.objective=reward")
        conversation = rated_videos.convert(columns, model.reward)
        labels = conversation.ratings[0]
        if count := labels.count(rated_videos.INVALID):
            repairs["ignored a label that is not A, B or same"] += count
        if not model.reward.use_tied_data and set(labels) == {rated_videos.TIE}:
            repairs["dropped a tie"] += 1
        return conversation


def _reference_scores(columns: dict[str, Any]) -> list[float]:
    """Return the reference model's log-probabilities, which TRL stores with a pair."""
    scores = [columns.get(f"ref_{side}_logps") for side in ("chosen", "rejected")]
    try:
        return [] if None in scores or "" in scores else [float(str(score)) for score in scores]
    except ValueError as error:
        raise DataError("'ref_chosen_logps' and 'ref_rejected_logps' must be numbers") from error
