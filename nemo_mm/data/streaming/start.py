"""Start a stream: list its shards, open the windows at its bookmark, and the validation data."""

import logging
from pathlib import Path

import numpy as np

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.schema import Config
from nemo_mm.data.dataset import (
    Corpus,
    Part,
    RunData,
    held_out,
    named_datasets,
    open_parts,
    warn_of_unused_rate,
)
from nemo_mm.data.order import Bookmark
from nemo_mm.data.records import Readers
from nemo_mm.data.sample import Ids
from nemo_mm.data.sources.listing import ListedFile
from nemo_mm.data.streaming.corpus import StreamedCorpus
from nemo_mm.data.streaming.judge import WindowJudge
from nemo_mm.data.streaming.lists import (
    CannotStreamError,
    can_count,
    count_records,
    list_training_shards,
)
from nemo_mm.data.streaming.order import StreamOrder
from nemo_mm.data.streaming.shards import Shards
from nemo_mm.data.streaming.windows import Place, Stream
from nemo_mm.data.verdict import Tally
from nemo_mm.errors import DataError
from nemo_mm.utils.console import counted

log = logging.getLogger(__name__)


def list_streams(
    config: Config, readers: Readers, stored_list: Path | None = None
) -> tuple[Shards, list[Stream]]:
    """List the training shards and fetch none. Raise `CannotStreamError` if they do not stream."""
    model, data = config.model, config.model.data
    lists, shards = list_training_shards(data, stored_list), Shards(readers)
    groups = [
        shards.add(files, at, entry, "train")
        for at, (entry, files) in enumerate(zip(data.training_sets(), lists, strict=True))
    ]
    if not data.concat_sampling_probabilities:
        groups = [list(range(len(shards.listed)))]
    shuffles = data.dataloader_type == "cyclic"
    streams = [
        Stream(at, group, data.streaming_window, model.seed, shuffles)
        for at, group in enumerate(groups)
    ]
    # A hook may turn a record into several or none.
    countable = (
        stream.windows == 1 or (can_count(_files(shards, stream)) and not readers.hook)
        for stream in streams
    )
    if (setting := _needs_epoch_size(config)) and not all(countable):
        raise CannotStreamError(
            f"{setting}, and the shards' numbers of samples are not known. To stream, give "
            "trainer.max_steps and val_check_interval in steps, with trainer.max_epochs=null"
        )
    return shards, streams


def open_stream(
    config: Config,
    readers: Readers,
    takes_pairs: bool | None,
    bookmark: Bookmark | None = None,
    stored_list: Path | None = None,
    rank: int = 0,
) -> tuple[RunData, StreamOrder]:
    """Open the data as `open_run_data` does, but only what the steps from `bookmark` need first."""
    model, (shards, streams) = config.model, list_streams(config, readers, stored_list)
    judge = WindowJudge(model, takes_pairs)
    order = StreamOrder(shards, streams, model.data.concat_sampling_probabilities, judge, rank)
    names, count = list(named_datasets(model.data)), len(model.data.training_sets())
    datasets = shards.by_dataset(order.open_windows(order.places(bookmark)), names[:count])
    datasets |= _validation_parts(config, readers, shards)
    corpus = StreamedCorpus(datasets, shards)
    judge.tally = Tally(*bookmark["tally"]) if bookmark else Tally()
    judge.admit(corpus.parts, is_counted=bool(bookmark))
    starts = corpus.dataset_starts
    if not starts[count]:
        raise DataError(
            f"{corpus.parts[0].name} and the other shards of its window have no usable record. See "
            "`nemo-mm data check`."
        )
    validation = np.arange(starts[count], starts[-1])[: model.data.valid_size]
    if len(names) == count and (model.data.val_rate or model.data.valid_size):
        validation = order.held_out = _hold_out(model, order)
    order.epoch_size = _epoch_size(config, order)
    warn_of_unused_rate(model.data)
    if model.data.streaming_window == 1 and any(s.shuffle and s.windows > 1 for s in streams):
        log.warning("With model.data.streaming_window=1, no step mixes the samples of two shards.")
    training = [np.arange(starts[at], starts[at + 1]) for at in range(count)]
    return RunData(corpus, training, validation, judge.skipped), order


def _validation_parts(config: Config, readers: Readers, shards: Shards) -> dict[str, list[Part]]:
    """Open as many files as a validation reads, and hold them for the whole run."""
    model, batches = config.model, config.trainer.limit_val_batches
    limit = batches * model.global_batch_size if isinstance(batches, int) else np.inf
    wanted, datasets = min(limit, model.data.valid_size or np.inf), dict[str, list[Part]]()
    for at, (name, (entry, split)) in enumerate(named_datasets(model.data).items()):
        if split == "train":
            continue
        numbers = shards.add_dataset(at, entry, split)
        datasets[name] = parts = list(open_parts(entry, split, readers)) if numbers is None else []
        wanted -= sum(map(len, parts))
        for number in numbers or ():
            if wanted <= 0:
                break
            shards.hold([number])
            parts += shards.open(number).parts
            wanted -= len(shards.open(number))
        if parts and not any(map(len, parts)):
            raise DataError(f"The dataset {name} has no usable record. See `nemo-mm data check`.")
    return datasets


def _hold_out(model: ModelConfig, order: StreamOrder) -> Ids:
    """Choose validation samples from the run's first windows, and hold those for the whole run."""
    first = sorted(shard for stream in order.streams for shard in stream.shards_at(Place()))
    order.shards.hold(first)
    items = order.shards.items(first)
    if not model.data.val_rate and len(items) <= (model.data.valid_size or 0):
        raise CannotStreamError(
            "model.data.valid_size is more than the first window's "
            f"{counted(len(items), 'sample')} can spare. To stream, name a model.data.val_dataset"
        )
    parts = [part for shard in first for part in order.shards.open(shard).parts]
    records = Corpus({"": parts}).records() if model.rates_answers else None
    return items[held_out(len(items), model.data, model.seed, records)]


def _needs_epoch_size(config: Config) -> str | None:
    """Return the setting that counts in epochs, as a clause, if there is one."""
    trainer = config.trainer
    if (trainer.max_epochs or 0) > 0:
        return "trainer.max_epochs is set"
    if (trainer.max_steps or 0) <= 0:
        return "trainer.max_steps is not set"
    if isinstance(trainer.val_check_interval, float):
        return "trainer.val_check_interval is a share of an epoch"
    return None


def _epoch_size(config: Config, order: StreamOrder) -> int:
    """Count an epoch's samples, or return 0 if that is not needed and would take requests."""
    total, is_needed = -len(order.held_out), _needs_epoch_size(config)
    for stream in order.streams:
        files = _files(order.shards, stream)
        if stream.windows == 1:
            total += len(order.shards.items(stream.shards))
        elif is_needed or all(file.samples is not None for file in files):
            total += count_records(files)
        else:
            return 0
    return total


def _files(shards: Shards, stream: Stream) -> list[ListedFile]:
    return [shards.listed[number].file for number in stream.shards]
