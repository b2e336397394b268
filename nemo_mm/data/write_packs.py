"""Write the training data as NeVA's stored packs, for `nemo-mm data pack`."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import VisionSpec
from nemo_mm.data.dataset import Corpus, open_run_data
from nemo_mm.data.packs import algorithms, stored
from nemo_mm.data.processor import Processor
from nemo_mm.data.records import Problem
from nemo_mm.data.sample import IGNORE_INDEX, Sample
from nemo_mm.data.verdict import count_skipped, list_problems
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.utils.progress import counting
from nemo_mm.utils.workers import Prefetcher, usable_cpus

log = logging.getLogger(__name__)
Pack = list[NDArray[Any]]


class Packed(NamedTuple):
    prefix: Path
    samples: int
    packs: int
    tokens: int


def pack_dataset(
    model: ModelConfig, processor: Processor, folder: Path, algorithm: str, seed: int
) -> Packed:
    data, tower = model.data, processor.spec.tower
    if (
        tower is None
        or data.packed_sequence
        or tower.aspect == "keep"
        or data.concat_sampling_probabilities
    ):
        raise ConfigError(
            "Stored packs hold each sample once, with images of one size. They need a vision "
            "encoder, and rule out model.data.packed_sequence, concat_sampling_probabilities and "
            "image_aspect_ratio=keep."
        )
    stored.image_side(processor)
    run_data = open_run_data(model, processor)
    corpus, items = run_data.corpus, np.concatenate(run_data.training)
    lengths = corpus.lengths[items].tolist()
    bins = algorithms.pack(
        algorithm, lengths, model.encoder_seq_length, seed, data.preprocessing_batch_size
    )
    prefix, sizes = folder / "packed_seq_dataset", list[tuple[int, int]]()
    workers = min(data.preprocessing_num_workers or usable_cpus(), len(bins) // 16)
    with Prefetcher(
        partial(_load, corpus, tower), (items[members].tolist() for members in bins), workers
    ) as loaded:
        stored.write_packs(prefix, _valid_packs(loaded, corpus, data, sizes), processor)
    return Packed(
        prefix, sum(size[0] for size in sizes), len(sizes), sum(size[1] for size in sizes)
    )


def _valid_packs(
    loaded: Iterator[tuple[Pack, list[Problem]]],
    corpus: Corpus,
    data: DataConfig,
    sizes: list[tuple[int, int]],
) -> Iterator[Pack]:
    """Yield the non-empty packs, and append each one's counts of samples and tokens to `sizes`."""
    problems = corpus.problems()
    with counting("Packing", "packs") as advance:
        for pack, broken in loaded:
            if broken:
                log.warning("%s", list_problems(broken))
                problems += broken
                count_skipped(problems, len(corpus), data)
            if len(pack[1]):
                sizes.append((len(pack[0]) - 1, len(pack[1])))
                yield pack
            advance(1)
    if not sizes:
        raise DataError("No sample is left to pack. See `nemo-mm data check`.")


def _load(corpus: Corpus, tower: VisionSpec, items: list[int]) -> tuple[Pack, list[Problem]]:
    tokens, labels, pixels = (list[NDArray[Any]]([np.empty(0)]) for _ in range(3))
    broken = []
    for item in items:
        part, local = corpus.locate(item)
        (sample,) = part.samples(local)
        if sample.answer_starts or any(media_item.kind != "image" for media_item in sample.media):
            cause = (
                "stored packs have no place for pairs, videos or audio; train from the file itself"
            )
            raise DataError(str(corpus.problem(item, cause)))
        try:
            images = [np.asarray(part.library.load(media_item)) for media_item in sample.media]
            pixels.append(_normalised(images, tower))
        except DataError as error:
            broken.append(corpus.problem(item, str(error)))
            continue
        tokens.append(sample.tokens[:-1])
        labels.append(shifted_labels(sample))
    bounds = np.cumsum([len(part) for part in tokens])
    return [
        bounds,
        *(np.concatenate(parts, dtype=np.float32) for parts in (tokens, labels, pixels)),
    ], broken


def shifted_labels(sample: Sample) -> NDArray[Any]:
    """Return the labels as NeVA has them: each is the next token, or -1."""
    return np.where(sample.labels[1:] == IGNORE_INDEX, -1, sample.labels[1:])


def _normalised(images: list[NDArray[Any]], tower: VisionSpec) -> NDArray[np.float32]:
    if not images:
        return np.zeros(3 * tower.image_size**2, np.float32)
    mean, std = np.array([tower.mean, tower.std], np.float32)
    values = (np.concatenate(images).astype(np.float32) / 255 - mean) / std
    return values.transpose(0, 3, 1, 2).ravel()
