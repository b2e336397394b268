"""The benchmarks run in their smallest form, and their own checks hold. Nothing here is timed."""

import sys

import pytest

from tests.support.commands import ROOT, run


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
    output = run([sys.executable, "-m", f"benchmarks.{name}", *options], cwd=ROOT)
    assert output.status == 0 and words in output.out, output.err
