"""What the preference objectives share. Of P pairs, sequence 2p is chosen, and 2p + 1 rejected."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.config.preference_schema import PreferenceConfig, ReferenceConfig
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.errors import ConfigError
from nemo_mm.objectives.base import Losses, Objective, ReferenceOptions, Totals

log = logging.getLogger(__name__)

SIDES = ("chosen", "rejected")


class PreferenceObjective(Objective):
    """Raises the rewards of chosen answers over those of rejected ones."""

    outputs: Sequence[str] = ("log_probs", "mean_logits")
    options: PreferenceConfig

    def __init__(self, options: PreferenceConfig) -> None:
        super().__init__(options)
        self.summed = dict.fromkeys(("logps", "rewards", "logits", "lengths"), (2,))
        self.logs_generations = options.generate_during_eval

    def check(self, model: ModelConfig, spec: ModelSpec) -> ModelConfig:
        if self.reference and isinstance(self.options, ReferenceConfig):
            _check_reference(self.options, spec, self.reference.key)
        if spec.decoder.num_moe_experts and not model.moe_aux_loss_coeff:
            log.warning("With model.moe_aux_loss_coeff=0, nothing keeps the experts balanced.")
        if not self.options.disable_dropout:
            return model
        return model.without_dropout()

    def side_metrics(self, totals: Totals, counts: Sequence[float]) -> dict[str, float]:
        """Return the means over each side's `counts` answers. A side that has none logs nothing."""
        metrics = {}
        for at, side in enumerate(SIDES):
            if counts[at]:
                metrics[f"rewards/{side}"] = totals["rewards"][at] / counts[at]
                metrics[f"logps/{side}"] = totals["logps"][at] / counts[at]
                metrics[f"logits/{side}"] = totals["logits"][at] / totals["lengths"][at]
        if all(counts):
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return metrics

    def is_headline(self, metric: str) -> bool:
        return metric in ("rewards/margins", "rewards/accuracies")


class PairObjective(PreferenceObjective):
    """The loss of a step is the mean of its pairs' `weight * (loss + nll_weight * nll)`.

    `nll` is the mean negative log-probability of all the step's chosen tokens.
    """

    sample_format = "pair"
    nll_weight = 0.0
    weighs_pairs = False
    """Whether `pair_weights` depends on the model, and so takes a forward pass of its own."""

    def __init__(self, options: PreferenceConfig) -> None:
        super().__init__(options)
        self.summed = {**self.summed, "pair_loss": (), "pair_weight": (), "nll": (), "wins": ()}
        self._nll_scale: Tensor | float = 0.0

    def prepare(self, batches: Sequence[DeviceBatch], train: bool) -> None:
        if self.nll_weight:
            self._nll_scale = self.nll_weight * self._weight_per_chosen_token(batches)

    def pair_weights(self, output: HeadOutput) -> Tensor:
        """Return each pair's weight [P]."""
        return output.log_probs.new_ones(output.num_sequences // 2)

    def whole_losses(
        self, output: HeadOutput, losses: Tensor, rewards: Tensor, logps: Tensor, **more: Tensor
    ) -> Losses:
        """Add each pair's share of the NLL to `losses` [P]. `rewards` and `logps` are [P, 2]."""
        weights, nll = self.pair_weights(output), -output.sum_per_sequence(output.log_probs)[::2]
        return weights * losses + self._nll_scale * nll, {
            "pair_loss": weights * losses,
            "pair_weight": weights,
            "nll": nll,
            "wins": rewards[:, 0] > rewards[:, 1],
            "logps": logps,
            "rewards": rewards,
            "logits": output.sum_per_sequence(output.mean_logits).view(-1, 2),
            "lengths": output.num_targets.view(-1, 2),
            **more,
        }

    def metrics(self, totals: Totals) -> dict[str, float]:
        pairs, nll = totals["weight"].sum(), totals["nll"] / totals["lengths"][0]
        # A validation has several batches, and its NLL is a mean over the tokens of them all.
        loss = totals["pair_loss"] + self.nll_weight * totals["pair_weight"] * nll
        return self.side_metrics(totals, [pairs, pairs]) | {
            "loss": loss / pairs,
            "rewards/accuracies": totals["wins"] / pairs,
            "nll_loss": nll,
        }

    def _weight_per_chosen_token(self, batches: Sequence[DeviceBatch]) -> Tensor:
        """Divide the step's summed pair weights by its number of chosen tokens."""
        pairs = sum(batch.num_loss_items for batch in batches)
        tokens = sum(np.count_nonzero(batch.host.target_sequences % 2 == 0) for batch in batches)
        local = batches[0].put(np.array([pairs, tokens], np.float32))
        if self.weighs_pairs:
            weights = self.context.forward(batches, lambda output, _: self.pair_weights(output))
            if weights:
                local[0] = torch.cat(weights).sum()
        total = self.context.dp_all_reduce(local)
        return total[0] / total[1].clamp(min=1)


def logistic(x: Tensor) -> Tensor:
    return -F.logsigmoid(x)


def smoothed_logistic(x: Tensor, wrong: float, sign: int = 1) -> Tensor:
    """Return the logistic loss where a share `wrong` of the pairs is labelled the wrong way."""
    return (1 - wrong) * logistic(x) + sign * wrong * logistic(-x)


def reference_options(options: ReferenceConfig, key: str) -> ReferenceOptions:
    """Return the reference that the settings under `key` ask for."""
    return ReferenceOptions(
        model=options.ref_model,
        adapter=options.ref_adapter_name,
        precompute=options.precompute_ref_log_probs,
        sync_every=options.ref_model_sync_steps if options.sync_ref_model else None,
        sync_share=options.ref_model_mixup_alpha,
        generates=options.generate_during_eval,
        key=key,
    )


def _check_reference(options: ReferenceConfig, spec: ModelSpec, key: str) -> None:
    if spec.lora and options.ref_model and not options.force_use_ref_model:
        raise ConfigError(
            f"In {key}, ref_model with LoRA needs force_use_ref_model=true; without ref_model, the "
            "reference is the model with its adapters off."
        )
    if spec.lora and options.sync_ref_model:
        raise ConfigError(
            f"In {key}, sync_ref_model needs a copy of the whole policy, so it rules out LoRA."
        )
    if options.ref_adapter_name and not spec.lora:
        raise ConfigError(f"In {key}, ref_adapter_name needs model.peft.peft_scheme=lora.")
