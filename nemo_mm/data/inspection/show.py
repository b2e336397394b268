"""Show usable records as the model will see them, read from the files and not from the index."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any

from PIL import Image

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.data.conversation import Conversation
from nemo_mm.data.dataset import validation_entries
from nemo_mm.data.inspection.excerpts import Span, shown_columns, spans
from nemo_mm.data.media.store import label
from nemo_mm.data.processor import Processor
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.records import Problem, Readers
from nemo_mm.data.sample import Sample
from nemo_mm.data.streaming.survey import readers_in_turn
from nemo_mm.data.text.render import Turn, text_of
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.utils.console import counted


class NothingUsableError(DataError):
    """There are records, but all of them are bad or left out."""


@dataclass(frozen=True)
class Shown:
    file: str
    index: int
    conversation: Conversation
    sample: Sample
    frames: list[list[Image.Image]]
    """The decoded frames of each media item."""
    processor: Processor

    @property
    def title(self) -> str:
        cut = ", cut short" if self.sample.was_cut else ""
        tokens = counted(len(self.sample.tokens), "token")
        sizes = f"{tokens}, {self.sample.target_count:,} trained{cut}"
        rating = {True: ", desirable", False: ", undesirable", None: ""}
        return f"{self.file}, record {self.index}: {sizes}{rating[self.conversation.is_desirable]}"

    def spans(self) -> list[Span]:
        return spans(self.sample, self.processor.tokenizer)

    def as_json(self, with_ids: bool = False) -> dict[str, Any]:
        turns = self.processor.render(self.conversation, self.sample.media)
        names: dict[str, list[Any]] = {"image": [], "video": [], "audio": []}
        for kind, source, *_ in self.sample.media:
            names[kind].append(
                list(map(label, source)) if isinstance(source, list) else label(source)
            )
        ranges = [
            [item.start, item.end] if item.start or item.end is not None else None
            for item in self.sample.media
        ]
        answers = [answer.content for answer in self.conversation.response]
        is_desirable = self.conversation.is_desirable
        ids = {"input_ids": self.sample.tokens.tolist(), "labels": self.sample.labels.tolist()}
        return {
            "index": self.index,
            "file": self.file,
            "text": text_of(turns),
            "trained_text": self._trained_text(turns),
            **{f"{kind}s": labels for kind, labels in names.items()},
            **({"seconds": ranges} if any(ranges) else {}),
            "tokens": len(self.sample.tokens),
            **({"chosen": answers[0], "rejected": answers[1]} if len(answers) == 2 else {}),
            **({} if is_desirable is None else {"label": is_desirable}),
            **({"ratings": self.sample.ratings} if self.sample.ratings else {}),
            **({"columns": shown_columns(self.sample)} if self.sample.record else {}),
            **(ids if with_ids else {}),
        }

    def _trained_text(self, turns: list[Turn]) -> list[str]:
        """Return the trained texts.

        They are spelt as in `text`, unless the trained tokens are not simply the answers.
        """
        rules = self.processor.supervision
        if self.conversation.compares_videos or self.conversation.for_rewards:
            return []
        if self.sample.was_cut or rules.train_on_prompt:
            return [span.text for span in self.spans() if span.style not in ("plain", "media")]
        answered = [turn for turn in turns if turn.target]
        if rules.mask_history and not (self.sample.answer_starts or self.sample.ratings):
            answered = answered[-1:]
        targets = [turn.target for turn in answered if not turn.is_untrained]
        runs = (
            run
            for target in targets
            for run in groupby(target, lambda piece: piece.media_index is None)
        )
        texts = ("".join(piece.text for piece in pieces) for is_text, pieces in runs if is_text)
        return [text for text in texts if text]


def read_for_showing(
    data: DataConfig,
    processor: Processor,
    split: str,
    start: int = 0,
    takes_pairs: bool = False,
    stats: ReadStats | None = None,
) -> Iterator[Shown | Problem]:
    """Yield each record's outcomes, and count in `stats`. Raise at the end if none was usable."""
    entries = data.training_sets() if split == "train" else validation_entries(data)
    if not entries or data.packed_sequence:
        key = "data_path" if split == "train" else "val_dataset"
        raise ConfigError(
            f"There are no records to show. Name their file in model.data.{key}; stored packs keep "
            "none."
        )
    shared, files = Readers(data, processor, takes_pairs), []
    open_entry = partial(readers_in_turn, readers=shared) if data.streaming else shared.open
    has_records = has_usable = False
    for reader in (reader for entry in entries for reader in open_entry(entry, split)):
        files.append(reader.file.name)
        for index, record in islice(reader.records(), max(start, 0), None):
            has_records = True
            for outcome in reader.read(index, record, stats or ReadStats()):
                if isinstance(outcome, Problem):
                    yield outcome
                    continue
                try:
                    frames = [reader.library.frames(item) for item in outcome.sample.media]
                except DataError as error:
                    yield Problem(reader.file.name, index, record.line, str(error))
                else:
                    has_usable = True
                    yield Shown(
                        reader.file.name,
                        index,
                        outcome.conversation,
                        outcome.sample,
                        frames,
                        processor,
                    )
    names = ", ".join(files)
    if not has_records:
        cause = f" from index {start} on. Lower --start" if start > 0 else ". Check the file"
        raise DataError(f"There are no records in {names}{cause}.")
    if not has_usable:
        raise NothingUsableError(f"No record of {names} is usable. See `nemo-mm data check`.")
