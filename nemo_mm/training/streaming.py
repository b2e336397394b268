"""Decide whether a run streams, and hold a resumed one to the shards and windows it began with."""

import logging
from dataclasses import replace
from typing import Any

from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.config.schema import Config
from nemo_mm.data.dataset import RunData
from nemo_mm.data.order import Order
from nemo_mm.data.processor import Processor
from nemo_mm.data.records import Readers
from nemo_mm.data.streaming.lists import SHARD_LIST, CannotStreamError, store_lists
from nemo_mm.data.streaming.order import StreamOrder
from nemo_mm.data.streaming.start import list_streams, open_stream
from nemo_mm.engine.ranks import Ranks
from nemo_mm.objectives.base import Objective, make_objective
from nemo_mm.training.status import writing_to

log = logging.getLogger(__name__)


def open_streamed(
    config: Config,
    processor: Processor,
    objective: Objective,
    saved: Checkpoint | None = None,
    ranks: Ranks | None = None,
) -> tuple[RunData, Order]:
    """Open the windows at which the job starts. Raise `CannotStreamError` if it cannot stream."""
    _check_objective(objective)
    bookmark = saved.manifest["progress"].get("bookmark") if saved else None
    if saved and not bookmark:
        raise CannotStreamError(
            f"the run has not streamed up to {saved.folder}, and keeps its order"
        )
    data = config.model.data
    if ranks and not data.preprocessing_num_workers:  # a node's ranks index different shards
        data = replace(data, preprocessing_num_workers=ranks.own_cpus())
    takes_pairs = objective.sample_format == "pair"
    run_data, order = open_stream(
        config,
        Readers(data, processor, takes_pairs),
        takes_pairs,
        bookmark,
        stored_list=saved.folder.resolve().parents[1] / SHARD_LIST if saved else None,
        rank=ranks.rank if ranks else 0,
    )
    if not saved and _would_lose_stored_scores(config, processor, run_data):
        raise CannotStreamError("the records' own reference scores are read before step 1")
    return run_data, order


def as_training_would(config: Config, processor: Processor) -> Config:
    """Switch streaming off, with the notice, where the list of shards shows that it cannot be."""
    try:
        if config.model.data.streaming:
            _check_objective(make_objective(config.model))
            list_streams(config, Readers(config.model.data, processor))
    except CannotStreamError as cause:
        return without_streaming(config, cause)
    return config


def without_streaming(config: Config, cause: CannotStreamError) -> Config:
    log.warning("The data is indexed whole, in spite of model.data.streaming=true: %s.", cause)
    return _with_data(config, streaming=False)


def with_stored_window(config: Config, saved: Checkpoint | None) -> Config:
    """Keep the window's size of a run that has streamed, since its bookmark counts in windows."""
    data = config.model.data
    if not (data.streaming and saved and saved.manifest["progress"].get("bookmark")):
        return config
    if (size := saved.config.model.data.streaming_window) != data.streaming_window:
        log.warning("This run keeps the model.data.streaming_window=%d that it began with.", size)
    return _with_data(config, streaming_window=size)


def keep_shard_list(config: Config, order: Order) -> None:
    """Write the shards of a streamed run into its folder. Rank 0 calls this."""
    if isinstance(order, StreamOrder):
        with writing_to(run := config.exp_manager.run_folder):
            store_lists(run / SHARD_LIST, config.model.data, order.shards.training_files())


def _check_objective(objective: Objective) -> None:
    if objective.reference and objective.reference.precompute:
        raise CannotStreamError("the reference is to score all samples before step 1")


def _would_lose_stored_scores(config: Config, processor: Processor, data: RunData) -> bool:
    """Return whether the records bring scores, which only a precomputed reference reads."""
    options = make_objective(_with_data(config, streaming=False).model).reference
    if not (options and options.reads_stored_scores and options.is_precomputed(processor.spec)):
        return False
    return any(part.samples(0)[0].ratings for part in data.corpus.parts if len(part))


def _with_data(config: Config, **changes: Any) -> Config:
    return replace(config, model=replace(config.model, data=replace(config.model.data, **changes)))
