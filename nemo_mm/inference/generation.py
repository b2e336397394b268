"""Continue several prompts at once, as segments of one flat row over a key-value cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nemo_mm.data.batches.micro_batch import MicroBatch, collate
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.processor import Processor
from nemo_mm.data.sample import Ids, Sample
from nemo_mm.engine.key_value_cache import KeyValueCache
from nemo_mm.errors import ConfigError

Logits = Callable[[MicroBatch, KeyValueCache], Tensor]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: Sequence[str] = ()
    """Texts that end an answer, beside the template's end marker."""
    seed: int = 0

    def __post_init__(self) -> None:
        rules = {
            "max_new_tokens must be at least 1": self.max_new_tokens >= 1,
            "temperature and top_k must not be negative": self.temperature >= 0 and self.top_k >= 0,
            "top_p must lie above 0, up to 1": 0 < self.top_p <= 1,
            "repetition_penalty must lie above 0": self.repetition_penalty > 0,
            "a stop text must not be empty": all(self.stop),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ConfigError(f"For generation, {broken[0]}.")

    def choose(self, logits: Tensor, earlier: list[int], generator: torch.Generator) -> int:
        if self.repetition_penalty != 1 and earlier:
            seen, logits = logits[earlier], logits.clone()
            logits[earlier] = torch.where(
                seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty
            )
        if not self.temperature:
            return int(logits.argmax())
        if not self.top_k and self.top_p == 1:  # without sorting, rounding hardly changes the draw
            return int(
                torch.multinomial((logits / self.temperature).softmax(0), 1, generator=generator)
            )
        values, ids = (logits / self.temperature).topk(min(self.top_k or len(logits), len(logits)))
        chances = values.softmax(0)
        chances[chances.cumsum(0) - chances >= self.top_p] = 0
        return int(ids[torch.multinomial(chances, 1, generator=generator)])


class _Answer:
    """One prompt's continuation, as ids and as the text that is certain so far."""

    def __init__(self, rows: Ids, processor: Processor, sampling: Sampling) -> None:
        self.rows, self.ids, self.text, self.done = rows, list[int](), "", False
        self._tokenizer = processor.tokenizer
        self._sampling = sampling
        self._stop_ids = processor.stop_ids()
        # A caption ends at a line end, which a tokenizer may join to the letter before it.
        self._stop_texts = [*sampling.stop, *["\n"] * (processor.template.layout == "caption")]
        self._generator = torch.Generator().manual_seed(sampling.seed)

    def extend(self, logits: Tensor) -> str:
        """Takes one token. Returns the text that it adds."""
        token = self._sampling.choose(logits, self.ids, self._generator)
        self.done = token in self._stop_ids or len(self.ids) + 1 == self._sampling.max_new_tokens
        self.ids += [token] if token not in self._stop_ids else []
        text = self._tokenizer.decode(self.ids).lstrip()
        if stops := [text.index(stop) for stop in self._stop_texts if stop in text]:
            text, self.done = text[: min(stops)], True
        if not self.done:  # hold back what may become a stop text, or half of a character
            unsure = max((len(stop) - 1 for stop in self._stop_texts), default=0)
            text = text[: max(len(text) - unsure, 0)].rstrip("\ufffd")
        earlier, self.text = self.text, text.rstrip()
        return self.text[len(earlier) :]


def generate(
    logits: Logits,
    processor: Processor,
    library: MediaLibrary,
    prompts: Sequence[Sample],
    sampling: Sampling,
    on_text: Callable[[str], None] = lambda text: None,
    alignment: int = 1,
) -> list[str]:
    """Each answer is the same whatever else is in the batch. `on_text` gets text as it comes."""
    cache, batch = KeyValueCache(), _prefill(prompts, library, alignment)
    bounds = batch.query_bounds.tolist()
    answers = [
        _Answer(np.arange(*bounds[at : at + 2]), processor, sampling) for at in range(len(prompts))
    ]
    active, cached = answers, len(batch.tokens)
    while active:
        rows = logits(batch, cache)[:, : len(processor.tokenizer)].cpu()
        for answer, row in zip(active, rows, strict=True):
            on_text(answer.extend(row))
        active = [answer for answer in active if not answer.done]
        for at, answer in enumerate(active):
            answer.rows = np.append(answer.rows, cached + at)
        batch = _next_step(active, cached, alignment)
        cached += len(batch.tokens)
    return [answer.text for answer in answers]


def _prefill(prompts: Sequence[Sample], library: MediaLibrary, alignment: int) -> MicroBatch:
    # The collator takes a sample's last token for a target, so each gets one more.
    padded = [
        replace(p, tokens=np.append(p.tokens, 0), labels=np.append(p.labels, 0)) for p in prompts
    ]
    batch = collate(list(enumerate(padded)), alignment)
    return replace(batch, pixels=[library.load(medium) for medium in batch.media])


def _next_step(answers: list[_Answer], cached: int, alignment: int) -> MicroBatch:
    """A row for each answer's last token. Rows of padding attend to themselves."""
    padding = [np.array([cached + len(answers) + at]) for at in range(-len(answers) % alignment)]
    keys = [*(answer.rows for answer in answers), *padding]
    lengths = np.array([len(rows) for rows in keys], np.int64)
    return replace(
        collate([]),
        tokens=np.array([*(answer.ids[-1] for answer in answers), *[0] * len(padding)]),
        positions=lengths - 1,
        query_bounds=np.arange(len(keys) + 1, dtype=np.int32),
        key_bounds=np.append(0, lengths.cumsum()).astype(np.int32),
        key_rows=np.concatenate([np.arange(0), *keys]),
        target_rows=np.arange(len(answers)),
        padding=len(padding),
    )
