"""Train with nemo_mm and with TRL in turn: the same weights, samples, optimizer and trained tokens.

    python -m benchmarks.against_trl sft --model smol --data mix.json --image-folder images

Only each record's last answer is trained. A ratio is given only if the losses agree.
"""

import argparse
import importlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub.utils import disable_progress_bars

from benchmarks import distillation, generated, grpo, qwen_shapes, traces, workloads
from nemo_mm.checkpoint.export import export_model
from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.config import load_config
from nemo_mm.data.dataset import open_readers
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.records import Usable
from nemo_mm.data.text.render import text_of
from nemo_mm.training.speed import peak_flops
from nemo_mm.utils.console import set_up_logging
from nemo_mm.utils.files import read_metrics

ON_GPU = torch.cuda.is_available()
_RATES = {"sft": 2e-5, "projector": 1e-3, "dpo": 1e-6, "kto": 1e-6, "distill": 1e-6, "grpo": 1e-6}


class Result(NamedTuple):
    losses: list[float]
    seconds: list[float]
    """Of each step, with its share of the reference's pass."""
    peak_gib: float


class Comparison:
    def __init__(self, options: argparse.Namespace, work: str, folder: Path) -> None:
        self._options, self._work, self._folder = options, work, folder
        folder.mkdir()
        self._model, shape = folder.parent / "model", qwen_shapes.SHAPES.get(options.model)
        recipe, sizes, scale = ["+conf=smol"], [(640, 480)], 1.0
        if shape:
            if not self._model.exists():
                _say("Writing the weights that both start from")
                qwen_shapes.write_model(shape, self._model)
            recipe, sizes = [f"model.restore_from_path={self._model}"], shape.photo_sizes()
            scale = shape.width  # the texts shrink as the photos do, and so keep their share
        elif options.model == "smolvlm":
            recipe = [*workloads.SMOLVLM, *workloads.TILES]
        elif options.model != "smol":
            recipe = workloads.model_settings(options.model, folder)
        data = options.data or workloads.write_data(
            folder, options.samples, work in ("dpo", "kto"), sizes, scale
        )
        config = load_config(
            [
                *recipe,
                f"model.data.data_path={data}",
                f"model.data.image_folder={options.image_folder or Path(data).parent}",
            ]
        )
        start = SavedModel.of(config)
        if not self._model.exists():
            _say("Writing the weights that both start from")
            export_model(start, self._model, dtype="bfloat16" if ON_GPU else "float32")
        self._records, self._rows = self._samples(start)
        self._our_settings: dict[str, Any] = {}
        self._their_settings: dict[str, Any] = {}
        self._tiling = workloads.TILES if options.model == "smolvlm" else ()
        if work == "distill":
            self._set_up_distillation()
        self.compared = grpo.COMPARED if work == "grpo" else "loss"
        if work == "grpo":
            self._records = self._rows = distillation.prompts(self._records)
            self._our_settings = grpo.our_settings()
        if work == "kto":
            self._records, self._rows = _rated(self._records), _rated(self._rows)
        self.least_peer_micro_batch = 2 if work == "kto" else 1  # TRL takes partners from it
        self.steps = len(self._rows) // options.batch
        self.metrics: list[dict[str, Any]] = []

    def _set_up_distillation(self) -> None:
        teacher = self._folder / "teacher"
        distillation.write_teacher(self._model, teacher)
        self._records = self._rows = distillation.prompts(self._records)
        self._our_settings = distillation.our_settings(teacher)
        self._their_settings = {"teacher": str(teacher), "options": distillation.OPTIONS}

    def _samples(self, start: SavedModel) -> tuple[list[Any], list[Any]]:
        """In the order of training: as our records, and as TRL's rows of rendered text."""
        data = start.config.model.data
        renderer = start.processor.renderer
        image = start.processor.media.spellings.get("image", "<image>")
        rng = random.Random(0)
        reader = open_readers(data.training_sets()[0], "train", data, start.processor)[0]
        outcomes = (
            outcome
            for index, row in reader.records()
            for outcome in reader.read(index, row, ReadStats())
        )
        usable = [
            outcome.conversation
            for outcome in islice(outcomes, 100_000)
            if isinstance(outcome, Usable)
        ]
        chosen = rng.sample(usable, min(self._options.samples, len(usable)))
        records, rows = [], []
        for conversation in (
            item for _ in range(self._options.epochs) for item in rng.sample(chosen, len(chosen))
        ):
            images = [
                str(Path(str(data.image_folder), name).resolve()) for name in conversation.images
            ]
            asked, answers = (
                [{"role": message.role, "content": message.content} for message in side]
                for side in (conversation.prompt, conversation.response)
            )
            names = ("chosen", "rejected") if len(answers) == 2 else ("completion",)
            prompt, sides = renderer.render_pair(conversation)
            records.append(
                {"prompt": asked, "images": images}
                | {name: [answer] for name, answer in zip(names, answers, strict=True)}
            )
            row = {"prompt": text_of(prompt).replace("<image>", image), "images": images}
            rows.append(row | dict(zip(names, map(text_of, sides), strict=True)))
        return records, rows

    def forget_runs(self) -> None:
        """With their caches, so that every round starts as cold as the first."""
        shutil.rmtree(self._folder / "runs", ignore_errors=True)

    def ours(self, name: str, *more: str) -> Result:
        options, folder = self._options, self._folder / "runs"
        folder.mkdir(exist_ok=True)
        # TRL runs its reference every time, so none of our runs may find an earlier one's scores.
        shutil.rmtree(folder / "cache/reference", ignore_errors=True)
        settings = {
            "restore_from_path": self._model,
            "objective": "sft" if self._work == "projector" else self._work,
            "mm_cfg.llm.freeze": self._work == "projector",
            "global_batch_size": options.batch,
            "micro_batch_tokens": options.micro_batch_tokens,
            "optim.lr": _RATES[self._work],
            "optim.sched.name": "Constant",
            "data.data_path": generated.write_json(folder / "ordered.json", iter(self._records)),
            "data.dataloader_type": "single",
            "data.mask_history": True,
            "data.resize_with": "torch",  # the pixels of the peer's default, torchvision
            "data.cache_dir": folder / "cache",
            **self._our_settings,
        }
        overrides = [f"model.{key}={value}" for key, value in settings.items()]
        overrides += [
            *self._tiling,
            f"trainer.max_steps={self.steps}",
            f"exp_manager.explicit_log_dir={folder / name}",
            "exp_manager.create_checkpoint_callback=false",
        ]
        command = [sys.executable, "-m", "nemo_mm", "train", *overrides, *more, *options.overrides]
        if subprocess.run(command).returncode:
            sys.exit("Our run failed.")
        lines = read_metrics(folder / name / "metrics.jsonl")
        self.metrics = self.metrics or lines
        reference = lines[0].get("reference_seconds", 0) / len(lines)
        return Result(
            [line[self.compared] for line in lines],
            [line["step_seconds"] + reference for line in lines],
            lines[-1]["peak_memory_gib"],
        )

    def profile(self) -> None:
        """Run our side for a trace of its last step, and print where the time went."""
        self.ours("profiled", f"exp_manager.profile_steps=[{self.steps}]")
        (trace,) = (self._folder / "runs/profiled/profile").iterdir()
        traces.print_shares(trace)

    def theirs(self, micro_batch: int, liger: bool) -> Result | None:
        """None if it fails, as for lack of memory. Its own output says why."""
        options = self._options
        job = self._folder / "job.json"
        answer = self._folder / "answer.json"
        described = {
            "work": self._work,
            "lr": _RATES[self._work],
            "batch": options.batch,
            "micro_batch": micro_batch,
            "liger": liger,
            "compared": self.compared,
            **self._their_settings,
        }
        places = {"model": str(self._model), "folder": str(self._folder / "trl")}
        job.write_text(json.dumps(described | places | {"steps": self.steps, "rows": self._rows}))
        command = [sys.executable, Path(__file__).with_name("trl_side.py"), job, answer]
        if subprocess.run(command, stdout=sys.__stderr__).returncode:
            return None
        return Result(**json.loads(answer.read_text()))


