"""The command `nemo-mm evaluate`."""

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_mm.cli import model_options
from nemo_mm.cli.arguments import add_command
from nemo_mm.utils.console import quoted, show

if TYPE_CHECKING:
    from nemo_mm.evaluation.report import Report

log = logging.getLogger(__name__)
_EXAMPLES = 3
_EXAMPLE_WIDTH = 80


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "evaluate", evaluate, "RUN [--data FILE] [options]")
    model_options.add_model(parser)
    parser.add_argument("--data", metavar="FILE", help="default: the run's validation data")
    parser.add_argument(
        "--media-folder", metavar="FOLDER", help="default: the run's model.data.image_folder"
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="relaxed_match, multiple_choice, vqa_accuracy, anls, rouge_l, box_iou, json_match or "
        "file.py:function; may be repeated; default: the run's own. Exact match is always given",
    )
    parser.add_argument(
        "--base", action="store_true", help="also evaluate the model that the run started from"
    )
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="write a page with the answers, the worst first"
    )
    parser.add_argument(
        "--shuffle-media", action="store_true", help="give each record another's images"
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    model_options.add_batches(parser)
    model_options.add_sampling(parser)


def evaluate(options: argparse.Namespace, overrides: list[str]) -> None:
    """Score a model's answers on a dataset, alone or beside its base model."""
    from nemo_mm.evaluation import report as reports
    from nemo_mm.evaluation.page import render_page
    from nemo_mm.inference.trained_model import on_all_ranks
    from nemo_mm.utils.files import write_output

    model_options.sampling_of(options)
    model_options.check_writable(options.output, options.html)
    if options.media_folder:
        overrides = [
            *overrides,
            f"model.data.image_folder={json.dumps(options.media_folder, ensure_ascii=False)}",
        ]
    with on_all_ranks(options.model, overrides, options.checkpoint) as model:
        report = reports.evaluate(
            model.require(scores=False),
            data_path=options.data,
            metric_names=[name for given in options.metric for name in given.split(",")],
            sampling=model_options.sampling_of(options, model.config.model),
            batch_size=options.batch_size,
            shuffle_media=options.shuffle_media,
            with_base=options.base,
        )
    if not model.replicas.is_rank_zero:
        return
    if options.json:
        print(json.dumps(report.summary()))
    else:
        _print_report(report)
    if options.output:
        write_output(options.output, "".join(map(model_options.as_line, report.lines())))
    if options.html:
        write_output(options.html, render_page(report, options.model))
        log.info("The answers are in %s", options.html)


def _print_report(report: "Report") -> None:
    rows = report.table()
    if report.base:
        rows[0][0] = report.title
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for name, *values in rows:
            cells = (value.rjust(width) for value, width in zip(values, widths[1:], strict=True))
            show("   ".join([name.ljust(widths[0]), *cells]))
        return
    for result in [one for one in report.results if one.case.question][:_EXAMPLES]:
        texts = (" ".join(result.case.question.split()), result.answer, result.case.expected)
        question, answer, expected = (quoted(text, _EXAMPLE_WIDTH - 12) for text in texts)
        line = f"{question} -> {answer} (expected {expected})"
        if len(line) > _EXAMPLE_WIDTH:
            line = f"{question}\n  answer    {answer}\n  expected  {expected}"
        show(line)
    figures = (f"{name.replace('exact_match', 'exact match')} {value}" for name, value in rows[1:])
    show(f"{report.title}: {', '.join(figures)}")
