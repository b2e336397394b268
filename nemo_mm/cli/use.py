"""`nemo-mm generate` and `nemo-mm evaluate`."""

import argparse
import json
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_mm.cli.arguments import add_command, positive

if TYPE_CHECKING:
    from nemo_mm.inference.generation import Sampling


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "generate", generate, "RUN --image FILE --prompt TEXT [options]")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="the question; media go first unless it has placeholders")
    source.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="JSON Lines with `prompt` and `image` or `video`",
    )
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="may be repeated"
    )
    parser.add_argument(
        "--video", action="append", default=[], metavar="FILE", help="may be repeated"
    )
    parser.add_argument("--system", default="", help="the system text")
    parser.add_argument(
        "--media-folder", metavar="FOLDER", help="or a tar; default: here, or beside --prompts"
    )
    parser.add_argument(
        "--insert-media-token", choices=("left", "right"), default="left", help="where media go"
    )
    _add_shared_options(parser)

    parser = add_command(commands, "evaluate", evaluate, "RUN [--data FILE] [options]")
    parser.add_argument("--data", metavar="FILE", help="default: the run's validation data")
    parser.add_argument(
        "--shuffle-media", action="store_true", help="give each record another's pictures"
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    _add_shared_options(parser)


def _add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run's folder, or one of its checkpoints")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="write each answer here, as JSON Lines"
    )
    parser.add_argument("--batch-size", type=positive, default=16, metavar="N")
    group = parser.add_argument_group("sampling")
    group.add_argument("--max-new-tokens", type=positive, default=256, metavar="N")
    group.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    group.add_argument("--top-k", type=int, default=0, metavar="K")
    group.add_argument("--top-p", type=float, default=1.0, metavar="P")
    group.add_argument("--repetition-penalty", type=float, default=1.0, metavar="FACTOR")
    group.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="may be repeated"
    )
    group.add_argument("--seed", type=int, default=0)


def _sampling(options: argparse.Namespace) -> "Sampling":
    from nemo_mm.inference.generation import Sampling

    return Sampling(**{field.name: getattr(options, field.name) for field in fields(Sampling)})


def generate(options: argparse.Namespace, overrides: list[str]) -> None:
    """Answer a question, or a file of questions, with a trained model."""
    from nemo_mm.inference.answering import Answerer
    from nemo_mm.inference.prompts import ask, read_prompts
    from nemo_mm.inference.trained_model import TrainedModel

    sampling, side = _sampling(options), options.insert_media_token
    if options.prompts:
        questions = list(read_prompts(options.prompts, side))
    else:
        conversation = ask(options.prompt, options.image, options.video, options.system, side)
        questions = [("--prompt", {"prompt": options.prompt}, conversation)]
    home = options.media_folder or (options.prompts.parent if options.prompts else ".")
    streams = not options.prompts and not options.output
    with TrainedModel(options.folder, overrides) as model:
        answerer = Answerer(model, home, sampling, options.batch_size)
        answers = answerer.answer(questions, lambda text: print(text * streams, end="", flush=True))
        if streams:
            list(answers)
            print()
        else:
            _write_lines(answers, options.output)


def evaluate(options: argparse.Namespace, overrides: list[str]) -> None:
    """Measure a trained model's loss and exact match on a dataset."""
    from nemo_mm.inference import evaluation
    from nemo_mm.inference.trained_model import TrainedModel

    sampling = _sampling(options)
    with TrainedModel(options.folder, overrides) as model:
        results = evaluation.evaluate(
            model, options.data, sampling, options.batch_size, options.shuffle_media
        )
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
    from nemo_mm.files import write_output

    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    if path:
        write_output(path, "".join(lines))
        return
    for line in lines:
        print(line, end="", flush=True)
