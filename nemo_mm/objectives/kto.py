"""Kahneman-Tversky optimisation, for N single answers that are each desirable or undesirable.

The loss measures an answer's log-ratio against a baseline: the step's mean log-ratio of mismatched
samples, each a prompt with another record's answer. Every gradient depends on that mean, so the
mismatched samples have a forward pass of their own before the first micro-batch trains.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.config.preference_schema import KtoConfig, KtoLossConfig
from nemo_mm.config.typed import build
from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.data.pairs import MISMATCHED
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.errors import ConfigError
from nemo_mm.objectives.base import Losses, StepContext, Totals
from nemo_mm.objectives.preference import PreferenceObjective, reference_options


class Kto(PreferenceObjective):
    name = "kto"
    description = (
        "KTO (Ethayarajh and others, *KTO: Model Alignment as Prospect Theoretic Optimization*, "
        "2024, [arXiv:2402.01306](https://arxiv.org/abs/2402.01306))"
    )
    Options = KtoConfig
    options_key = "kto"
    options: KtoConfig

    def __init__(self, options: KtoConfig) -> None:
        super().__init__(options)
        self.summed = {**self.summed, "answers": (2,), "kl": ()}
        self._has_baseline = options.loss_type == "kto"
        reference = reference_options(options, "model.kto")
        self.reference = replace(reference, scores_partners=self._has_baseline)

    def check(self, model: ModelConfig, spec: ModelSpec) -> ModelConfig:
        if model.data.packed_sequence:
            raise ConfigError(
                "Stored packs do not say which answers are desirable, which model.objective=kto "
                "needs. Train on the records, without model.data.packed_sequence."
            )
        return super().check(model, spec)

    def setup(self, context: StepContext) -> None:
        super().setup(context)
        self._baseline = torch.zeros((), device=context.device)

    def loss_weights(self, batch: MicroBatch) -> NDArray[Any]:
        return np.ones(len(batch.scored_sequences()[0]), np.int64)

    def prepare(self, batches: Sequence[DeviceBatch], train: bool) -> None:
        if not self._has_baseline:
            return
        mismatched = [batch.variants[MISMATCHED] for batch in batches]
        scores = self.context.forward(mismatched, lambda output, _: self.sequence_log_probs(output))
        if scores:  # only the last stage has any
            ratios = torch.cat(scores) - torch.cat(list(map(_partners_reference, batches)))
            local = torch.stack([ratios.sum(), torch.ones_like(ratios).sum()])
            total, count = self.context.dp_all_reduce(local)
            self._baseline = (total / count.clamp(min=1)).clamp(min=0)

    def loss(self, output: HeadOutput, batch: DeviceBatch) -> Losses:
        assert batch.reference_log_probs is not None
        logps, host = self.sequence_log_probs(output), batch.host
        ratios = logps - batch.reference_log_probs[:: 2 if self._has_baseline else 1]
        labels = [host.ratings[item][0] for item in host.scored_sequences()[0].tolist()]
        is_desirable = batch.put(np.array(labels, bool))
        sides = torch.stack([is_desirable, ~is_desirable], 1).to(logps.dtype)  # [N, 2]
        by_side = {
            "logps": logps,
            "rewards": self.options.beta * ratios,
            "logits": output.sum_per_sequence(output.mean_logits),
            "lengths": output.num_targets,
        }
        return _answer_losses(ratios, is_desirable, self._baseline, self.options), {
            **{name: sides * values[:, None] for name, values in by_side.items()},
            "answers": sides,
            "kl": self._baseline.expand(len(logps)),
        }

    def metrics(self, totals: Totals) -> dict[str, float]:
        baseline = {"kl": float(totals["kl"] / totals["samples"])}
        return baseline | self.side_metrics(totals, totals["answers"].tolist())

    def is_headline(self, metric: str) -> bool:
        return metric in ("rewards/margins", "kl")


def kto_loss(
    logps: Tensor,
    ref_logps: Tensor,
    labels: Tensor,
    kl_logps: Tensor | None = None,
    ref_kl_logps: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return losses, rewards and the baseline, from each answer's summed log-probabilities.

    `labels` is true for a desirable answer. `kl_logps` and `ref_kl_logps` are those of mismatched
    samples, which `apo_zero_unpaired` does not need. The options are `loss_type`, `beta`,
    `desirable_weight` and `undesirable_weight`, as under `model.kto`.
    """
    settings = build(KtoLossConfig, options, "model.kto")
    ratios, baseline = logps - ref_logps.detach(), logps.new_zeros(())
    if settings.loss_type == "kto":
        if kl_logps is None or ref_kl_logps is None:
            raise ConfigError("The loss_type `kto` needs `kl_logps` and `ref_kl_logps`.")
        baseline = (kl_logps - ref_kl_logps).detach().mean().clamp(min=0)
    losses = _answer_losses(ratios, labels.bool(), baseline, settings)
    return losses, settings.beta * ratios.detach(), baseline


def _answer_losses(
    ratios: Tensor, is_desirable: Tensor, baseline: Tensor, options: KtoLossConfig
) -> Tensor:
    gain = options.beta * (ratios - baseline)
    return torch.where(
        is_desirable,
        options.desirable_weight * (-gain).sigmoid(),
        options.undesirable_weight * gain.sigmoid(),
    )


def _partners_reference(batch: DeviceBatch) -> Tensor:
    """Return the reference's log-probabilities of the mismatched samples that count."""
    assert batch.reference_log_probs is not None
    items, counted = (one.host.scored_sequences()[0] for one in (batch, batch.variants[MISMATCHED]))
    places = batch.put(np.flatnonzero(np.isin(items, counted)))
    return batch.reference_log_probs[1::2].index_select(0, places)
