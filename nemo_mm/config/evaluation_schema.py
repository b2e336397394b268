"""The settings under `model.evaluation`."""

from dataclasses import dataclass, field

from nemo_mm.config.typed import PositiveInt


@dataclass(kw_only=True)
class EvaluationConfig:
    metrics: list[str] = field(default_factory=list)
    """Each validation generates answers, scores them with these metrics, and logs `eval_NAME`.
    Each is a [built-in name](evaluation.md#metrics) or `file.py:function`."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in such an answer. Null is 256, or under GRPO `max_completion_length`."""
    max_samples: PositiveInt | None = None
    """How many validation samples are answered during training. Null is all that the loss uses."""
