"""Run the command line."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.ranks import free_port, run_ranks

ROOT = Path(__file__).parents[2]
NEMO_MM = [sys.executable, "-m", "nemo_mm"]


class Output(NamedTuple):
    status: int
    out: str
    err: str


def torchrun(processes, *options):
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    return [*launcher, *meeting, *options, str(ROOT / "scripts/train_neva.py")]


def run(command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **options
    )
    return Output(done.returncode, done.stdout, done.stderr)


def _main(arguments):
    import io
    import os
    from contextlib import redirect_stderr, redirect_stdout

    from nemo_mm.cli import main

    del os.environ["RANK"]
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main(arguments)
    return Output(status, out.getvalue(), err.getvalue())


def nemo_mm(*arguments, status=0):
    """In a process of its own that has the libraries imported already."""
    (output,) = run_ranks(1, _main, list(map(str, arguments)))
    assert output.status == status, output.err
    return output
