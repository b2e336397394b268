"""Find every bad record, decoding all media, and measure what training would see."""

import re
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.batches.micro_batch import ALIGNMENT
from nemo_mm.data.batches.plan import BatchLimits, plan_step
from nemo_mm.data.conversation import PLACEHOLDERS
from nemo_mm.data.dataset import Corpus, judge, named_datasets, notes_on_balance, open_corpus
from nemo_mm.data.formats.rated_answers import RATINGS
from nemo_mm.data.media.store import label
from nemo_mm.data.order import SampleOrder
from nemo_mm.data.processor import Processor
from nemo_mm.data.records import Problem, Readers
from nemo_mm.data.sample import Ids
from nemo_mm.data.streaming.survey import survey
from nemo_mm.data.verdict import notes_on, unread_fields
from nemo_mm.errors import DataError, UserError
from nemo_mm.utils.progress import counting
from nemo_mm.utils.workers import Prefetcher, reading, usable_cpus

_ITEMS_PER_TASK = 256
_PLANNED_STEPS = 200
_BARS = 10


def check_data(
    model: ModelConfig, processor: Processor, limits: BatchLimits, takes_pairs: bool | None = None
) -> dict[str, Any]:
    """Return the report of `data check --json`."""
    workers = model.data.preprocessing_num_workers or usable_cpus()
    if model.data.streaming:
        readers = Readers(model.data, processor, bool(takes_pairs))
        corpus, broken = survey(readers, partial(_find_broken, workers=workers))
    else:
        corpus = open_corpus(model.data, processor, bool(takes_pairs))
        broken = _find_broken(corpus, workers)
    problems = corpus.problems() + [corpus.problem(item, why) for item, why in broken.items()]
    problems.sort(key=lambda problem: (problem.file, problem.index))
    usable = np.setdiff1d(np.arange(len(corpus)), list(broken))
    per_dataset = np.bincount(corpus.dataset_of(usable), minlength=len(corpus.names))
    contents, unread = corpus.counts("contents"), corpus.counts("unread")
    report = {
        "total": sum(part.metadata["total"] for part in corpus.parts),
        "usable": len(usable),
        "problems": [problem._asdict() for problem in problems],
        "would_stop": _verdict(corpus, problems, model, takes_pairs)
        or (None if len(usable) else "No record is usable."),
        "datasets": dict(zip(corpus.names, per_dataset.tolist(), strict=True)),
        "validation_datasets": [
            name for name, (_, split) in named_datasets(model.data).items() if split != "train"
        ],
        "formats": dict(corpus.counts("formats")),
        "repairs": dict(corpus.counts("repairs")),
        "media": {kind: contents[kind] for kind in PLACEHOLDERS},
        "answers": {kind: contents[kind] for kind in ("trained", "untrained")}
        | {kind: contents[kind] for kind in RATINGS if model.rates_answers},
        "reward_columns": dict(corpus.counts("reward_columns")),
        "unread": [
            field._asdict() | {"records": count} for field, count in unread_fields(unread).items()
        ],
        "warnings": notes_on(corpus.counts("warnings"), unread) + notes_on_balance(corpus, model),
        "template": processor.template.name,
    }
    if not len(usable):
        return report
    planned = measure_packing(corpus, usable, model, limits, _PLANNED_STEPS)
    return report | _measure_samples(corpus, usable, model.data.packed_sequence) | planned


def _verdict(
    corpus: Corpus, problems: list[Problem], model: ModelConfig, takes_pairs: bool | None
) -> str | None:
    """Return why training would stop, with the way out, or None if it would not."""
    try:
        judge(corpus, problems, model, takes_pairs)
    except UserError as error:
        # The report has listed the records, which take the lines between the first and the last.
        first, *rest = re.sub(r" (See )?`nemo-mm data check`.*", "", str(error)).splitlines()
        return f"{first.removesuffix(':')}. {rest[-1]}" if rest else first
    return None


def _find_broken(corpus: Corpus, workers: int) -> dict[int, str]:
    items = np.flatnonzero(corpus.frames)
    tasks = [
        items[start : start + _ITEMS_PER_TASK].tolist()
        for start in range(0, len(items), _ITEMS_PER_TASK)
    ]
    broken: dict[int, str] = {}
    with (
        Prefetcher(partial(_decode, corpus), tasks, workers if tasks[1:] else 0) as work,
        counting("Decoding media", "samples") as advance,
    ):
        for task, broken_in_task in zip(tasks, work, strict=True):
            broken |= broken_in_task
            advance(len(task))
    return broken


def _decode(corpus: Corpus, items: list[int]) -> dict[int, str]:
    broken, intact = {}, set()
    for item in items:
        part, local = corpus.locate(item)
        try:
            for media_item in (
                media_item for sample in part.samples(local) for media_item in sample.media
            ):
                key = (part, media_item) if isinstance(media_item.source, str) else object()
                if key not in intact:
                    with reading(str(corpus.problem(item, label(media_item.source)))):
                        part.library.load(media_item)
                    intact.add(key)
        except DataError as error:
            broken[item] = str(error)
    return broken


def _measure_samples(corpus: Corpus, usable: Ids, are_packs: bool) -> dict[str, Any]:
    lengths = corpus.lengths[usable]
    if not are_packs:  # the last token of each answer counts, though it is only predicted
        lengths = lengths + 1 + corpus.column("is_pair")[usable]
    shortest, median, high, longest = np.percentile(lengths, [0, 50, 95, 100]).astype(int).tolist()
    width = -(-(longest - shortest + 1) // _BARS)
    counts = Counter(((lengths - shortest) // width).tolist())
    bars = [
        {"from": shortest + at * width, "to": shortest + (at + 1) * width - 1, "count": counts[at]}
        for at in range(max(counts) + 1)
    ]
    computed = corpus.lengths[usable].sum(dtype=np.int64)
    trained = corpus.column("targets")[usable].sum(dtype=np.int64) / computed
    return {
        "lengths": {
            "min": shortest,
            "median": median,
            "p95": high,
            "max": longest,
            "histogram": bars,
        },
        "cut_share": float(corpus.column("was_cut")[usable].mean()),
        "trained_share": None if are_packs else float(trained),
    }


def measure_packing(
    corpus: Corpus, items: Ids, model: ModelConfig, limits: BatchLimits, most_steps: int
) -> dict[str, float]:
    """Plan the first steps, as training would."""
    order = SampleOrder([items], None, model.seed, shuffle=True)
    size = model.global_batch_size
    real = computed = 0
    busiest = mean = 0.0
    for step in range(min(-(-len(items) // size), most_steps)):
        taken = order.take(step * size, size)
        lengths, frames = corpus.lengths[taken], corpus.frames[taken]
        plan = plan_step(lengths, frames, limits)
        sizes = [int(lengths[batch].sum()) for rank in plan for batch in rank]
        real += sum(sizes)
        computed += sum(-(-max(size, 1) // ALIGNMENT) * ALIGNMENT for size in sizes)
        costs = [
            sum(limits.cost(int(lengths[at]), int(frames[at])) for batch in rank for at in batch)
            for rank in plan
        ]
        busiest, mean = busiest + max(costs), mean + sum(costs) / len(costs)
    return {
        "packing_efficiency": real / computed,
        "data_parallel_ranks": limits.ranks,
        "busiest_rank": busiest / mean,
    }
