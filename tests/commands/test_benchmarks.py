"""The benchmarks run in their smallest form, and their own checks hold. Nothing here is timed."""

import importlib
import io
import os
import sys
from contextlib import redirect_stdout

import pytest

from tests.support.ranks import run_ranks


def _output(name, options):
    for variable in ("RANK", "WORLD_SIZE"):
        del os.environ[variable]
    sys.argv = [name, *options]
    with redirect_stdout(io.StringIO()) as out:
        importlib.import_module(f"benchmarks.{name}").main()
    return out.getvalue()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("against_trl sft --samples=8 --batch=4 --peer-micro-batches=2", "TRL, micro-batch 2"),
        ("indexing --records=300 --pictures=20", "Real tokens: "),
        ("loading --pictures=4 --repeats=1", "ours is"),
    ],
)
def test_a_benchmark_runs(arguments, words):
    name, *options = arguments.split()
    assert words in run_ranks(1, _output, name, options)[0]
