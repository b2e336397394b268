"""Count what context parallelism and a spread tower do for a model of Llama 3 8B's shape.

    python -m benchmarks.long_sequences

Memory is counted in a dry run of the real step. Arithmetic is counted from the tokens and frames
that the loader deals to each rank. Neither needs a GPU, and nothing is timed.
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import generated, workloads
from benchmarks.dry_run.step import measure
from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config import load_config
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.batches.context_parts import deal_tokens, token_costs
from nemo_mm.data.batches.frame_shares import deal_to_stages, share_frames
from nemo_mm.data.batches.micro_batch import ALIGNMENT, collate
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.data.sample import IGNORE_INDEX, MediaItem, PlaceholderSpan, Sample
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.models.flops import FlopsModel, batch_limits
from nemo_mm.utils.console import set_up_logging

_VOCABULARY, _FRAMES = 128_256, 64
_LLAMA_3 = (
    "model.num_query_groups=8",
    "model.ffn_hidden_size=14336",
    f"model.override_vocab_size={_VOCABULARY}",
)


def activation_gib(name: str, tokens: int, context_size: int) -> float:
    """Return how far one rank's memory rises in a step on one sample of `tokens` tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, count = Path(scratch), tokens // 800  # images take about 70% of the tokens
        workloads.write_data(folder, count)
        turns = [("human", "<image>" * count), ("gpt", "a " * tokens)]
        record = {
            "image": [f"{number}.jpg" for number in range(count)],
            "conversations": [{"from": speaker, "value": text} for speaker, text in turns],
        }
        settings = [
            *(_LLAMA_3 if name != "tiny" else ()),
            f"model.data.data_path={generated.write_json(folder / 'long.json', iter([record]))}",
            f"model.encoder_seq_length={tokens}",
            f"model.micro_batch_tokens={tokens}",
            f"model.context_parallel_size={context_size}",
            f"model.global_batch_size={8 // context_size}",
            "model.activations_checkpoint_granularity=full",
            "model.parallel_layout=manual",
        ]
        with multiprocessing.get_context("fork").Pool(1) as pool:
            found = pool.apply(measure, (name, 8, settings))
    return found.peak_gib - found.resident_gib


def clip_sample(frames: int, features: int, answer: int) -> Sample:
    """Return a clip of `features` tokens, and an answer that is trained."""
    tokens = np.ones(features + answer + 1, np.int64)
    labels = np.where(np.arange(len(tokens)) > features, tokens, IGNORE_INDEX)
    clip = MediaItem("video", f"{features}-{answer}.mp4", frames, 336, 336)
    return Sample(tokens, labels, [clip], [PlaceholderSpan(0, 1, features)])


def context_imbalance(samples: list[Sample], model: ModelConfig, flops: FlopsModel) -> float:
    """Return how far the busiest of 8 context ranks lies above their mean."""
    limits = batch_limits(model, ParallelDims(cp=8), flops)
    batch = collate(list(enumerate(samples)), 8 * ALIGNMENT)
    work = token_costs(batch, limits)[deal_tokens(batch, 8, limits)].sum(1)
    work += limits.frame_cost * np.array([len(share) for share in share_frames(batch.media, 8)])
    return work.max() / work.mean() - 1


def stage_imbalance(sample: Sample, flops: FlopsModel, spreads: bool) -> float:
    """Return the same of 4 pipeline stages, for a step of 16 such samples."""
    dims = ParallelDims(pp=4, spreads_tower=spreads)
    stats = BatchStats(sample.length, sample.length**2, _FRAMES, sample.target_count)
    work = np.array(flops.balance(dims, stats)) * flops.of_one_layer(stats) * 16
    work[-1] += flops.per_target * stats.targets * 16
    shares = [share_frames(sample.media, 1)[0]] * 16
    for of_batch in deal_to_stages([sample.media] * 16, shares, 4 if spreads else 1):
        work[: len(of_batch)] += [flops.per_frame * len(frames) for frames in of_batch]
    return work.max() / work.mean() - 1


def print_balance(tokens: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        settings = [*workloads.model_settings("7b", Path(scratch)), *_LLAMA_3]
        model = load_config([*settings, "model.mm_cfg.vision_encoder.freeze=true"]).model
        flops = FlopsModel.of(resolve_model(model), model, _VOCABULARY)
    rng, packs = np.random.default_rng(0), []
    for _ in range(20):
        lengths = rng.lognormal(np.log(tokens / 10), 1, 200).astype(int).clip(40, tokens)
        lengths = lengths[lengths.cumsum() <= tokens].tolist()
        packs.append([clip_sample(n // 256 + 1, n - n // 5, n // 5 - 1) for n in lengths])
    one = context_imbalance(
        [clip_sample(_FRAMES, tokens - tokens // 32, tokens // 32)], model, flops
    )
    packed = [context_imbalance(pack, model, flops) for pack in packs]
    print(f"Busiest of 8 context ranks, one long clip: {one:.1%} above the mean")
    print(f"The same on 20 packs of clips: {np.mean(packed):.1%}, at worst {max(packed):.1%}")
    for features in (356, _FRAMES * 144):
        spread, first = (
            stage_imbalance(clip_sample(_FRAMES, features, 144), flops, spreads)
            for spreads in (True, False)
        )
        print(
            f"Busiest of 4 stages, {_FRAMES} frames in {features:,} tokens: {spread:.1%} above "
            f"the mean, and {first:.1%} with the tower on the first stage alone"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_768)
    parser.add_argument("--model", choices=("7b", "tiny"), default="7b", help="for the memory")
    options = parser.parse_args()
    set_up_logging()
    print_balance(options.tokens)
    whole, split = (activation_gib(options.model, options.tokens, size) for size in (1, 4))
    print(
        f"Activations: {whole:.2f} GiB, and {split:.2f} with 4 context ranks ({split / whole:.0%})"
    )


if __name__ == "__main__":
    main()
