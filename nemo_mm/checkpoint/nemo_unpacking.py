"""Unpack a `.nemo` archive into the cache, once. Only plain files are written, and only there."""

import re
import shutil
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from nemo_mm.errors import WeightsError
from nemo_mm.utils.files import atomic_path, file_stamp, locked

CONFIG = "model_config.yaml"
_PER_RANK = re.compile(r"(mp|tp)_rank_\d+")


def unpack_description(archive: Path, cache: Path) -> Path:
    """Unpack the configuration and the tokenizer, and return their folder."""
    folder = _unpack(archive, cache, "description", lambda name: not _is_weights(name))
    if not (folder / CONFIG).is_file():
        raise WeightsError(f"{archive} holds no {CONFIG}, so it is no .nemo archive.")
    return folder


def unpack_weights(archive: Path, cache: Path) -> Path:
    return _unpack(archive, cache, "weights", _is_weights)


def _is_weights(name: PurePosixPath) -> bool:
    return name.parts[0].startswith("model_weights")


def _unpack(
    archive: Path, cache: Path, title: str, wanted: Callable[[PurePosixPath], bool]
) -> Path:
    folder = cache / "nemo" / file_stamp(archive) / title
    done = folder.with_suffix(".done")
    with locked(folder.with_suffix(".lock")):
        try:
            if not done.exists():
                _extract(archive, folder, wanted)
                done.touch()
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise WeightsError(
                f"{archive} is cut short, or is no tar archive ({error})."
            ) from error
        except OSError as error:
            raise WeightsError(f"Cannot unpack {archive} into {folder}: {error}.") from error
    return folder


def _extract(archive: Path, folder: Path, wanted: Callable[[PurePosixPath], bool]) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            name = _checked_name(member, archive)
            if member.isfile() and wanted(name) and (content := tar.extractfile(member)):
                with atomic_path(folder / name) as path, path.open("wb") as file:
                    shutil.copyfileobj(content, file)


def _checked_name(member: tarfile.TarInfo, archive: Path) -> PurePosixPath:
    name = PurePosixPath(member.name)
    is_plain = member.isdir() or (member.isfile() and name.parts)
    if name.is_absolute() or ".." in name.parts or not is_plain:
        raise WeightsError(
            f"{archive} is refused: {member.name!r} is a link, or points outside it."
        )
    layouts = {"zarr": name.name == ".zarray", "per-rank": _PER_RANK.match(str(name))}
    for layout in (layout for layout, is_present in layouts.items() if is_present):
        raise WeightsError(
            f"{archive} has its weights in the {layout} layout, which is not supported. Save it "
            "again with NeMo as `torch_dist`, or convert it to transformers."
        )
    return name
