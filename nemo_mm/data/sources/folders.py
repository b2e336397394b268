"""List the data files of a folder, which may keep them in sub-folders."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.formats.media_fields import kind_of
from nemo_mm.data.remote.paths import AnyPath, RemotePath
from nemo_mm.data.sources.side_files import are_tables_of, without_side_files
from nemo_mm.data.sources.splits import is_only_a_split, names_in, some_of, split_of
from nemo_mm.data.sources.tar_samples import TAR_SUFFIXES, is_tar_name
from nemo_mm.data.sources.walking import refuse_folder, walk
from nemo_mm.errors import DataError

log = logging.getLogger(__name__)

# The `datasets` library writes these beside the data, and they hold no records.
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "state.json")


def data_files(
    folder: AnyPath, suffixes: tuple[str, ...], split: str, dataset: DatasetConfig
) -> list[str]:
    """Return the data files of all splits, as sorted paths relative to the folder.

    Tars often hold the media that other files name, or have been unpacked where they lie. So they
    count only in a folder that has nothing else to read.
    """
    names = _search(folder, suffixes, split)
    if not any(map(is_tar_name, names)):
        return names
    tars = list(filter(is_tar_name, names))
    others = _search(folder, _without_tars(suffixes), split)
    # The tables of img2dataset may have been copied without its other side files.
    has_media_elsewhere = dataset.image_folder or dataset.video_folder or dataset.audio_folder
    if others and (has_media_elsewhere or not are_tables_of(tars, others)):
        log.info("%s: reading %s. To read the tars instead, name *.tar.", folder, some_of(others))
        return others
    return [] if sum(map(bool, map(kind_of, walk(folder)))) > len(tars) else tars


def _without_tars(suffixes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(suffix for suffix in suffixes if suffix not in TAR_SUFFIXES)


def _search(folder: AnyPath, suffixes: tuple[str, ...], split: str) -> list[str]:
    """Search sub-folders only if the folder's own files offer nothing for the split.

    They often hold media and other tools' files.
    """
    own = _own_files(folder, suffixes)
    if names_in(split, own) or not all(map(split_of, own)):
        return own
    nested = [name for name in without_side_files([*walk(folder)]) if _is_data(name, suffixes)]
    if own:
        nested = [name for name in nested if is_only_a_split(name.partition("/")[0])]
    return sorted({*own, *nested}, key=Path)


def _own_files(folder: AnyPath, suffixes: tuple[str, ...]) -> list[str]:
    names = []
    # A closing slash shows `without_side_files` that a name is a folder's.
    visible = [entry for entry in _entries(folder) if not entry.name.startswith(".")]
    listed = without_side_files([one.name + ("/" if one.is_dir() else "") for one in visible])
    for path in sorted(folder / name for name in listed if _is_data(name.rstrip("/"), suffixes)):
        if path.is_dir():  # Spark writes a table as a folder with the name of a file.
            names += [f"{path.name}/{name}" for name in walk(path) if _is_data(name, suffixes)]
        else:
            names.append(path.name)
    return names


def _entries(folder: AnyPath) -> Iterable[os.DirEntry[str] | RemotePath]:
    if isinstance(folder, RemotePath):
        return folder.iterdir()
    try:
        return list(os.scandir(folder))
    except OSError as error:
        refuse_folder(error)


def _is_data(name: str, suffixes: tuple[str, ...]) -> bool:
    base = name.rpartition("/")[2].lower()
    return base.removesuffix(".gz").endswith(suffixes) and base not in _DESCRIPTIONS


def subset_folder(folder: AnyPath, dataset: DatasetConfig, suffixes: tuple[str, ...]) -> AnyPath:
    """Return the sub-folder that `subset` names, as in a copy of a repository on the hub."""
    if not dataset.subset:
        return folder
    if _own_files(folder, _without_tars(suffixes)):
        log.warning("%s holds data files itself, so its `subset` has no effect.", folder)
        return folder
    for parent in (folder, folder / "data"):
        if (parent / dataset.subset).is_dir():
            return parent / dataset.subset
    if found := sorted(path.name for path in folder.glob("[!.]*") if path.is_dir()):
        raise DataError(
            f"The dataset {folder} has no sub-folder for the subset {dataset.subset!r}. Leave "
            f"`subset` out, or choose from {some_of(found)}."
        )
    return folder
