"""The commands that use a trained model: `generate`, `score`, `export` and `verify`."""

import argparse
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_mm.cli import model_options
from nemo_mm.cli.arguments import add_command
from nemo_mm.errors import DataError
from nemo_mm.utils.console import counted, show

if TYPE_CHECKING:
    from nemo_mm.inference.answering import Answerer
    from nemo_mm.inference.prompts import Question
    from nemo_mm.inference.trained_model import TrainedModel

log = logging.getLogger(__name__)
_FIELDS = ("prompt", "image", "video", "audio", "system", "duration", "response")
_MOST_WARNINGS = 20


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "generate", generate, "RUN --image FILE --prompt TEXT [options]")
    _add_questions(parser)
    parser.add_argument(
        "--duration", type=float, metavar="SECONDS", help="for LITA; default: the clip's"
    )
    model_options.add_sampling(parser)

    parser = add_command(
        commands, "score", score, "RUN --prompt TEXT (--response TEXT | --video FILE) [options]"
    )
    _add_questions(parser)
    parser.add_argument("--response", help="the answer to score")

    parser = add_command(commands, "export", export, "RUN FOLDER [options]")
    model_options.add_model(parser)
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--adapter", action="store_true", help="write LoRA in PEFT's format, not merged"
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="default: the run's precision, and for unchanged weights their own",
    )

    parser = add_command(commands, "verify", verify, "MODEL [--image FILE]")
    parser.add_argument("model", metavar="MODEL", help="a model's name or folder, or an export")
    parser.add_argument(
        "--image", type=Path, action="append", default=[], metavar="FILE", help="try it too"
    )


def _add_questions(parser: argparse.ArgumentParser) -> None:
    model_options.add_model(parser)
    model_options.add_batches(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="the question; media go first unless it has placeholders")
    source.add_argument(
        "--prompts", metavar="FILE", help="records with these options as fields, or as in training"
    )
    for kind in ("image", "video", "audio"):
        parser.add_argument(f"--{kind}", action="append", metavar="FILE", help="may be repeated")
    parser.add_argument("--system", help="the system text")
    parser.add_argument(
        "--media-folder", metavar="FOLDER", help="or a tar; default: here, or beside --prompts"
    )
    parser.add_argument(
        "--insert-media-token", choices=("left", "right"), default="left", help="where media go"
    )


@contextmanager
def _asking(
    options: argparse.Namespace, overrides: list[str], scores: bool
) -> Iterator[tuple["TrainedModel", "Answerer", Iterable["Question"]]]:
    from nemo_mm.config import load_config
    from nemo_mm.inference.answering import Answerer
    from nemo_mm.inference.prompts import Question
    from nemo_mm.inference.question_files import open_questions, read_questions
    from nemo_mm.inference.trained_model import on_all_ranks

    model_options.check_writable(options.output)
    given = {name: value for name in _FIELDS if (value := getattr(options, name, None)) is not None}
    if options.prompts and given:
        log.warning("--%s has no effect with --prompts. Put it in the records.", next(iter(given)))
    folder, side = options.media_folder, options.insert_media_token
    with on_all_ranks(options.model, overrides, options.checkpoint) as model:
        model.require(scores)
        questions: Iterable[Question] = [Question("--prompt", given)]
        if options.prompts:
            with model.replicas.failing_together():
                data = load_config(overrides).model.data
                readers = open_questions(options.prompts, model.processor, data, folder)
            questions = read_questions(readers, side, as_given=scores)
        yield model, Answerer(model, folder or ".", options.batch_size, side), questions


def generate(options: argparse.Namespace, overrides: list[str]) -> None:
    """Answer a question, or a file of questions, with a trained model.

    A bad record of a file gets an `error` in the place of an answer, and the exit status is 1.
    """
    from nemo_mm.data.media.store import NOT_FOUND

    model_options.sampling_of(options)
    faults: list[str] = []

    def note(fault: str) -> None:
        faults.append(fault)
        if len(faults) <= _MOST_WARNINGS:
            log.warning("%s", fault)

    with _asking(options, overrides, scores=False) as (model, answerer, questions):
        sampling = model_options.sampling_of(options, model.config.model)
        if options.prompts or options.output or not model.replicas.is_rank_zero:
            on_fault = note if options.prompts else None
            count = _report(answerer.answer(questions, sampling, on_fault=on_fault), model, options)
        else:
            list(answerer.answer(questions, sampling, lambda text: print(text, end="", flush=True)))
            print()
    if options.prompts and not count:
        log.warning("%s holds no record.", options.prompts)
    if faults:
        others = ", and the answers to all the others" if len(faults) < count else ""
        is_missing = any(NOT_FOUND in fault for fault in faults) and not options.media_folder
        advice = " If the media lie in another folder, give --media-folder." if is_missing else ""
        raise DataError(
            f"{len(faults):,} of {counted(count, 'record')} could not be answered. The output "
            f"gives the `error` of each{others}.{advice}"
        )


def score(options: argparse.Namespace, overrides: list[str]) -> None:
    """Score an answer or a video, or a file of them, with a reward model."""
    with _asking(options, overrides, scores=True) as (model, answerer, questions):
        _report(answerer.score(list(questions)), model, options)


def _report(
    records: Iterator[dict[str, Any]], model: "TrainedModel", options: argparse.Namespace
) -> int:
    """Let rank 0 write the records as they come, and return their number."""
    from nemo_mm.utils.files import write_output
    from nemo_mm.utils.progress import counting

    if not model.replicas.is_rank_zero:
        return sum(1 for _ in records)
    output, source, count = options.output, Path(options.prompts or ""), 0
    if output and output.exists() and source.is_file() and output.samefile(source):
        lines = list(map(model_options.as_line, records))  # the questions must outlast a failure
        write_output(output, "".join(lines))
        return len(lines)
    with (
        model_options.writing_lines(output) as write,
        counting("Answering", "records", is_shown=bool(output)) as advance,
    ):
        for record in records:
            write(record)
            advance(1)
            count += 1
    return count


def export(options: argparse.Namespace, overrides: list[str]) -> None:
    """Write a model as safetensors, for transformers where it has a class. Needs one CPU."""
    from nemo_mm.checkpoint.export import export_model
    from nemo_mm.checkpoint.saved_model import SavedModel

    show(
        export_model(
            SavedModel.open(options.model, overrides, options.checkpoint),
            options.folder,
            options.adapter,
            options.dtype,
        )
    )


def verify(options: argparse.Namespace, overrides: list[str]) -> int:
    """Check that a model gives the token ids, pixels and logits here that transformers gives."""
    from nemo_mm.inference import verification

    failed = []
    for check in verification.verify(options.model, options.image, overrides):
        mark = "ok" if check.passed else "DIFFERS"
        show(f"{mark:<8}{check.sample + ':':<12} {check.subject:<7}{check.finding}")
        failed += [] if check.passed else [check.subject]
    if not failed:
        show(f"Passed: {options.model} computes here what it does in transformers.")
        return 0
    show(
        f"Failed: the {' and '.join(dict.fromkeys(failed))} of {options.model} differ from "
        "transformers'. Remove any setting that changes them, or try model.route=transformers."
    )
    return 1
