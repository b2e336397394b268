"""The benchmarks run in their smallest form, and their own checks hold. Nothing here is timed."""

import importlib
import io
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tests.support.commands import ROOT, run
from tests.support.ranks import run_ranks


def _output(name, options):
    for variable in ("RANK", "WORLD_SIZE"):
        del os.environ[variable]
    sys.argv = [name, *options]
    with redirect_stdout(io.StringIO()) as out:
        importlib.import_module(f"benchmarks.{name}").main()
    return out.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            "against_trl dpo --model=qwen3_vl_tiny --samples=4 --batch=4 --peer-micro-batches=2",
            "TRL, micro-batch 2",
        ),
        ("headline tiny --lora --batch=4 --steps=3", "tiny with LoRA: no MFU"),
        ("dry_run.__main__ tiny --ranks=2 model.global_batch_size=4", "not measured"),
        ("generation --tokens=4 --batches 2", "ours is"),
        ("indexing --records=300 --pictures=20", "Real tokens: "),
        ("long_sequences --model=tiny --tokens=2048", "with 4 context ranks"),
        ("planning --batch=64 --samples=9", "from 500 weighted datasets"),
        ("shards --samples=40 --side=32 --repeats=1", "ours is"),
        ("streaming epoch --shards=10", "MB of cache"),
        ("loading --pictures=4 --repeats=1", "ours is"),
    ],
)
def test_a_benchmark_runs(arguments, words):
    name, *options = arguments.split()
    assert words in run_ranks(1, _output, name, options)[0]


def test_make_gpu_runs_every_part_in_order_even_if_all_fail(tmp_path):
    Path("python").write_text('#!/bin/sh\necho "ran $2 $3"; exit 1\n')
    Path("python").chmod(0o755)
    output = run(["make", "gpu", f"GPU_PYTHON={tmp_path / 'python'}"], cwd=ROOT)
    assert output.status and [line for line in output.out.splitlines() if line[:3] == "ran"] == [
        "ran benchmarks.headline 3b",
        *("ran benchmarks.headline 7b",) * 2,
        "ran pytest tests/engine/test_gpu.py",
        *("ran benchmarks.against_trl sft", "ran benchmarks.against_trl dpo") * 2,
    ]
