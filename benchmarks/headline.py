"""Train a model from random weights for a few steps, and print its MFU, tokens/s and memory.

    python -m benchmarks.headline 3b
    python -m benchmarks.headline 7b --lora trainer.precision=16
    python -m benchmarks.headline 7b --qlora

It needs no network. Settings after the options go to the run.
"""

import argparse
import faulthandler
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import workloads
from nemo_mm import cli
from nemo_mm.config import load_config
from nemo_mm.utils.files import read_metrics

_UNTIMED_STEPS = 2  # they compile, and fill the allocator
_TITLES = {(): "", workloads.LORA: " with LoRA", workloads.QLORA: " with 4-bit LoRA"}


def summary(lines: list[dict[str, float]]) -> str:
    steps = [line for line in lines if "step_seconds" in line]

    def median(name: str) -> float:
        return statistics.median(line[name] for line in steps[_UNTIMED_STEPS:])

    mfu = f"MFU {median('mfu'):.1%}" if "mfu" in steps[-1] else "no MFU (peak rate unknown)"
    return (
        f"{mfu}, {median('tokens_per_second'):,.0f} tokens/s, "
        f"{steps[-1]['peak_memory_gib']:.1f} GiB. Step 1 took {steps[0]['step_seconds']:.1f} s, "
        f"later ones {median('step_seconds'):.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=workloads.MODELS)
    workloads.add_adapter_options(parser)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument(
        "--steps", type=int, default=7, help=f"the first {_UNTIMED_STEPS} are not timed"
    )
    options, overrides = parser.parse_known_args()
    if options.steps <= _UNTIMED_STEPS:
        parser.error(f"--steps must be over {_UNTIMED_STEPS}")
    faulthandler.dump_traceback_later(
        120, repeat=True, file=sys.__stderr__
    )  # shows a stall's place
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = [
            *workloads.job_settings(options.model, folder, options.batch * options.steps),
            *options.adapters,
            f"model.global_batch_size={options.batch}",
            f"trainer.max_steps={options.steps}",
        ]
        if status := cli.main(["train", *settings, *overrides]):
            sys.exit(status)
        run = load_config([*settings, *overrides]).exp_manager.run_folder
        title = options.model + _TITLES[options.adapters]
        took = time.time() - psutil.Process().create_time()
        print(f"{title}: {summary(read_metrics(run / 'metrics.jsonl'))}; {took:.0f} s in all.")


if __name__ == "__main__":
    main()
