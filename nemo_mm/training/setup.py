"""Resolve the model, data and schedule before the rendezvous, so that mistakes show early."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nemo_mm.checkpoint.adapter_inputs import warn_of_other_inputs
from nemo_mm.checkpoint.manifest import Checkpoint, checkpoint_folders, find_checkpoint
from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.checkpoint.second_spec import resolve_teacher
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec, Vocabulary, part_of
from nemo_mm.config.schema import Config
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.data.dataset import Corpus, RunData, open_run_data, open_tolerantly
from nemo_mm.data.order import Order, SampleOrder
from nemo_mm.data.partners import Partners
from nemo_mm.data.processor import Processor
from nemo_mm.data.sample import Ids
from nemo_mm.data.streaming.lists import CannotStreamError
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import ConfigError, DataError, WeightsError
from nemo_mm.evaluation.cases import has_records
from nemo_mm.evaluation.metrics import BUILT_IN
from nemo_mm.evaluation.scoring import find_metrics
from nemo_mm.models.family import family_of
from nemo_mm.models.flops import FlopsModel
from nemo_mm.models.processing import build_processor
from nemo_mm.objectives.base import Objective, make_objective
from nemo_mm.planning.spread_tower import with_spread_tower
from nemo_mm.training import early_stopping
from nemo_mm.training.lr_scheduler import Schedule
from nemo_mm.training.rollout_checks import check_columns, check_rollouts
from nemo_mm.training.state import TrainState
from nemo_mm.training.streaming import open_streamed, with_stored_window, without_streaming
from nemo_mm.utils.files import cache_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainSetup:
    config: Config
    ranks: Ranks
    dims: ParallelDims
    layers: list[int]
    """The number of decoder layers in each pipeline chunk."""
    objective: Objective
    processor: Processor
    vocabulary: Vocabulary
    data: RunData
    order: Order
    schedule: Schedule
    flops: FlopsModel

    @property
    def spec(self) -> ModelSpec:
        return self.processor.spec

    @property
    def cache(self) -> Path:
        return cache_folder(self.config.model.data.cache_dir)

    @cached_property
    def partners(self) -> Partners | None:
        reference = self.objective.reference
        is_needed = reference and reference.scores_partners
        return Partners(self.data, self.config.model) if is_needed else None

    @property
    def sample_unit(self) -> str:
        """Return what to call the data's items in a message."""
        if self.config.model.data.packed_sequence:
            return "packs"
        if self.config.model.reads_prompts:
            return "prompts"
        return "pairs" if self.objective.sample_format == "pair" else "samples"

    def validation_items(self) -> Ids:
        items, limit = self.data.validation, self.config.trainer.limit_val_batches
        if isinstance(limit, float):
            return items[: math.ceil(limit * len(items))]
        return items[: None if limit is None else limit * self.config.model.global_batch_size]

    def has_finished(self, state: TrainState) -> bool:
        is_stalled = early_stopping.has_stalled(self.config.exp_manager, state)
        return is_stalled or state.step >= self.schedule.steps


def check_layout(config: Config, ranks: Ranks) -> tuple[ParallelDims, ModelSpec]:
    """Resolve the model, and return the parallel sizes fitted to it together with its spec."""
    if ranks.knows_nodes:
        ranks.check_counts(config.trainer)
    dims = ParallelDims.of(config.model, ranks.size)
    spec = resolve_model(config.model, _resumable(config))
    family_of(spec).fit_settings(config.model, spec)  # its refusals say more than those below
    teacher = resolve_teacher(config.model)
    layers = config.model.pipeline_layers
    return dims.fitted_to(spec.decoder, layers, teacher.decoder if teacher else None), spec


def _resumable(config: Config) -> Checkpoint | None:
    """Return a readable checkpoint in the run's folder, or else the one that is to be resumed.

    Whether the run does resume is resolved, and logged, after the rendezvous.
    """
    for folder in checkpoint_folders(config.exp_manager.run_folder):
        with suppress(WeightsError):
            return Checkpoint.open(folder)
    if named := config.exp_manager.resume_from_checkpoint:
        with suppress(WeightsError):
            return find_checkpoint(named)
    return None


def prepare_setup(config: Config, ranks: Ranks, dims: ParallelDims, spec: ModelSpec) -> TrainSetup:
    saved = _resumable(config) if config.model.data.streaming else None
    try:
        return _prepare(with_stored_window(config, saved), ranks, dims, spec, saved)
    except CannotStreamError as cause:
        config = without_streaming(config, cause)
    return _prepare(config, ranks, dims, spec, saved)


