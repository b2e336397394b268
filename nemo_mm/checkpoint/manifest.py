"""The folders of checkpoints and exports, and the manifests that say what they hold."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

from nemo_mm.config.model_spec import ModelSpec, Vocabulary
from nemo_mm.config.schema import Config
from nemo_mm.config.typed import build
from nemo_mm.errors import DamagedError, WeightsError, reading_checkpoint
from nemo_mm.utils.files import checksum, sync, write_text
from nemo_mm.utils.hub import ModelFiles

log = logging.getLogger(__name__)

# Format 2 added settings. Format 3 and export format 2 added a model's `family` and `extra`.
# Format 3 also added checksums. A later format must keep the way that the manifest's own is made.
FORMAT = 3
EXPORT_FORMAT = 2
MANIFEST = "checkpoint.json"
EXPORT_MANIFEST = "nemo_mm.json"
_FOLDER = re.compile(r"step_(\d+)")
_SET_ASIDE = re.compile(r"(damaged|diverged)_step_(\d+)_\d+")
_BLANK = "0" * 32
"""What stands in the place of a manifest's own checksum while that is computed."""


def folder_for(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:08d}"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def listed(cls, folder: Path) -> "Checkpoint":
        """Read only the manifest. Raise `DamagedError` unless every file has its recorded size."""
        manifest = _read_manifest(folder)
        for name, size in manifest["files"].items():
            with reading_checkpoint(folder, name):
                actual = (folder / name).stat().st_size
            if actual != size:
                raise DamagedError(folder, f"{name} has {actual} of {size} bytes")
        return cls(folder, manifest)

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Open a checkpoint, and verify all files but the shards, which are verified as read."""
        saved = cls.listed(folder)
        for name, expected in saved.manifest.get("file_checksums", {}).items():
            with reading_checkpoint(folder, name):
                if checksum((folder / name).read_bytes()) != expected:
                    raise DamagedError(folder, f"{name} is damaged (its checksum differs)")
        return saved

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


def _read_manifest(folder: Path) -> dict[str, Any]:
    with reading_checkpoint(folder, MANIFEST):
        data = (folder / MANIFEST).read_bytes()
    try:
        manifest = json.loads(data)
        own = manifest.get("checksum", "")
        # A flipped bit in the format's digit does not make a later format.
        as_ours = re.sub(rb'"format": \d,', b'"format": %d,' % FORMAT, data, count=1)
        if manifest["format"] > FORMAT and not _has_checksum(as_ours, own):
            raise WeightsError(
                f"{folder} has checkpoint format {manifest['format']}, and this nemo_mm reads "
                f"up to {FORMAT}. Upgrade nemo_mm."
            )
        # Either key shows that there must be a checksum, so damage to one name hides nothing.
        if (own or "file_checksums" in manifest) and not _has_checksum(data, own):
            raise ValueError("its checksum differs")
        if lacking := {"files", "progress", "config", "architecture"} - manifest.keys():
            raise ValueError(f"it lacks {min(lacking)}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(folder, f"{MANIFEST} is damaged ({error})") from error
    return manifest


def _has_checksum(data: bytes, own: str) -> bool:
    return checksum(data.replace(own.encode(), _BLANK.encode(), 1)) == own


def seal(partial: Path, folder: Path, manifest: dict[str, Any]) -> None:
    """Record the files' sizes and checksums and rename the folder. Only then is it a checkpoint.

    The shards' checksums are in `.metadata`, so no rank reads what another has written.
    """
    paths = [path for path in sorted(partial.rglob("*")) if path.is_file()]
    sizes, checksums = {}, {}
    for path in paths:
        sync(path)
        name = str(path.relative_to(partial))
        sizes[name] = path.stat().st_size
        if path.suffix != ".distcp":
            checksums[name] = checksum(path.read_bytes())
    content = {"checksum": _BLANK, **manifest, "files": sizes, "file_checksums": checksums}
    text = json.dumps(content, indent=1) + "\n"
    write_text(partial / MANIFEST, text.replace(_BLANK, checksum(text.encode()), 1))
    sync(partial)
    partial.rename(folder)
    sync(folder.parent)


def set_aside(folder: Path, reason: Literal["damaged", "diverged"]) -> Path:
    """Give a checkpoint a name under which it is neither resumed nor pruned, and return that."""
    names = (folder.with_name(f"{reason}_{folder.name}_{number}") for number in count(1))
    try:
        return folder.rename(next(name for name in names if not name.exists()))
    except OSError as error:
        raise WeightsError(
            f"Cannot set the {reason} checkpoint {folder} aside: {error.strerror}. Move it away."
        ) from error


def step_of(folder: Path) -> int:
    return int(folder.name.partition("step_")[2].partition("_")[0])


def checkpoint_folders(run: Path) -> list[Path]:
    """Return the run's checkpoint folders, the newest first."""
    return _folders(run, _FOLDER)


def folders_set_aside(run: Path) -> list[Path]:
    return _folders(run, _SET_ASIDE)


def _folders(run: Path, pattern: re.Pattern[str]) -> list[Path]:
    folders = []
    # A folder that cannot be listed must not pass for an empty one, as it would with `glob`.
    with suppress(DamagedError), reading_checkpoint(run, "checkpoints"):
        folders = [path for path in (run / "checkpoints").iterdir() if pattern.fullmatch(path.name)]
    return sorted(folders, key=step_of, reverse=True)


def newest_checkpoint(run: Path) -> Checkpoint | None:
    """Open a run's newest checkpoint. No earlier one stands in for it if it is damaged."""
    if not (folders := checkpoint_folders(run)):
        return None
    if later := [one for one in folders_set_aside(run) if step_of(one) > step_of(folders[0])]:
        log.warning("Taking %s, as a later checkpoint was set aside: %s", folders[0], later[0])
    return Checkpoint.open(folders[0])


def run_of(saved: Checkpoint) -> Path | None:
    """Return the run's folder, unless the checkpoint has been taken out of it."""
    folder = saved.folder.absolute()
    is_in_place = folder.parent.name == "checkpoints" and _FOLDER.fullmatch(folder.name)
    return folder.parent.parent if is_in_place else None


def is_run(location: str | Path) -> bool:
    path = Path(location).expanduser()
    return is_checkpoint(path) or any(
        (path / name).exists() for name in ("checkpoints", "metrics.jsonl")
    )


def is_checkpoint(path: Path) -> bool:
    """Return whether this is a checkpoint's folder, even one that has lost its manifest."""
    return (path / MANIFEST).exists() or (
        (path / ".metadata").exists() and (path / "tokenizer").exists()
    )


def find_checkpoint(location: str | Path) -> Checkpoint:
    """Open the checkpoint in this folder, or the newest one if it is a run's folder."""
    path = Path(location).expanduser()
    if is_checkpoint(path) or _FOLDER.fullmatch(path.name):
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
