"""The commands `nemo-mm data check`, `show`, `prepare`, `pack` and `draw`."""

import argparse
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_mm.cli.arguments import add_command, positive
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.utils.console import counted

if TYPE_CHECKING:
    from nemo_mm.config import Config
    from nemo_mm.data.processor import Processor

log = logging.getLogger(__name__)
_ALGORITHMS = ("first_fit_shuffle", "first_fit_decreasing", "shuffle_and_pack", "greedy_knapsack")


def add_commands(parent: Any) -> None:
    group = parent.add_parser("data", help="Check, show, prepare or pack a dataset, or draw one.")
    commands = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    parser = add_command(commands, "check", check, "+conf=NAME [--json]")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = add_command(commands, "show", show, "+conf=NAME [options]")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON line per usable record")
    form.add_argument("--html", type=Path, metavar="FILE", help="write a page with thumbnails")
    parser.add_argument(
        "--limit", type=positive, metavar="N", help="default: 5; 100 on a page; all as JSON"
    )
    parser.add_argument(
        "--start", type=int, default=0, metavar="INDEX", help="the first record to show"
    )
    parser.add_argument("--split", choices=("train", "validation"), default="train")
    parser.add_argument("--ids", action="store_true", help="add the token ids and the labels")

    add_command(commands, "prepare", prepare)

    parser = add_command(commands, "pack", pack, "+conf=NAME --output_dir FOLDER [options]")
    parser.add_argument("--output_dir", "--output-dir", type=Path, required=True, metavar="FOLDER")
    parser.add_argument(
        "--packing_algorithm", "--packing-algorithm", choices=_ALGORITHMS, default=_ALGORITHMS[0]
    )
    parser.add_argument(
        "--max_seq_length",
        "--max-seq-length",
        type=positive,
        metavar="N",
        help="default: model.encoder_seq_length",
    )
    parser.add_argument("--seed", type=int, default=0)

    parser = add_command(commands, "draw", draw)
    parser.usage = "%(prog)s FOLDER"
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="a new or empty folder")


def _load(overrides: list[str]) -> tuple["Config", "Processor", bool]:
    """Return the settings and the processor as training has them, and whether it takes pairs."""
    from nemo_mm.checkpoint.resolve import resolve_model
    from nemo_mm.config import load_config
    from nemo_mm.data.blends import with_flat_blends
    from nemo_mm.models.processing import build_processor
    from nemo_mm.objectives.base import make_objective

    config = load_config(overrides)
    spec = resolve_model(config.model)
    objective = make_objective(config.model)
    config = with_flat_blends(replace(config, model=objective.check(config.model, spec)))
    return config, build_processor(config.model, spec), objective.sample_format == "pair"


def check(options: argparse.Namespace, overrides: list[str]) -> int:
    """List every bad record, and measure lengths and packing. Needs no weights.

    The exit status is 1 if training would stop because of the data.
    """
    from nemo_mm.cli.data_display import print_report
    from nemo_mm.data.inspection.check import check_data
    from nemo_mm.engine.parallel_dims import ParallelDims
    from nemo_mm.models.flops import FlopsModel, batch_limits
    from nemo_mm.objectives.base import make_objective
    from nemo_mm.training.rollout_checks import check_columns, check_rollouts
    from nemo_mm.training.streaming import as_training_would

    config, processor, takes_pairs = _load(overrides)
    model = as_training_would(config, processor).model
    objective = make_objective(model)
    if objective.rollout:
        check_rollouts(model, objective.rollout, f"model.{objective.options_key}")
    flops = FlopsModel.of(processor.spec, model, processor.vocabulary(model).size)
    limits = batch_limits(model, ParallelDims.as_configured(config), flops)
    report = check_data(model, processor, limits, takes_pairs)
    if objective.rollout and not report["would_stop"]:
        try:
            check_columns(model, objective.rollout, report["reward_columns"])
        except DataError as error:
            report["would_stop"] = str(error)
    if options.json:
        print(json.dumps(report))
    else:
        print_report(report)
    return int(bool(report["would_stop"]))


