"""Start the ranks for a script or a notebook, and hand them what it has defined.

The ranks are fresh interpreters that never import the script. Its classes reach them by value,
in a pickle that only this process writes, in a folder that only its user can open.
"""

import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import cloudpickle

from nemo_mm import errors
from nemo_mm.config.schema import Config
from nemo_mm.errors import ConfigError, JobError, UserError, first_line
from nemo_mm.training.callback import Callback
from nemo_mm.training.launcher import launch
from nemo_mm.training.run import train_rank
from nemo_mm.training.state import Ending
from nemo_mm.training.status import RunStatus, read_status
from nemo_mm.utils.console import set_up_logging
from nemo_mm.utils.files import read_json, write_json
from nemo_mm.utils.plugins import load_plugins, script_registrations


def train_in_new_ranks(config: Config, callbacks: Sequence[Callback], count: int) -> Ending:
    """Wait for the ranks, and raise the error that ended them, if one did."""
    run = config.exp_manager.run_folder
    with RunStatus(run).recording_failure():
        payload = _pickled(config, callbacks, count)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.pickle").write_bytes(payload)
        write_json(
            folder / "imports.json", {"path": sys.path, "plugins": config.model.data.plugins}
        )
        # The package itself may be on this process's path only.
        start = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import main; main()"
        command = [sys.executable, "-c", start, str(Path(__file__).parents[2]), name]
        status = launch(command, count, run)
        if failures := sorted(folder.glob("error_*.json")):
            kind, message = read_json(failures[0])
            raise getattr(errors, kind)(message)
    if status:
        raise JobError(f"A rank ended with the status {status}. Its output above tells why.")
    recorded = read_status(run)
    return Ending(recorded["step"], recorded["reason"])


def _pickled(config: Config, callbacks: Sequence[Callback], count: int) -> bytes:
    try:
        return cloudpickle.dumps((config, callbacks, script_registrations))
    except Exception as error:  # pickling raises whatever the held values do
        raise ConfigError(
            f"A callback, a reward or a registered class cannot be sent to the {count} ranks "
            f"({first_line(error)}). Open files and connections in `on_train_start`, not before."
        ) from error


def main() -> None:
    """Train as one of the ranks."""
    folder = Path(sys.argv[2])
    imports = read_json(folder / "imports.json")
    sys.path[:] = imports["path"]
    set_up_logging()
    try:
        load_plugins(imports["plugins"])  # the pickle may name their classes
        config, callbacks, registrations = pickle.loads((folder / "job.pickle").read_bytes())
        script_registrations.extend(registrations)
        train_rank(config, callbacks, owns_process=True)
    except Exception as error:
        # The files sort by time, since the first error is the cause of the others.
        write_json(folder / f"error_{time.time_ns()}.json", _described(error))
        sys.exit(1)


def _described(error: Exception) -> tuple[str, str]:
    """Return the name of the public error to raise in the user's process, and its message."""
    for kind in type(error).__mro__:
        if kind.__name__ in errors.__all__ and issubclass(kind, UserError):
            return kind.__name__, str(error)
    return "JobError", f"Rank {os.environ['RANK']} failed.\n{traceback.format_exc()}"
