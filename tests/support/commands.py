"""Run the command line."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from nemo_mm.utils.files import read_metrics
from tests.support.ranks import Group, free_port, run_ranks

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


class Background:
    """A command whose output goes to a file. As a context, it is ended with all its children."""

    def __init__(self, command, log="job.log", **options):
        self._log = Path(log)
        with self._log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, **options
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                for process in [*psutil.Process(self.process.pid).children(True), self.process]:
                    process.kill()
        self.process.wait()

    def finish(self):
        return Output(self.process.wait(300), "", self._log.read_text())


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def is_gone(pid):
    """A container's first process may leave an orphan's entry in the table for good."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def last_step(run):
    return max((line["step"] for line in read_metrics(Path(run) / "metrics.jsonl")), default=0)


def _train_command(overrides):
    from nemo_mm.cli import main

    with Path(f"rank{os.environ['RANK']}.log").open("w") as log:
        os.dup2(log.fileno(), 2)
    return main(["train", *overrides])


def start_training(ranks, overrides):
    """As under a launcher. The ranks' outcomes are their exit statuses."""
    return Group(ranks, _train_command, overrides)


def said():
    return "".join(path.read_text() for path in sorted(Path().glob("rank*.log")))
