"""The settings under `model.distill`."""

from dataclasses import dataclass

from nemo_mm.config.rollout_schema import SamplingConfig
from nemo_mm.config.typed import PositiveFloat, PositiveInt, Probability


@dataclass(kw_only=True)
class DistillConfig(SamplingConfig):
    teacher_model_name_or_path: str | None = None
    """The teacher model, named as in `model.restore_from_path`. `builtin:demo` is a trained model
    of `+conf=demo` that comes with nemo_mm."""
    beta: Probability = 0.5
    """The teacher's share of the mixture in the Jensen-Shannon divergence. 0 is the forward KL
    divergence, and 1 the reverse."""
    lmbda: Probability = 0.5
    """The share of steps that train on answers that the student samples. The other steps train on
    the data's answers."""
    loss_temperature: PositiveFloat = 1.0
    """Both models' logits are divided by this in the loss."""
    temperature: PositiveFloat = 0.9
    """The temperature at which the student's answers are sampled."""
    max_completion_length: PositiveInt = 128
    """The maximum number of tokens in a sampled answer."""
    disable_dropout: bool = True
    """Turn off all of the student's dropout."""
