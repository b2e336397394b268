"""How tokens are sampled, and where a completion ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.processor import Processor
from nemo_mm.errors import ConfigError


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

    @classmethod
    def greedy_for(cls, model: ModelConfig) -> "Sampling":
        """A model that has trained on its own completions knows nothing beyond their limit."""
        limit = model.evaluation.max_new_tokens or model.completion_room
        return cls(max_new_tokens=limit or cls.max_new_tokens)


class Endings:
    """Knows where a completion ends: at a stop token, at a stop text, or at the limit."""

    def __init__(self, processor: Processor, sampling: Sampling) -> None:
        self.limit = sampling.max_new_tokens
        self._tokenizer, self._stop_ids = processor.tokenizer, processor.stop_ids()
        self._stop_texts = list(sampling.stop)
        # A caption ends at a line end, which a tokenizer may join to the letter before it.
        if processor.template.layout == "caption":
            self._stop_texts.append("\n")

    def is_finished(self, ids: list[int]) -> bool:
        if ids[-1] in self._stop_ids:
            return True
        return bool(self._stop_texts) and self._stop_in(self._decode(ids)) is not None

    def text(self, ids: list[int]) -> str:
        """Return the text of a whole completion, without what ended it."""
        text = self._decode(ids)
        return text[: self._stop_in(text)].rstrip()

    def certain_text(self, ids: list[int]) -> str:
        """Return the text so far, without what may become a stop text or is half a character."""
        text = self._decode(ids)
        unsure = max((len(stop) - 1 for stop in self._stop_texts), default=0)
        return text[: max(len(text) - unsure, 0)][: self._stop_in(text)].rstrip("\ufffd").rstrip()

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids[:-1] if ids[-1] in self._stop_ids else ids).lstrip()

    def _stop_in(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stop_texts if stop in text), default=None)


@dataclass(eq=False)
class Continuation:
    """A completion while it grows."""

    name: tuple[int, ...]
    """It decides the noise: the seed, the prompt's key and the completion's number."""
    endings: Endings
    on_token: Callable[[list[int]], None] | None = None
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    is_finished: bool = False

    @property
    def has_ended(self) -> bool:
        return self.is_finished or len(self.ids) >= self.endings.limit

    def extend(self, token: int, log_prob: float, entropy: float) -> None:
        self.ids.append(token)
        self.log_probs.append(log_prob)
        self.entropies.append(entropy)
        self.is_finished = self.endings.is_finished(self.ids)
        if self.on_token:
            self.on_token(self.ids)
