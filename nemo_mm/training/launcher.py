"""Start the ranks of a one-node job, when neither torchrun nor srun did."""

import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

from nemo_mm.config.schema import Config
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import JobError
from nemo_mm.training.status import RunStatus
from nemo_mm.utils.forking import end_with_parent
from nemo_mm.utils.patching import Patches
from nemo_mm.utils.rank_errors import remove_spent_claims

_LAUNCHER = "NEMO_MM_LAUNCHER_PID"
_FORWARDED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_GRACE_SECONDS = 15.0  # for the other ranks to finish a save, and to say what went wrong


def ranks_to_start(config: Config) -> int:
    """Return how many ranks this process has to start. With 0 it trains in place."""
    if Ranks.from_environment().launcher is not None:
        return 0
    if config.trainer.devices in (-1, "auto"):
        from nemo_mm.engine.machine import gpu_count

        count = gpu_count(config.trainer)
    else:
        count = int(config.trainer.devices or 1)
    if count <= 1:
        return 0
    Ranks(size=count, local_size=count).check_counts(config.trainer)
    ParallelDims.of(config.model, count)  # a layout that does not fit is refused at once
    return count


def launch(command: Sequence[str], processes: int, run: Path) -> int:
    """Run `command` once per rank, and return the job's exit status.

    If the ranks end without recording why in the folder `run`, this process does it.
    """
    record = RunStatus(run)
    with record.recording_failure():
        status = _run_ranks(command, processes)
    if record.was_left_running():
        record.fail(f"A rank ended with the status {status}. Its output may tell why.")
    return status


def _run_ranks(command: Sequence[str], processes: int) -> int:
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
        "TORCHELASTIC_RUN_ID": str(os.getpid()),
        _LAUNCHER: str(os.getpid()),
    }
    # In sessions of their own, the ranks get a Ctrl-C once, from us.
    ranks = [
        subprocess.Popen(
            command,
            env=shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            start_new_session=True,
        )
        for rank in range(processes)
    ]

    def forward(number: int, frame: FrameType | None) -> None:
        for process in ranks:
            process.send_signal(number)

    try:
        with Patches() as patches:
            patches.handle_signals(_FORWARDED, forward)
            return _wait(ranks)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
        remove_spent_claims()


def end_with_launcher() -> None:
    """If `launch` has started this rank, take the launcher's end as a SIGTERM, in any phase."""
    if launcher := os.environ.pop(_LAUNCHER, None):
        end_with_parent(int(launcher), signal.SIGTERM)


def free_port() -> int:
    """Pick a free port below the ephemeral range, so that no socket gets it before rank 0 does."""
    for _ in range(100):
        port = 10000 + secrets.randbelow(20000)
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise JobError("No port on 127.0.0.1 is free for the ranks to meet at.")


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    failure, deadline = None, float("inf")
    while True:
        statuses = [process.poll() for process in ranks]
        if failure is None and any(statuses):
            failure = min((status, rank) for rank, status in enumerate(statuses) if status)
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in statuses or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    if failure and failure[0] == -signal.SIGINT:
        raise KeyboardInterrupt
    if failure and failure[0] < 0:
        name = signal.Signals(-failure[0]).name
        hint = ", often for lack of memory" if name == "SIGKILL" else ""
        raise JobError(
            f"Rank {failure[1]} was ended by {name}{hint}. The same command resumes the run."
        )
    return failure[0] if failure else 0