def _prepare(
    config: Config, ranks: Ranks, dims: ParallelDims, spec: ModelSpec, saved: Checkpoint | None
) -> TrainSetup:
    objective = make_objective(config.model)
    model = family_of(spec).fit_settings(objective.check(config.model, spec), spec)
    if objective.rollout:
        check_rollouts(model, objective.rollout, f"model.{objective.options_key}")
    config = replace(config, model=model)
    processor = build_processor(model, spec)
    if model.peft.restore_from_path and not _resumable(config):  # by a resume they may be gone
        warn_of_other_inputs(processor)
    vocabulary = processor.vocabulary(model)
    _check_something_trains(model, spec, vocabulary)
    if model.data.streaming:
        data, order = open_streamed(config, processor, objective, saved, ranks)
    else:
        data = _open_data(config, processor, objective.sample_format == "pair")
        weights = model.data.concat_sampling_probabilities
        shuffles = model.data.dataloader_type == "cyclic"
        order = SampleOrder(data.training, weights, model.seed, shuffles)
    if objective.rollout:
        check_columns(model, objective.rollout, data.corpus.counts("reward_columns"))
    flops, typical = FlopsModel.of(spec, model, vocabulary.size), typical_sample(data.corpus)
    dims = with_spread_tower(dims, model, spec, flops, typical)
    setup = TrainSetup(
        config=config,
        ranks=ranks,
        dims=dims,
        layers=model.pipeline_layers or flops.balance(dims, typical),
        objective=objective,
        processor=processor,
        vocabulary=vocabulary,
        data=data,
        order=order,
        schedule=Schedule.of(config, order.epoch_size),
        flops=flops,
    )
    _check_metrics(setup)
    return setup


def _check_metrics(setup: TrainSetup) -> None:
    model, validates = setup.config.model, bool(len(setup.validation_items()))
    names = [metric.name for metric in find_metrics(model.evaluation.metrics, model)]
    obstacles = {
        "validation data. Set model.data.val_dataset or model.data.val_rate": not validates,
        "a model that answers, which a reward model does not. Remove the key": setup.spec.scores,
        "records, which stored packs do not hold. Give a file in model.data.val_dataset": (
            names and not has_records(setup.data.corpus, setup.validation_items())
        ),
    }
    if names and (needs := [need for need, is_missing in obstacles.items() if is_missing]):
        raise ConfigError(f"model.evaluation.metrics needs {needs[0]}.")
    early_stopping.check_at_start(setup.config.exp_manager, validates, BUILT_IN.keys() - names)


def _open_data(config: Config, processor: Processor, takes_pairs: bool) -> RunData:
    """Open the data. A stored run that has trained on these very files is not refused them now."""
    try:
        return open_run_data(config.model, processor, takes_pairs)
    except DataError as refusal:
        saved = _resumable(config)
        if not saved or not (saved.reads_fewer_fields or saved.manifest["data"].get("tolerated")):
            raise
        data = open_tolerantly(config.model, processor, takes_pairs)
        digests = {digest for _, digest, _ in saved.manifest["data"]["files"]}
        if not all(part.digest in digests for part in data.corpus.parts):
            raise
        log.warning("This run goes on, but a new one would stop here: %s", refusal)
        return data


def typical_sample(corpus: Corpus) -> BatchStats:
    """Return the mean stats of the corpus's samples."""
    lengths = corpus.lengths.astype(np.float64)
    columns = (lengths, np.square(lengths), corpus.frames, corpus.column("targets"))
    return BatchStats(*(float(column.mean()) for column in columns))


def _check_something_trains(model: ModelConfig, spec: ModelSpec, vocabulary: Vocabulary) -> None:
    if not spec.trained_parts(model) and not vocabulary.trained_ids:
        raise ConfigError("Every part of the model is frozen. Set model.mm_cfg.llm.freeze=false.")
    if model.data.feature_cache_gib and spec.tower_changes(model):
        raise ConfigError(
            "model.data.feature_cache_gib needs model.mm_cfg.vision_encoder.freeze=true, and no "
            "adapters on the tower."
        )


def relative_rate(setup: TrainSetup, key: str) -> float:
    """Return a weight's learning rate, as a multiple of the schedule's."""
    optim, part = setup.config.model.optim, part_of(key).removeprefix("audio_")
    rates = {
        "projector": optim.projector_lr or (optim.lr / 10 if setup.spec.lora else None),
        "tower": optim.encoder_lr,
        "new_rows": optim.special_token_lr,
    }
    return (rates.get(part) or optim.lr) / optim.lr
