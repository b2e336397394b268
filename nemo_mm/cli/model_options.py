"""The options that the commands share which load a trained model and let it answer."""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_mm.cli.arguments import positive

if TYPE_CHECKING:
    from nemo_mm.config.model_schema import ModelConfig
    from nemo_mm.inference.generation import Sampling


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="RUN",
        help="a run's folder, a checkpoint, an export, or any model that a run can start from",
    )
    parser.add_argument(
        "--checkpoint",
        type=_checkpoint,
        default="last",
        metavar="best|last|STEP",
        help="which of a run's checkpoints; default: last",
    )


def _checkpoint(text: str) -> str:
    if text not in ("best", "last") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be best, last or a step's number, not {text!r}")
    return text


def add_batches(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="write each result here, as JSON Lines"
    )
    parser.add_argument("--batch-size", type=positive, default=16, metavar="N", help="default: 16")


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help="default: the run's own limit if it has one, else 256",
    )
    group.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    group.add_argument("--top-k", type=int, default=0, metavar="K")
    group.add_argument("--top-p", type=float, default=1.0, metavar="P")
    group.add_argument("--repetition-penalty", type=float, default=1.0, metavar="FACTOR")
    group.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="may be repeated"
    )
    group.add_argument("--seed", type=int, default=0)


def sampling_of(options: argparse.Namespace, settings: "ModelConfig | None" = None) -> "Sampling":
    """Call it without `settings` too, so that a mistake shows before the model loads."""
    from nemo_mm.inference.generation import Sampling

    usual = Sampling.greedy_for(settings) if settings else Sampling()
    given = {field.name: getattr(options, field.name) for field in fields(Sampling)}
    given["max_new_tokens"] = options.max_new_tokens or usual.max_new_tokens
    return Sampling(**given)


def check_writable(*paths: Path | None) -> None:
    """Refuse now a place that would fail only when all the work is done."""
    from nemo_mm.utils.files import writing_output

    for path in filter(None, paths):
        with writing_output(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
                pass


def as_line(record: dict[str, Any]) -> str:
    def spell(value: object) -> str:
        return value.isoformat() if hasattr(value, "isoformat") else "(embedded)"

    return json.dumps(record, ensure_ascii=False, default=spell) + "\n"


@contextmanager
def writing_lines(path: Path | None) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that writes a record at once, so that a stop loses nothing that is done."""
    from nemo_mm.utils.files import writing_output

    if path is None:
        yield lambda record: print(as_line(record), end="", flush=True)
        return

    def write(text: str, mode: str) -> None:
        with writing_output(path), path.open(mode, encoding="utf-8", errors="replace") as file:
            file.write(text)

    # What the file holds stays until there is a first record to take its place.
    modes = chain("w", repeat("a"))
    yield lambda record: write(as_line(record), next(modes))
    write("", next(modes))
