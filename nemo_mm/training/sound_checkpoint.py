"""Find the newest checkpoint of a run that is as it was written, and set damaged ones aside."""

import logging
from pathlib import Path

from nemo_mm.checkpoint import manifest
from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.config.schema import Config
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import DamagedError, WeightsError

log = logging.getLogger(__name__)


def newest_sound_checkpoint(config: Config, runtime: Runtime) -> Checkpoint | None:
    """Return the run's own checkpoint to go on from, if it has saved any. All ranks call this."""
    run = config.exp_manager.run_folder
    with runtime.raise_on_all_ranks():
        folders = manifest.checkpoint_folders(run) if runtime.is_rank_zero else None
    sound, damaged = None, dict[Path, str]()
    for folder in runtime.broadcast(folders, source=0):  # other nodes may see an older listing
        try:
            sound = _verified(folder, runtime)
            break
        except DamagedError as error:
            damaged[folder] = error.finding
    with runtime.raise_on_all_ranks():
        if runtime.is_rank_zero:
            if not sound:
                _check_other_start(config, damaged)
            for folder, finding in damaged.items():
                new_name = manifest.set_aside(folder, "damaged").name
                log.warning("%s It is set aside as %s.", finding, new_name)
    return sound


def _verified(folder: Path, runtime: Runtime) -> Checkpoint:
    """Open a checkpoint once every byte is known to be sound. Each rank reads an equal share."""
    with runtime.raise_on_all_ranks():
        saved = Checkpoint.open(folder)
        StoredTensors(folder).verify(runtime.ranks.rank, runtime.ranks.size)
    return saved


def _check_other_start(config: Config, damaged: dict[Path, str]) -> None:
    """Refuse to start afresh where all checkpoints are damaged. They stay, to be mended there."""
    run, named = config.exp_manager.run_folder, config.exp_manager.resume_from_checkpoint
    earlier = [one for one in manifest.folders_set_aside(run) if one.name.startswith("damaged")]
    findings = [*damaged.values(), *(f"{one} was set aside as damaged." for one in earlier)]
    is_branch = named and not Path(named).expanduser().resolve().is_relative_to(run.resolve())
    if findings and not is_branch:
        listing = "".join(f"  {finding}\n" for finding in findings)
        raise WeightsError(
            f"No checkpoint in {run} is whole:\n{listing}Restore one from a copy. To start "
            "afresh, move them away or choose another exp_manager.explicit_log_dir."
        )
