"""Continue several prompts at once, as segments of one packed sequence over a key-value cache."""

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
    """The sampling temperature. 0 is greedy."""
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

    def adjust(self, logits: Tensor, earlier: list[list[int]]) -> Tensor:
        """Apply the penalty, the temperature, top-k and top-p to logits [answers, vocabulary]."""
        from transformers import generation

        steps = generation.LogitsProcessorList()
        if self.repetition_penalty != 1:
            steps.append(
                generation.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))
            )
        if self.temperature:
            steps.append(generation.TemperatureLogitsWarper(float(self.temperature)))
            if self.top_k:
                steps.append(generation.TopKLogitsWarper(self.top_k))
            if self.top_p < 1:
                steps.append(generation.TopPLogitsWarper(self.top_p))
        return steps(torch.tensor(earlier, dtype=torch.long, device=logits.device), logits)

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        """Draw a token from one answer's adjusted logits."""
        if not self.temperature:
            return int(logits.argmax())
        return int(torch.multinomial(logits.softmax(0), 1, generator=generator))


class _Answer:
    """One prompt's continuation, as ids and as the text that is certain so far."""

    def __init__(self, kv_indices: Ids, processor: Processor, sampling: Sampling) -> None:
        self.kv_indices, self.ids, self.text, self.done = kv_indices, list[int](), "", False
        self.grid_shift = 0
        """For M-RoPE: how far its positions are ahead of the number of its tokens."""
        self._tokenizer = processor.tokenizer
        self._sampling = sampling
        self._stop_ids = processor.stop_ids()
        self._stop_texts = list(sampling.stop)
        # A caption ends at a line end, which a tokenizer may join to the letter before it.
        if processor.template.layout == "caption":
            self._stop_texts.append("\n")
        self._generator = torch.Generator().manual_seed(sampling.seed)

    def extend(self, logits: Tensor) -> str:
        """Draw one token from `logits`, and return the text that it adds."""
        token = self._sampling.choose(logits, self._generator)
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
    """Generate an answer to each prompt, and pass text to `on_text` as it comes.

    Each answer is the same whatever else is in the batch.
    """
    cache, batch = KeyValueCache(), _prefill(prompts, library, alignment)
    cu_seqlens = batch.cu_seqlens_q.tolist()
    answers = [
        _Answer(np.arange(*cu_seqlens[at : at + 2]), processor, sampling)
        for at in range(len(prompts))
    ]
    if batch.grid_positions is not None:
        for answer in answers:
            largest = batch.grid_positions[:, answer.kv_indices].max()
            answer.grid_shift = int(largest) + 1 - len(answer.kv_indices)
    active, cached = answers, len(batch.tokens)
    while active:
        token_logits = logits(batch, cache)[:, : len(processor.tokenizer)]
        adjusted = sampling.adjust(token_logits, [answer.ids for answer in active]).cpu()
        for answer, answer_logits in zip(active, adjusted, strict=True):
            on_text(answer.extend(answer_logits))
        active = [answer for answer in active if not answer.done]
        for at, answer in enumerate(active):
            answer.kv_indices = np.append(answer.kv_indices, cached + at)
        batch = _next_step(active, cached, alignment)
        cached += len(batch.tokens)
    return [answer.text for answer in answers]


def generate_singly(
    continue_prompt: Callable[[MicroBatch, Callable[[Tensor], int | None], int], None],
    processor: Processor,
    library: MediaLibrary,
    prompts: Sequence[Sample],
    sampling: Sampling,
    on_text: Callable[[str], None] = lambda text: None,
) -> list[str]:
    """Do as `generate`, with a model that runs its own loop over one prompt at a time."""

    def answer_to(prompt: Sample) -> str:
        answer = _Answer(np.arange(0), processor, sampling)

        def choose(logits: Tensor) -> int | None:
            adjusted = sampling.adjust(logits[None, : len(processor.tokenizer)], [answer.ids])
            on_text(answer.extend(adjusted[0].cpu()))
            return None if answer.done else answer.ids[-1]

        continue_prompt(_prefill([prompt], library, 1), choose, sampling.max_new_tokens)
        return answer.text

    return list(map(answer_to, prompts))


def _prefill(prompts: Sequence[Sample], library: MediaLibrary, alignment: int) -> MicroBatch:
    # The collator takes a sample's last token for a target, so each gets one more.
    padded = [
        replace(p, tokens=np.append(p.tokens, 0), labels=np.append(p.labels, 0)) for p in prompts
    ]
    batch = collate(list(enumerate(padded)), alignment)
    return replace(batch, pixels=[library.load(media_item) for media_item in batch.media])


def _next_step(answers: list[_Answer], cached: int, alignment: int) -> MicroBatch:
    """Build a micro-batch of each answer's last token. Padding tokens attend to themselves."""
    padding = [np.array([cached + len(answers) + at]) for at in range(-len(answers) % alignment)]
    keys = [*(answer.kv_indices for answer in answers), *padding]
    lengths = np.array([len(kv_indices) for kv_indices in keys], np.int64)
    shifts = np.array([*(answer.grid_shift for answer in answers), *[0] * len(padding)], np.int64)
    return replace(
        collate([]),
        tokens=np.array([*(answer.ids[-1] for answer in answers), *[0] * len(padding)]),
        positions=lengths - 1,
        grid_positions=np.tile(lengths - 1 + shifts, (3, 1)),
        cu_seqlens_q=np.arange(len(keys) + 1, dtype=np.int32),
        cu_seqlens_kv=np.append(0, lengths.cumsum()).astype(np.int32),
        kv_indices=np.concatenate([np.arange(0), *keys]),
        target_indices=np.arange(len(answers)),
        padding=len(padding),
    )
