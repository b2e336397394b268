"""Index LLaVA-like records, open the index again, plan steps from it, and load an epoch.

python -m benchmarks.indexing [--records 665000] [--template auto]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub.utils import disable_progress_bars

from benchmarks import generated
from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config import load_config
from nemo_mm.data import open_media
from nemo_mm.data.batches.loader import BatchLoader
from nemo_mm.data.dataset import open_run_data
from nemo_mm.data.inspection.check import measure_packing
from nemo_mm.data.order import SampleOrder
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.models.flops import FlopsModel, batch_limits
from nemo_mm.models.processing import build_processor
from nemo_mm.utils.workers import Prefetcher

# LLaVA-1.5 7B's shape, which sets the lengths and the costs. No weights are made.
_SHAPE = {
    "num_layers": 32,
    "hidden_size": 4096,
    "ffn_hidden_size": 11008,
    "num_attention_heads": 32,
    "mm_cfg.vision_encoder.crop_size": "[336,336]",
    "mm_cfg.vision_encoder.patch_dim": 14,
    "mm_cfg.vision_encoder.hidden_size": 1024,
    "mm_cfg.vision_encoder.num_layers": 24,
    "mm_cfg.vision_encoder.num_attention_heads": 16,
}


def _open(overrides: list[str]) -> tuple[Any, ...]:
    model = load_config(overrides).model
    processor = build_processor(model, resolve_model(model))
    began = time.perf_counter()
    return model, processor, open_run_data(model, processor), time.perf_counter() - began


def _index(overrides: list[str]) -> tuple[float, float]:
    """Seconds, and the peak GB of the largest process."""
    seconds = _open(overrides)[-1]
    return seconds, max(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    ) / 1e6


def _epoch(overrides: list[str]) -> tuple[dict[str, float], list[float]]:
    """One of 8 ranks. A worker's own memory is sampled; mapped files are the system's cache."""
    model, processor, data, _ = _open(overrides)
    layout = batch_limits(model, ParallelDims(dp=8), FlopsModel.of(processor.spec, model, 32000))
    order = SampleOrder(data.training, None, 0, shuffle=True)
    size = model.global_batch_size
    loader = BatchLoader(data.corpus, layout, decodes_media=False)
    steps = -(-order.epoch_size // size)

    def load(step: int) -> float:
        loader(order.take(step * size, size))
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 1e6

    with Prefetcher(load, range(steps), workers=1) as sizes:
        own = list(sizes)
    return measure_packing(data.corpus, data.training[0], model, layout, 500), [
        own[steps // 10],
        own[-1],
    ]


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=665_000)
    parser.add_argument("--pictures", type=int, default=100_000)
    parser.add_argument("--tokenizer", help="a hub name or folder; default: a small one, made here")
    parser.add_argument("--template", default="v1", help="a value of model.data.conv_template")
    options = parser.parse_args()
    disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tar = generated.write_tar(folder / "pictures.tar", options.pictures, side=16)
        for title in ("Indexing", "Opening"):
            began = time.perf_counter()
            open_media(tar, folder).image("0.jpg")
            seconds = time.perf_counter() - began
            print(f"{title} a tar of {options.pictures:,} members: {seconds:.3f} s")
        settings = _SHAPE | {
            "tokenizer.type": options.tokenizer or generated.write_tokenizer(folder / "tokenizer"),
            "data.conv_template": options.template,
            "data.image_folder": tar,
            "data.cache_dir": folder,
        }
        for count in (options.records // 10, options.records):
            path = generated.write_json(
                folder / f"{count}.json", generated.records(count, options.pictures)
            )
            overrides = [
                f"model.{key}={value}"
                for key, value in (settings | {"data.data_path": path}).items()
            ]
            seconds, peak = _in_new_process(_index, overrides)
            print(
                f"Indexing {count:,} records ({path.stat().st_size / 1e6:,.0f} MB): {seconds:.1f} "
                f"s, {count / seconds:,.0f} records/s, at most {peak:.2f} GB a process",
                flush=True,
            )
        print("Warm start: {:.2f} s, {:.2f} GB".format(*_in_new_process(_index, overrides)))
        packing, memory = _in_new_process(_epoch, overrides)
        print(
            "A worker's memory early in an epoch, and at its end: {:.0f} and {:.0f} MB".format(
                *memory
            )
        )
        print(
            f"Real tokens: {packing['packing_efficiency']:.2%}. The busiest of 8 ranks has "
            f"{packing['busiest_rank'] - 1:.2%} more work than the mean."
        )


if __name__ == "__main__":
    main()
