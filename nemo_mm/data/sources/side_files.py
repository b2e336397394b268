"""Tell the files that tools write beside shards from those that hold records."""

import json
import re
from collections.abc import Collection

from nemo_mm.data.remote.paths import as_path
from nemo_mm.data.sources.tar_samples import is_tar_name

_STATS = "_stats.json"
_DESCRIBES_SHARDS = re.compile(
    r"(_?info|sizes|stats|shardlist|index|wids[-_\w]*)\.json|.*\.tar\.(idx|json)|nshards\.txt"
)


def without_side_files(names: Collection[str]) -> list[str]:
    """Drop img2dataset's `00000.parquet` and `00000_stats.json`, and indexes of tars.

    `names` are paths with slashes, or addresses. The Parquet file counts as a side file only
    beside a tar or a folder of its name, since img2dataset can also put the images into it.
    """
    tars = {name.removesuffix(".tar") for name in names if is_tar_name(name)}
    holders = tars | {name.rpartition("/")[0] for name in names}
    listed = set(names)

    def is_side_file(name: str) -> bool:
        if name.endswith(_STATS):
            stem = name.removesuffix(_STATS)
            return stem in tars or (_is_numbered(stem) and f"{stem}.parquet" in listed)
        if (stem := name.removesuffix(".parquet")) != name:
            return stem in holders and stem + _STATS in listed
        return bool(tars and _DESCRIBES_SHARDS.fullmatch(name.rpartition("/")[2]))

    return [name for name in names if not is_side_file(name)]


def are_tables_of(tars: Collection[str], names: Collection[str]) -> bool:
    """Return whether each name is to one of the tars what `00000.parquet` is to `00000.tar`."""
    stems = {stem for tar in tars if _is_numbered(stem := tar.removesuffix(".tar"))}
    return all(name.removesuffix(".parquet") in stems for name in names)


def downloaded_count(shard: str) -> int | None:
    """Return how many samples img2dataset wrote into a shard, if its statistics lie beside it."""
    if not _is_numbered(stem := shard.removesuffix(".tar").removesuffix(".parquet")):
        return None
    file = as_path(stem + _STATS)
    try:
        # Its `count` includes the downloads that failed.
        return int(json.loads(file.read_bytes())["successes"]) if file.is_file() else None
    except (ValueError, TypeError, LookupError):
        return None


def _is_numbered(stem: str) -> bool:
    return stem.rpartition("/")[2].isdecimal()
