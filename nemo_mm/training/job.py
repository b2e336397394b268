"""All that is settled before the ranks meet and the model is built. Mistakes show here."""

import math
from dataclasses import dataclass

import numpy as np

from nemo_mm.config.architecture import Architecture, describe_model
from nemo_mm.config.costs import Costs, Work
from nemo_mm.config.layout import Layout
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.schema import Config
from nemo_mm.data.batches.order import SampleOrder
from nemo_mm.data.dataset import Corpus, RunData, open_run_data
from nemo_mm.data.processor import Processor
from nemo_mm.data.sample import Ids
from nemo_mm.data.text.vocabulary import Vocabulary
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.training.schedule import Schedule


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

    def validation_batches(self) -> list[Ids]:
        items, size = self.data.validation, self.config.model.global_batch_size
        limit = self.config.trainer.limit_val_batches
        if limit is not None:
            items = items[
                : math.ceil(limit * len(items)) if isinstance(limit, float) else limit * size
            ]
        return [items[start : start + size] for start in range(0, len(items), size)]


def check_layout(config: Config, ranks: Ranks) -> tuple[Layout, Architecture]:
    ranks.check_counts(config.trainer)
    layout = Layout.of(config.model, ranks.size)
    architecture = describe_model(config.model)
    layout.check_fits(architecture.decoder, config.model.pipeline_layers)
    return layout, architecture


def prepare_job(config: Config, ranks: Ranks, layout: Layout, architecture: Architecture) -> Job:
    model = config.model
    processor = Processor.from_config(model, architecture)
    vocabulary = processor.vocabulary(model)
    _check_something_trains(model, architecture, vocabulary)
    data = open_run_data(model, processor)
    _check_objective_fits(data.corpus)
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
    return Work(
        lengths.mean(),
        np.square(lengths).mean(),
        corpus.frames.mean(),
        corpus.fact("targets").mean(),
    )


def _check_something_trains(
    model: ModelConfig, architecture: Architecture, vocabulary: Vocabulary
) -> None:
    parts = model.mm_cfg
    projector_trains = not parts.freeze_mm_mlp_adapter and architecture.projector.linear_layers
    vision_trains = architecture.tower and (projector_trains or not parts.vision_encoder.freeze)
    if parts.llm.freeze and not vision_trains and not vocabulary.trained_ids:
        raise ConfigError("Every part of the model is frozen. Set model.mm_cfg.llm.freeze=false.")


def _check_objective_fits(corpus: Corpus) -> None:
    if len(pairs := np.flatnonzero(corpus.fact("is_pair"))):
        problem = corpus.problem(int(pairs[0]), "it holds a chosen and a rejected answer")
        raise DataError(f"{problem}, and model.objective=sft takes one answer per question.")
