"""The folders of checkpoints and exports, and the manifests that say what they hold."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nemo_mm.config.model_spec import ModelSpec, Vocabulary
from nemo_mm.config.schema import Config
from nemo_mm.config.typed import build
from nemo_mm.errors import WeightsError
from nemo_mm.utils.files import read_json, sync, write_json
from nemo_mm.utils.hub import ModelFiles

log = logging.getLogger(__name__)

# Format 2 added settings. Format 3 and export format 2 added a model's `family` and `extra`.
FORMAT = 3
EXPORT_FORMAT = 2
MANIFEST = "checkpoint.json"
EXPORT_MANIFEST = "nemo_mm.json"
_FOLDER = re.compile(r"step_(\d+)")


def folder_for(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:08d}"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Open a checkpoint. Raise `IncompleteError` unless every file has its recorded size."""
        try:
            manifest = read_json(folder / MANIFEST)
            if manifest["format"] > FORMAT:
                raise WeightsError(
                    f"{folder} has checkpoint format {manifest['format']}, and this nemo_mm reads "
                    f"up to {FORMAT}. Upgrade nemo_mm."
                )
            for name, size in manifest["files"].items():
                if (actual := (folder / name).stat().st_size) != size:
                    raise IncompleteError(
                        f"{folder} is not whole: {name} has {actual} of {size} bytes."
                    )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise IncompleteError(f"{folder} is not whole: {error}.") from error
        return cls(folder, manifest)

    @property
    def step(self) -> int:
        return self.manifest["progress"]["step"]

    @property
    def reads_fewer_fields(self) -> bool:
        """Return whether its run read data without what `ReadStats` counts as corrections."""
        return self.manifest["format"] < 3

    @property
    def config(self) -> Config:
        return build(Config, self.manifest["config"])

    @property
    def spec(self) -> ModelSpec:
        return stored_spec(self.manifest)

    @property
    def vocabulary(self) -> Vocabulary:
        values = self.manifest["vocabulary"]
        return Vocabulary(**values | {"trained_ids": tuple(values["trained_ids"])})


class IncompleteError(WeightsError):
    """A checkpoint's files are missing or cut short."""


def seal(partial: Path, folder: Path, manifest: dict[str, Any]) -> None:
    """Record every file's size and rename the folder. Only then is it a checkpoint."""
    files = [path for path in sorted(partial.rglob("*")) if path.is_file()]
    for path in files:
        sync(path)
    sizes = {str(path.relative_to(partial)): path.stat().st_size for path in files}
    write_json(partial / MANIFEST, manifest | {"files": sizes})
    sync(partial)
    if folder.exists():  # it was passed over as damaged
        folder.rename(folder.with_name(f"damaged_{folder.name}_{folder.stat().st_mtime_ns}"))
    partial.rename(folder)
    sync(folder.parent)


def checkpoint_folders(run: Path) -> list[Path]:
    """Return the run's checkpoint folders, the newest first."""
    folders = [path for path in run.glob("checkpoints/*") if _FOLDER.fullmatch(path.name)]
    return sorted(folders, key=lambda path: -int(path.name.removeprefix("step_")))


def newest_checkpoint(run: Path) -> Checkpoint | None:
    folders = checkpoint_folders(run)
    for folder in folders:
        try:
            return Checkpoint.open(folder)
        except IncompleteError as error:
            log.warning("Passing over a checkpoint. %s", error)
    if folders:
        raise WeightsError(
            f"No checkpoint in {run} is whole. Restore one, or move them away to start afresh."
        )
    return None


def is_run(location: str | Path) -> bool:
    path = Path(location).expanduser()
    return any((path / name).exists() for name in (MANIFEST, "checkpoints", "metrics.jsonl"))


def find_checkpoint(location: str | Path) -> Checkpoint:
    """Open the checkpoint in this folder, or the newest one if it is a run's folder."""
    path = Path(location).expanduser()
    if (path / MANIFEST).exists() or _FOLDER.fullmatch(path.name):
        return Checkpoint.open(path)
    if (newest := newest_checkpoint(path)) is None:
        cause = "holds no checkpoint" if path.exists() else "does not exist"
        raise WeightsError(f"{path} {cause}. Give a run's folder, or one of its checkpoints.")
    return newest


def export_manifest(source: ModelFiles) -> dict[str, Any] | None:
    manifest = source.read(EXPORT_MANIFEST)
    if manifest and manifest["format"] > EXPORT_FORMAT:
        raise WeightsError(
            f"{source.name} has export format {manifest['format']}, and this nemo_mm reads up to "
            f"{EXPORT_FORMAT}. Upgrade nemo_mm."
        )
    return manifest


def stored_spec(manifest: dict[str, Any]) -> ModelSpec:
    """Read the model of a checkpoint's or an export's manifest, in whichever format."""
    spec = build(ModelSpec, manifest["architecture"])
    if "family" in manifest["architecture"] or not (spec.tower or spec.audio):
        return spec
    # Before the family was stored there were two, which their image tokens tell apart.
    return replace(spec, family="smolvlm" if "<global-img>" in spec.marks.start else "llava")