def show(options: argparse.Namespace, overrides: list[str]) -> None:
    """Print samples, with their trained tokens marked."""
    from nemo_mm.data.inspection.show import Shown, read_for_showing
    from nemo_mm.data.read_stats import ReadStats
    from nemo_mm.data.verdict import log_notes

    if options.ids and options.html:
        raise ConfigError("A page shows no token ids. Leave out --html or --ids.")
    config, processor, takes_pairs = _load(overrides)
    stats = ReadStats()
    items = read_for_showing(
        config.model.data, processor, options.split, options.start, takes_pairs, stats
    )
    limit = options.limit or (None if options.json else 100 if options.html else 5)
    if options.html:
        _write_page(_up_to(items, limit, Shown), options.html)
    else:
        _print(_up_to(items, limit, Shown), options.json, options.ids)
    log_notes(stats.warnings, stats.unread)


def _write_page(items: Iterable[Any], path: Path) -> None:
    from nemo_mm.data.inspection.page import render_page
    from nemo_mm.data.inspection.show import NothingUsableError
    from nemo_mm.utils.files import write_output

    refusals = []

    def until_refused() -> Iterator[Any]:  # a page of nothing but problems is worth having too
        try:
            yield from items
        except NothingUsableError as error:
            refusals.append(error)

    write_output(path, render_page(until_refused()))
    log.info("Wrote %s", path)
    if refusals:
        raise refusals[0]


def _print(items: Iterable[Any], as_json: bool, with_ids: bool) -> None:
    from nemo_mm.cli.data_display import print_sample
    from nemo_mm.data.inspection.show import Shown

    for item in items:
        if not isinstance(item, Shown):
            log.warning("Passing over %s", item)
        elif as_json:
            print(json.dumps(item.as_json(with_ids)))
        else:
            print_sample(item, with_ids)


def _up_to(items: Iterable[Any], limit: int | None, kind: type) -> Iterator[Any]:
    """Yield items until `limit` of them were instances of `kind`."""
    seen = 0
    for item in items:
        yield item
        seen += isinstance(item, kind)
        if seen == limit:
            return


def prepare(options: argparse.Namespace, overrides: list[str]) -> None:
    """Download the models and build the index, so that training needs no network."""
    from nemo_mm.checkpoint.weights import WeightLoader
    from nemo_mm.utils.files import cache_folder

    config, processor, takes_pairs = _load(overrides)
    indexed = _index(config, processor, takes_pairs)
    WeightLoader(processor.spec, config.model, cache_folder(config.model.data.cache_dir)).identity()
    for name in dict.fromkeys(weights.source.name for weights in processor.spec.origins):
        log.info("The weights of %s are at hand.", name)
    log.info("The index of %s is in %s", indexed, cache_folder(config.model.data.cache_dir))


def _index(config: "Config", processor: "Processor", takes_pairs: bool) -> str:
    """Index what a new run needs for its first step, and say what that is."""
    from nemo_mm.data.dataset import open_run_data
    from nemo_mm.data.streaming.lists import CannotStreamError
    from nemo_mm.objectives.base import make_objective
    from nemo_mm.training.streaming import open_streamed, without_streaming

    if config.model.data.streaming:
        try:
            data, _ = open_streamed(config, processor, make_objective(config.model))
            return f"the stream's first {counted(len(data.corpus), 'sample')}"
        except CannotStreamError as cause:
            config = without_streaming(config, cause)
    return counted(len(open_run_data(config.model, processor, takes_pairs).corpus), "sample")


def pack(options: argparse.Namespace, overrides: list[str]) -> None:
    """Write the training data as NeVA's packed IndexedDataset."""
    from nemo_mm.data.write_packs import pack_dataset

    length = (
        [f"model.encoder_seq_length={options.max_seq_length}"] if options.max_seq_length else []
    )
    config, processor, _ = _load([*overrides, *length])
    packed = pack_dataset(
        config.model, processor, options.output_dir, options.packing_algorithm, abs(options.seed)
    )
    fill = packed.tokens / (packed.packs * config.model.encoder_seq_length)
    log.info(
        "Wrote %s in %s, %.1f%% full.",
        counted(packed.samples, "sample"),
        counted(packed.packs, "pack"),
        100 * fill,
    )
    log.info("Train with model.data.packed_sequence=true model.data.data_path=%s", packed.prefix)


def draw(options: argparse.Namespace, overrides: list[str]) -> None:
    """Draw the tutorial's receipts: images, and CSV files to train, validate and test on."""
    from nemo_mm.data.receipts import SPLITS, write_receipts

    if overrides:
        raise ConfigError(f"`data draw` takes only a folder. Remove {overrides[0]}.")
    write_receipts(options.folder)
    for split, count in SPLITS.items():
        print(f"{options.folder / split}.csv: {count} receipts")
