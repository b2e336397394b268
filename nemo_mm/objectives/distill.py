"""Distillation: at every trained token, the student learns a teacher's whole distribution."""

from torch import Tensor

from nemo_mm.config.distill_schema import DistillConfig
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.engine.jsd import terms_of_logits
from nemo_mm.errors import ConfigError
from nemo_mm.objectives.base import Losses, Objective, RolloutOptions, TeacherOptions, Totals

_TEACHER_KEY = "model.distill.teacher_model_name_or_path"


class Distill(Objective):
    name = "distill"
    description = (
        "distillation (Agarwal and others, *On-Policy Distillation of Language Models: Learning "
        "from Self-Generated Mistakes*, 2023, [arXiv:2306.13649](https://arxiv.org/abs/2306.13649))"
    )
    Options = DistillConfig
    options_key = "distill"
    outputs = ()

    options: DistillConfig

    def __init__(self, options: DistillConfig) -> None:
        super().__init__(options)
        self.summed = {"entropy": ()}
        if not options.teacher_model_name_or_path:
            raise ConfigError(
                f"model.objective=distill needs a teacher. Set {_TEACHER_KEY} to a model of "
                "transformers, a run or an export."
            )
        self.teacher = TeacherOptions(
            model=options.teacher_model_name_or_path,
            beta=options.beta,
            temperature=options.loss_temperature,
            key=_TEACHER_KEY,
        )
        if options.lmbda:
            self.rollout = RolloutOptions(sampling=options, completions=1, share=options.lmbda)

    def check(self, model: ModelConfig, spec: ModelSpec) -> ModelConfig:
        return model.without_dropout() if self.options.disable_dropout else model

    def loss(self, output: HeadOutput, batch: DeviceBatch) -> Losses:
        entropy = output.sum_per_sequence(output.entropies)
        return output.sum_per_sequence(output.divergences), {"entropy": entropy}

    def metrics(self, totals: Totals) -> dict[str, float]:
        return {"entropy": float(totals["entropy"] / totals["weight"].sum())}


def distill_loss(
    student_logits: Tensor, teacher_logits: Tensor, *, beta: float = 0.5, temperature: float = 1.0
) -> Tensor:
    """Return each token's generalised Jensen-Shannon divergence [...], from logits [..., tokens].

    `beta` is as under `model.distill`, and `temperature` is its `loss_temperature`. The teacher
    gets no gradient, and there is no factor of the temperature's square.
    """
    if not (0 <= beta <= 1 and temperature > 0):
        raise ConfigError(
            f"distill_loss needs a beta from 0 to 1 and a temperature above 0, but got {beta} and "
            f"{temperature}."
        )
    if student_logits.shape != teacher_logits.shape:
        raise ConfigError(
            f"distill_loss needs logits of one shape, but got {tuple(student_logits.shape)} and "
            f"{tuple(teacher_logits.shape)}. Cut both to the tokens that they have in common."
        )
    *shape, tokens = student_logits.shape
    student, teacher = student_logits.reshape(-1, tokens), teacher_logits.reshape(-1, tokens)
    return terms_of_logits(student, teacher, beta, temperature)[:, 0].reshape(shape)
