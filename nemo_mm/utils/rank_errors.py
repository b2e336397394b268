"""Let the ranks of a node report a mistake once, and hand it to torchrun's summary."""

import fcntl
import hashlib
import json
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_CLAIM = "nemo_mm_said"
# A process's start is known exactly only on this clock.
_SINCE_BOOT = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def own_rank() -> int:
    """Return this process's rank, as its launcher has set it."""
    text = os.environ.get("RANK") or os.environ.get("SLURM_PROCID", "0")
    return int(text) if text.isdigit() else 0


def is_first_to_say(message: str) -> bool:
    """Return whether this rank is the first of its job on this node to report `message`.

    Most mistakes show before the rendezvous, so the ranks of a node agree through a file. It must
    outlive the first rank, as another may come to the same mistake seconds later.
    """
    if "RANK" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return True
    job = [*map(os.environ.get, ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"))]
    digest = hashlib.sha256(f"{job}{message}".encode(errors="replace")).hexdigest()[:16]
    # torchrun has a folder for the node's ranks, with one for each rank inside.
    error_file = os.environ.get(_ERROR_FILE)
    folder = Path(error_file).parent.parent if error_file else Path(tempfile.gettempdir())
    claim = folder / f"{_CLAIM}_{os.getppid()}_{digest}"
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    with suppress(OSError), os.fdopen(os.open(claim, flags, 0o600), "r+") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        if _is_of_this_job(file.read()):
            return False
        file.seek(0)
        file.truncate()
        file.write(f"{own_rank()} {os.getpid()} {time.clock_gettime(_SINCE_BOOT)}")
    return True


def _is_of_this_job(claim: str) -> bool:
    """Return whether another rank wrote this claim, and has lived beside this process.

    A shell gives the same parent and port to one job after another.
    """
    import psutil

    try:
        rank, pid, moment = map(float, claim.split())
    except ValueError:  # the file is new
        return False
    began = psutil.Process().create_time() - psutil.boot_time()
    return rank != own_rank() and (moment > began or psutil.pid_exists(int(pid)))


def remove_spent_claims() -> None:
    """Remove the files of `is_first_to_say` whose ranks' parent has ended, or is this process."""
    with suppress(OSError):
        for claim in Path(tempfile.gettempdir()).glob(f"{_CLAIM}_*_*"):
            import psutil

            with suppress(OSError, ValueError, OverflowError):  # as for another user's file
                parent = int(claim.name.split("_")[-2])
                if parent == os.getpid() or not psutil.pid_exists(parent):
                    claim.unlink()


def tell_torchrun(text: str, is_cause: bool) -> bool:
    """Leave `text` for the summary with which torchrun ends, and return whether that worked.

    torchrun raises a ChildFailedError for every status but 0, so its own traceback cannot be
    helped. It prints this text below, and last for the rank with the earliest time.
    """
    if path := os.environ.get(_ERROR_FILE):
        # Times are whole seconds, and a rank that leaves no file gets the time of its end.
        details = {"py_callstack": text, "timestamp": str(int(time.time()) - is_cause)}
        draft = Path(f"{path}.{os.getpid()}")
        with suppress(OSError):
            draft.write_text(json.dumps({"message": {"message": text, "extraInfo": details}}))
            draft.replace(path)
            return True
    return False


def summary_follows() -> bool:
    """Return whether torchrun is sure to print its summary as soon as this process has failed.

    It prints none before a restart, another node's failure may get it killed first, and a wrapper
    between it and this process may swallow the status.
    """
    import psutil

    env = os.environ
    restarts = env.get("TORCHELASTIC_RESTART_COUNT"), env.get("TORCHELASTIC_MAX_RESTARTS")
    if env.get("GROUP_WORLD_SIZE") != "1" or restarts[0] != restarts[1]:
        return False
    try:
        return psutil.Process(os.getppid()).environ().get(_ERROR_FILE) != env.get(_ERROR_FILE)
    except psutil.Error:
        return False
