"""The commands that use a trained model: `generate`, `evaluate`, `score`, `export` and `verify`."""

import argparse
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_mm.cli.arguments import add_command, positive

if TYPE_CHECKING:
    from nemo_mm.inference.answering import Answerer
    from nemo_mm.inference.generation import Sampling
    from nemo_mm.inference.prompts import Question

_MODELS = "a run's folder, a checkpoint, an export, or any model that a run can start from"
_FIELDS = ("prompt", "image", "video", "audio", "system", "duration", "response")


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "generate", generate, "RUN --image FILE --prompt TEXT [options]")
    _add_questions(parser)
    parser.add_argument(
        "--duration", type=float, metavar="SECONDS", help="for LITA; default: the clip's"
    )
    _add_sampling(parser)

    parser = add_command(commands, "evaluate", evaluate, "RUN [--data FILE] [options]")
    _add_model(parser)
    parser.add_argument("--data", metavar="FILE", help="default: the run's validation data")
    parser.add_argument(
        "--shuffle-media", action="store_true", help="give each record another's images"
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    _add_sampling(parser)

    parser = add_command(
        commands, "score", score, "RUN --prompt TEXT (--response TEXT | --video FILE) [options]"
    )
    _add_questions(parser)
    parser.add_argument("--response", help="the answer to score")

    parser = add_command(commands, "export", export, "RUN FOLDER [options]")
    parser.add_argument("model", metavar="RUN", help=_MODELS)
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


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN", help=_MODELS)
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="write each result here, as JSON Lines"
    )
    parser.add_argument("--batch-size", type=positive, default=16, metavar="N")


def _add_questions(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="the question; media go first unless it has placeholders")
    source.add_argument(
        "--prompts", type=Path, metavar="FILE", help="records with these options as their fields"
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


def _add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help="default: 256, or the limit in a GRPO run",
    )
    group.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    group.add_argument("--top-k", type=int, default=0, metavar="K")
    group.add_argument("--top-p", type=float, default=1.0, metavar="P")
    group.add_argument("--repetition-penalty", type=float, default=1.0, metavar="FACTOR")
    group.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="may be repeated"
    )
    group.add_argument("--seed", type=int, default=0)


def _sampling(options: argparse.Namespace, learnt_limit: int = 0) -> "Sampling":
    """A model that has trained on its own completions knows nothing beyond their limit."""
    from nemo_mm.inference.generation import Sampling

    given = {field.name: getattr(options, field.name) for field in fields(Sampling)}
    given["max_new_tokens"] = options.max_new_tokens or learnt_limit or Sampling.max_new_tokens
    return Sampling(**given)


@contextmanager
def _asking(
    options: argparse.Namespace, overrides: list[str], scores: bool
) -> Iterator[tuple["Answerer", list["Question"], bool]]:
    """Yield an `Answerer`, the questions, and whether this rank is the one that reports."""
    from nemo_mm.inference.answering import Answerer
    from nemo_mm.inference.prompts import Question, read_questions
    from nemo_mm.inference.trained_model import on_all_ranks

    given = {name: value for name in _FIELDS if (value := getattr(options, name, None)) is not None}
    questions = (
        list(read_questions(options.prompts)) if options.prompts else [Question("--prompt", given)]
    )
    media_folder = options.media_folder or (options.prompts.parent if options.prompts else ".")
    with on_all_ranks(options.model, overrides) as model:
        model.require(scores)
        answerer = Answerer(model, media_folder, options.batch_size, options.insert_media_token)
        yield answerer, questions, model.replicas.is_rank_zero


def generate(options: argparse.Namespace, overrides: list[str]) -> None:
    """Answer a question, or a file of questions, with a trained model."""
    _sampling(options)  # a mistake shows before the model loads
    with _asking(options, overrides, scores=False) as (answerer, questions, reports):
        sampling = _sampling(options, answerer.settings.completion_room)
        if not reports:
            list(answerer.answer(questions, sampling))
        elif options.prompts or options.output:
            _write_lines(answerer.answer(questions, sampling), options.output)
        else:
            list(answerer.answer(questions, sampling, lambda text: print(text, end="", flush=True)))
            print()


def score(options: argparse.Namespace, overrides: list[str]) -> None:
    """Score an answer or a video, or a file of them, with a reward model."""
    with _asking(options, overrides, scores=True) as (answerer, questions, reports):
        if reports:
            _write_lines(answerer.score(questions), options.output)
        else:
            list(answerer.score(questions))


def export(options: argparse.Namespace, overrides: list[str]) -> None:
    """Write a model as safetensors, for transformers where it has a class. Needs one CPU."""
    from nemo_mm.checkpoint.export import export_model
    from nemo_mm.checkpoint.saved_model import SavedModel

    print(
        export_model(
            SavedModel.open(options.model, overrides),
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
        print(f"{mark:<8}{check.sample + ':':<12} {check.subject:<7}{check.finding}", flush=True)
        failed += [] if check.passed else [check.subject]
    if not failed:
        print(f"Passed: {options.model} computes here what it does in transformers.")
        return 0
    print(
        f"Failed: the {' and '.join(dict.fromkeys(failed))} of {options.model} differ from "
        "transformers'. Remove any setting that changes them, or try model.route=transformers."
    )
    return 1


def evaluate(options: argparse.Namespace, overrides: list[str]) -> None:
    """Measure a trained model's loss and exact match on a dataset."""
    from nemo_mm.inference import evaluation
    from nemo_mm.inference.trained_model import on_all_ranks

    _sampling(options)  # a mistake shows before the model loads
    with on_all_ranks(options.model, overrides) as model:
        model.require(scores=False)
        sampling = _sampling(options, model.config.model.completion_room)
        results = evaluation.evaluate(
            model, options.data, sampling, options.batch_size, options.shuffle_media
        )
    if not model.replicas.is_rank_zero:
        return
    if options.output:
        _write_lines(map(asdict, results), options.output)
    summary = evaluation.summarise(results)
    if options.json:
        print(json.dumps(summary))
        return
    for result in results[:3]:
        question = " ".join(result.question.split())
        print(f"{question!r:.70} -> {result.answer!r:.70} (expected {result.expected!r:.70})")
    shuffled = " with shuffled media" if options.shuffle_media else ""
    print(
        f"{summary['records']} records{shuffled}: exact match {summary['exact_match']:.1%}, loss "
        f"{summary['loss']:.4f}"
    )


def _write_lines(records: Iterable[dict[str, Any]], path: Path | None) -> None:
    from nemo_mm.utils.files import write_output

    lines = (
        json.dumps(record, ensure_ascii=False, default=lambda value: "(embedded)") + "\n"
        for record in records
    )
    if path:
        write_output(path, "".join(lines))
        return
    for line in lines:
        print(line, end="", flush=True)
