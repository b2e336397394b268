"""Stream shards into real runs of the demo's model, from a folder and from moto's S3 server.

python -m benchmarks.streaming start [--shards 10000]: the time to step 1, beside that of 20 shards
python -m benchmarks.streaming epoch [--shards 400]: memory and cache, beside a tenth of the data
"""

import argparse
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

from tests.support.object_store import Bucket, Server

_SAMPLES, _BATCH = 16, 32
_POLL_SECONDS = 0.2


class _Measures(NamedTuple):
    seconds_to_step_1: float
    memory: int
    """The most that the run's processes have had together, with shared pages counted once."""
    cache: int


def _shard(side: int) -> bytes:
    rng, content = np.random.default_rng(0), io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for number in range(_SAMPLES):
            picture = io.BytesIO()
            Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).save(picture, "JPEG")
            text = json.dumps({"question": "Which is it?", "answer": f"Picture {number}."})
            for suffix, part in (("jpg", picture.getvalue()), ("json", text.encode())):
                member = tarfile.TarInfo(f"{number:04}.{suffix}")
                member.size = len(part)
                tar.addfile(member, io.BytesIO(part))
    return content.getvalue()


def _write(place: Path | Bucket, content: bytes, count: int) -> str:
    """Store the same shard `count` times, and return the pattern of their names."""
    for number in range(count):
        if isinstance(place, Bucket):
            place.put(f"{number:05}.tar", content)
        else:
            (place / f"{number:05}.tar").write_bytes(content)
    return f"{place.address if isinstance(place, Bucket) else place}/{{00000..{count - 1:05}}}.tar"


def _train(pattern: str, steps: int, environment: dict[str, str], watches: bool) -> _Measures:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        settings = {
            "trainer.accelerator": "cpu",
            "trainer.max_steps": steps,
            "exp_manager.explicit_log_dir": f"{scratch}/run",
            "exp_manager.create_tensorboard_logger": False,
            "model.global_batch_size": _BATCH,
            "model.data.data_path": f"'{pattern}'",
            "model.data.cache_dir": f"{scratch}/cache",
            "model.data.streaming": True,
        }
        command = [sys.executable, "-m", "nemo_mm", "train", "+conf=demo"]
        command += [f"{key}={value}" for key, value in settings.items()]
        metrics, began = Path(scratch, "run/metrics.jsonl"), time.perf_counter()
        seconds, memory, cache = 0.0, 0, 0
        with subprocess.Popen(command, stdout=log, stderr=log, env=environment) as job:
            while job.poll() is None:
                time.sleep(_POLL_SECONDS)
                if not seconds and metrics.exists() and metrics.stat().st_size:
                    seconds = time.perf_counter() - began
                if watches and seconds:
                    memory = max(memory, sum(_memory(job.pid)))
                    cache = max(cache, sum(_sizes(Path(scratch, "cache"))))
        if job.returncode:
            raise SystemExit(Path(log.name).read_text())
    return _Measures(seconds, memory, cache)


def _memory(pid: int) -> Iterator[int]:
    """Leave out mapped files, whose share depends on what else runs on the machine."""
    with suppress(psutil.Error, OSError):  # the run is ending
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            sizes = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            yield from (int(kib) * 1024 for kib in re.findall(r"Pss_Anon: +(\d+)", sizes))


def _sizes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # it has just been removed
                yield Path(parent, name).stat().st_size


def _start(server: Server, environment: dict[str, str], most: int) -> None:
    content = _shard(side=16)
    for count in (20, most):
        with tempfile.TemporaryDirectory() as folder:
            local = _train(_write(Path(folder), content, count), 1, environment, watches=False)
        bucket = server.new_bucket()
        remote = _train(_write(bucket, content, count), 1, environment, watches=False)
        print(
            f"{count:,} shards: step 1 after {local.seconds_to_step_1:.1f} s from a folder, and "
            f"{remote.seconds_to_step_1:.1f} s from S3, with {len(set(bucket.fetched()))} shards "
            f"fetched in {bucket.count()} requests, {bucket.count('LIST')} of them for the list",
            flush=True,
        )


def _epoch(server: Server, environment: dict[str, str], most: int) -> None:
    content = _shard(side=256)
    for count in (most // 10, most):
        bucket, steps = server.new_bucket(), max(count * _SAMPLES // _BATCH, 1)
        peak = _train(_write(bucket, content, count), steps, environment, watches=True)
        print(
            f"An epoch of {count:,} shards ({count * len(content) / 1e6:,.0f} MB): "
            f"{bucket.bytes_fetched() / 1e6:,.0f} MB fetched, at most {peak.cache / 1e6:,.1f} MB "
            f"of cache and {peak.memory / 1e6:,.0f} MB of memory",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("start", "epoch"))
    parser.add_argument("--shards", type=int, help="the larger number of shards")
    options, server = parser.parse_args(), Server()
    try:
        environment = os.environ | server.environment(Path(os.devnull))
        if options.measure == "start":
            _start(server, environment, options.shards or 10_000)
        else:
            _epoch(server, environment, options.shards or 400)
    finally:
        server.stop()


if __name__ == "__main__":
    main()
