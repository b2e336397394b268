"""All that is settled before the ranks meet and the model is built. Mistakes show here."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nemo_mm.config.architecture import Architecture
from nemo_mm.config.checkpoint import Checkpoint, checkpoint_folders
from nemo_mm.config.costs import Costs, Work
from nemo_mm.config.describe import describe_model
from nemo_mm.config.layout import Layout
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.preference_schema import USES_SMOOTHING
from nemo_mm.config.schema import Config
from nemo_mm.config.vocabulary import Vocabulary
from nemo_mm.data.batches.order import SampleOrder
from nemo_mm.data.dataset import Corpus, RunData, open_run_data
from nemo_mm.data.processor import Processor
from nemo_mm.data.sample import Ids
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import ConfigError, DataError, WeightsError
from nemo_mm.files import cache_folder
from nemo_mm.training.schedule import Schedule

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Config
    ranks: Ranks
    layout: Layout
    layers: list[int]
    """In each pipeline chunk."""
    processor: Processor
    vocabulary: Vocabulary
    data: RunData
    order: SampleOrder
    schedule: Schedule
    costs: Costs

    @property
    def architecture(self) -> Architecture:
        return self.processor.architecture

    @property
    def cache(self) -> Path:
        return cache_folder(self.config.model.data.cache_dir)

    def validation_items(self) -> Ids:
        items, limit = self.data.validation, self.config.trainer.limit_val_batches
        if isinstance(limit, float):
            return items[: math.ceil(limit * len(items))]
        return items[: None if limit is None else limit * self.config.model.global_batch_size]


def check_layout(config: Config, ranks: Ranks) -> tuple[Layout, Architecture]:
    if ranks.knows_nodes:
        ranks.check_counts(config.trainer)
    layout = Layout.of(config.model, ranks.size)
    architecture = describe_model(config.model, _resumable(config))
    return layout.fitted_to(architecture.decoder, config.model.pipeline_layers), architecture


def _resumable(config: Config) -> Checkpoint | None:
    """Whether the run does resume is settled, and said, once the ranks have met."""
    for folder in checkpoint_folders(config.exp_manager.run_folder):
        with suppress(WeightsError):
            return Checkpoint.open(folder)
    return None


def prepare_job(config: Config, ranks: Ranks, layout: Layout, architecture: Architecture) -> Job:
    if config.model.objective == "dpo":
        config = _checked_for_dpo(config, architecture)
    model = config.model
    processor = Processor.from_config(model, architecture)
    vocabulary = processor.vocabulary(model)
    _check_something_trains(model, architecture, vocabulary)
    data = open_run_data(model, processor)
    _check_objective_fits(data.corpus, model.objective)
    shuffles = model.data.dataloader_type == "cyclic"
    order = SampleOrder(
        data.training, model.data.concat_sampling_probabilities, model.seed, shuffles
    )
    costs = Costs.of(architecture, model, vocabulary.size)
    return Job(
        config=config,
        ranks=ranks,
        layout=layout,
        layers=model.pipeline_layers or costs.balance(layout, typical_sample(data.corpus)),
        processor=processor,
        vocabulary=vocabulary,
        data=data,
        order=order,
        schedule=Schedule.of(config, order.epoch_size),
        costs=costs,
    )


def typical_sample(corpus: Corpus) -> Work:
    lengths = corpus.lengths.astype(np.float64)
    columns = (lengths, np.square(lengths), corpus.frames, corpus.fact("targets"))
    return Work(*(float(column.mean()) for column in columns))


def _check_something_trains(
    model: ModelConfig, architecture: Architecture, vocabulary: Vocabulary
) -> None:
    if not architecture.trained_parts(model) and not vocabulary.trained_ids:
        raise ConfigError("Every part of the model is frozen. Set model.mm_cfg.llm.freeze=false.")
    if model.data.feature_cache_gib and "tower" in architecture.trained_parts(model):
        raise ConfigError(
            "model.data.feature_cache_gib needs model.mm_cfg.vision_encoder.freeze=true."
        )


def _check_objective_fits(corpus: Corpus, objective: str) -> None:
    wants_pairs = objective != "sft"
    if len(misfits := np.flatnonzero(corpus.fact("is_pair") != wants_pairs)):
        kinds = ("one answer", "a chosen and a rejected answer")
        problem = corpus.problem(int(misfits[0]), f"it holds {kinds[not wants_pairs]}")
        raise DataError(f"{problem}, and model.objective={objective} takes {kinds[wants_pairs]}.")


def _checked_for_dpo(config: Config, architecture: Architecture) -> Config:
    model, dpo, lora = config.model, config.model.dpo, architecture.lora
    refusals = {
        "ref_model with LoRA needs force_use_ref_model=true; without ref_model, the reference is "
        "the model with its adapters off": lora and dpo.ref_model and not dpo.force_use_ref_model,
        "sync_ref_model needs a copy of the whole policy, so it rules out LoRA": lora
        and dpo.sync_ref_model,
        "ref_adapter_name needs model.peft.peft_scheme=lora": dpo.ref_adapter_name and not lora,
    }
    for rule in (rule for rule, applies in refusals.items() if applies):
        raise ConfigError(f"In model.dpo, {rule}.")
    if dpo.label_smoothing and dpo.loss_type not in USES_SMOOTHING:
        log.warning("model.dpo.loss_type=%s has no use for label_smoothing.", dpo.loss_type)
    if architecture.decoder.num_moe_experts and not model.moe_aux_loss_coeff:
        log.warning("With model.moe_aux_loss_coeff=0, nothing keeps the experts balanced.")
    if dpo.disable_dropout:
        peft = replace(model.peft, lora_tuning=replace(model.peft.lora_tuning, adapter_dropout=0.0))
        model = replace(model, hidden_dropout=0.0, attention_dropout=0.0, peft=peft)
    return replace(config, model=model)