def _rated(pairs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep one answer of each pair for KTO, the chosen and the rejected one in turn.

    TRL has other partners and a baseline for each micro-batch. With as many answers of either kind,
    a baseline's effects on the loss cancel, so the losses can still be compared.
    """
    return [
        {name: pair[name] for name in ("prompt", "images")}
        | {"completion": pair["rejected" if at % 2 else "chosen"], "label": at % 2 == 0}
        for at, pair in enumerate(pairs)
    ]


def _say(text: str) -> None:
    print(text, flush=True)


def _say_result(name: str, result: Result, options: argparse.Namespace) -> None:
    """Each run's figure comes at once, so that a time limit loses only what has not run."""
    rate = options.batch / np.mean(result.seconds[options.warm_up :])
    _say(f"{name}: {rate:.3f} samples/s, {result.peak_gib:.2f} GiB")


def _has_liger() -> bool:
    """Liger's kernels are Triton's, and so need a GPU."""
    try:
        return ON_GPU and bool(importlib.import_module("liger_kernel.transformers"))
    except ImportError as error:
        _say(f"TRL runs without Liger's kernels ({error})")
        return False


def matrix_rate() -> float:
    """The usual FLOP/s of a large product, in the precision of the runs."""
    side, device = (8192, "cuda") if ON_GPU else (1024, "cpu")
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16 if ON_GPU else None)
    seconds = []
    for _ in range(50):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / float(np.median(seconds))


