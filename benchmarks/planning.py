"""Time the choice and the plan of one step's samples, which every rank computes for itself.

python -m benchmarks.planning
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from nemo_mm.data.batches.plan import BatchLimits, plan_step
from nemo_mm.data.order import SampleOrder


def least_seconds(work: Callable[[], object]) -> float:
    """Return the least processor time of five calls."""
    times = []
    for _ in range(5):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16_384)
    parser.add_argument("--samples", type=int, default=100_000, help="in each dataset")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    batch, samples = arguments.batch, arguments.samples
    # Most samples have an image, some have none, and one in ten is a clip.
    frames = rng.choice([0, 1, 2, 64], batch, p=[0.2, 0.6, 0.1, 0.1])
    lengths = np.minimum(rng.lognormal(6.3, 0.8, batch).astype(np.int64) + 32 * frames, 8192)
    for ranks in (1, 8, 64, 1024, 4096, 8192, 16_384):
        limits = BatchLimits(
            ranks=ranks, tokens=4096, count_multiple=4, attention_cost=2e-5, frame_cost=30
        )
        seconds = least_seconds(partial(plan_step, lengths, frames, limits))
        print(f"Plan {batch:,} samples for {ranks:,} rank(s): {seconds:.3f} s")
    for count in (64, 65, 500):
        order = SampleOrder([np.arange(samples)] * count, list(rng.random(count)), 0, shuffle=True)
        seconds = least_seconds(partial(order.take, 100 * batch, batch))
        print(f"Draw {batch:,} samples from {count} weighted datasets: {seconds:.3f} s")


if __name__ == "__main__":
    main()
