"""Time a checkpoint's shards with our checksums, and through torch's own writer, in turns.

python -m benchmarks.saving --folder /scratch
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemWriter

from nemo_mm.engine import tensor_files
from nemo_mm.engine.shards import Shard
from nemo_mm.engine.stored_chunks import ChunkWriter


def save(shards: list[Shard], has_checksums: bool, parent: Path | None) -> tuple[float, float]:
    """Return the seconds that one save takes, on the clock and of the CPU."""
    writer = ChunkWriter if has_checksums else FileSystemWriter
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        mock.patch.object(tensor_files, "ChunkWriter", writer),
    ):
        clock, cpu = time.perf_counter(), time.process_time()
        for shard in shards if has_checksums else ():  # the check for divergence reads them too
            shard.data.aminmax()
        tensor_files.write_shards(Path(folder), shards, dist.group.WORLD)
        return time.perf_counter() - clock, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--tensors", type=int, default=64)
    parser.add_argument("--width", type=int, default=1448, help="the side of each square tensor")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    shape = (options.width, options.width)
    whole = torch.randn(options.tensors, *shape)
    shards = [Shard(f"weight.{at}", shape, (0, 0), one.clone()) for at, one in enumerate(whole)]
    times = defaultdict(list)
    for repeat in range(options.repeats):
        for has_checksums in (True, False) if repeat % 2 else (False, True):
            times[has_checksums].append(save(shards, has_checksums, options.folder))
    for has_checksums, pairs in times.items():
        clock, cpu = map(statistics.median, zip(*pairs, strict=True))
        name = "with checksums" if has_checksums else "torch's writer"
        print(f"{name}: {whole.nbytes / 2**20:.0f} MiB in {clock:.3f} s, {cpu:.3f} s of CPU")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