def report(
    comparison: Comparison, ours: dict[str, Result], theirs: dict[str, Result], warm_up: int
) -> None:
    """Every row's share of the matrix rate counts the operations of our first run."""
    lines, rate = comparison.metrics[warm_up:], matrix_rate()
    samples, tokens = (sum(line[name] for line in lines) for name in ("samples", "tokens"))
    operations = sum(line["model_flops_per_second"] * line["step_seconds"] for line in lines)
    seconds = {name: sum(result.seconds[warm_up:]) for name, result in (ours | theirs).items()}
    best = min(theirs, key=seconds.__getitem__)
    torch.cuda.empty_cache()
    print(f"{samples} samples; the machine multiplies matrices at {rate / 1e9:,.1f} GFLOP/s")
    print(" " * 31 + " samples/s  tokens/s  peak GiB  of rate  ratio  loss gap")
    for name, result in (ours | theirs).items():
        gap = np.abs(np.array(result.losses) / theirs[best].losses - 1).max()
        limit = 5e-2 if ON_GPU else 1e-3
        if comparison.compared != "loss":  # the sides have drawn other completions
            gap, limit = abs(np.mean(result.losses) / np.mean(theirs[best].losses) - 1), 0.2
        if not gap < limit:
            sys.exit(f"The losses disagree. {name}: {result.losses}; {best}: {theirs[best].losses}")
        took = seconds[name]
        print(
            f"{name:<31}{samples / took:>10.3f}{tokens / took:>10.1f}"
            f"{result.peak_gib:>10.2f}{operations / took / rate:>9.0%}"
            f"{seconds[best] / took:>7.2f}{gap:>10.0e}"
        )
    if comparison.compared != "loss":
        for name, result in (ours | theirs).items():
            print(f"{comparison.compared} of {name}: {np.mean(result.losses):.1f}")
    waited = sum(line["data_wait_seconds"] for line in lines) / sum(
        line["step_seconds"] for line in lines
    )
    print(f"Our steps waited for data {waited:.2%} of the time.")
    if ON_GPU and (peak := peak_flops(torch.device("cuda"))):
        print(f"MFU: {operations / seconds['nemo_mm'] / peak:.1%}")


def _one_round(
    comparison: Comparison, options: argparse.Namespace
) -> tuple[dict[str, Result], dict[str, Result]]:
    comparison.forget_runs()
    ours = {"nemo_mm": comparison.ours("plain")}
    states = ["cold"] if options.epochs > 1 else ["cold", "warm"]
    for state in states if options.feature_cache else ():
        cached = comparison.ours(state, "model.data.feature_cache_gib=100")
        ours[f"nemo_mm, {state} feature cache"] = cached
    for name, result in ours.items():
        _say_result(name, result, options)
    theirs, least = {}, comparison.least_peer_micro_batch
    for liger in (True, False) if _has_liger() else (False,):
        for size in sorted({max(size, least) for size in options.peer_micro_batches}):
            name = f"TRL{' with Liger' if liger else ''}, micro-batch {size}"
            if not (result := comparison.theirs(size, liger)):
                _say(f"{name}: failed, so larger ones are not tried")
                break
            theirs[name] = result
            _say_result(name, result, options)
    if not theirs:
        sys.exit("No run of TRL ended. If it lacked memory, lower --peer-micro-batches.")
    return ours, theirs


def _quickest(rounds: Sequence[dict[str, Result]]) -> dict[str, Result]:
    """Other work on the machine only ever adds time, so each step's least counts."""
    return {
        name: first._replace(
            seconds=np.min([runs[name].seconds for runs in rounds if name in runs], 0).tolist()
        )
        for name, first in rounds[0].items()
    }


def compare(comparison: Comparison, options: argparse.Namespace) -> None:
    rounds = [_one_round(comparison, options) for _ in range(options.rounds)]
    ours, theirs = map(_quickest, zip(*rounds, strict=True))
    report(comparison, ours, theirs, options.warm_up)
    if len(rounds) > 1:
        for name in ours | theirs:
            runs = [(own | peer).get(name) for own, peer in rounds]
            totals = (f"{sum(run.seconds[options.warm_up :]):.1f}" for run in runs if run)
            print(f"Seconds per round of {name}: {', '.join(totals)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "works", nargs="+", choices=_RATES, help="`projector` is SFT with a frozen language model"
    )
    models = ["smol", "smolvlm", *workloads.MODELS, *qwen_shapes.SHAPES]
    parser.add_argument("--model", choices=models, default="tiny")
    parser.add_argument("--data", help="default: generated")
    parser.add_argument("--image-folder")
    parser.add_argument("--samples", type=int, default=32, help="drawn from the data at random")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1, help="each step's least time counts")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument(
        "--micro-batch-tokens", type=int, default=4096 if ON_GPU else 640, help="ours"
    )
    parser.add_argument(
        "--peer-micro-batches",
        type=int,
        nargs="+",
        default=[2, 4] if ON_GPU else [1, 2],
        help="its best counts",
    )
    parser.add_argument(
        "--warm-up", type=int, default=2 if ON_GPU else 0, help="steps that are not timed"
    )
    parser.add_argument(
        "--feature-cache", action="store_true", help="also run with it, cold and then warm"
    )
    parser.add_argument("--profile", action="store_true", help="only profile our last step")
    parser.add_argument("--overrides", nargs="*", default=[], help="settings for our runs")
    options = parser.parse_args()
    set_up_logging()
    disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        for work in options.works:
            _say(f"Comparing {work} on the model {options.model}")
            comparison = Comparison(options, work, Path(scratch, work))
            if options.profile:
                comparison.profile()
            else:
                compare(comparison, options)


if __name__ == "__main__":
    main()
