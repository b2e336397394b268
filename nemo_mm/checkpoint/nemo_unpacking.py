"""Unpack a `.nemo` archive into the cache, once. Only plain files are written, and only there."""

import gzip
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from nemo_mm.errors import WeightsError
from nemo_mm.utils.checked_folders import checked_folder
from nemo_mm.utils.files import check_stamp, file_stamp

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
    stamp = file_stamp(archive)

    def fill(folder: Path) -> None:
        try:
            _extract(archive, folder, wanted)
        except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise WeightsError(
                f"{archive} is cut short, or is no tar archive ({error})."
            ) from error
        check_stamp(archive, stamp)

    try:
        archive.open("rb").close()  # so that any later failure is the cache's
    except OSError as error:
        raise WeightsError(f"Cannot read {archive}: {error.strerror}.") from error
    return checked_folder(cache / "nemo" / stamp / title, fill)


def _extract(archive: Path, folder: Path, wanted: Callable[[PurePosixPath], bool]) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            name = _checked_name(member, archive)
            if member.isfile() and wanted(name) and (content := tar.extractfile(member)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("wb") as file:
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
