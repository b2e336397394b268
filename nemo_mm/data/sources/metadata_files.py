"""Follow the rules of the `datasets` library for media that a `metadata.jsonl` describes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.remote.paths import AnyPath, as_path
from nemo_mm.data.sources.base import DataShard, RawRecord
from nemo_mm.data.sources.splits import TRAIN, choose_split, is_only_a_split, split_of
from nemo_mm.utils.files import fingerprint

OTHER_SPLITS_LEFT_OUT = "records whose `file_name` lies in another split's folder are left out"


def is_metadata(name: str) -> bool:
    return Path(name).name.lower().startswith("metadata.")


def as_metadata(shard: DataShard, folder: AnyPath, dataset: DatasetConfig, split: str) -> DataShard:
    """Adapt a shard that was found in `folder`, if it is a metadata file."""
    if not is_metadata(shard.name):
        return shard
    if shard.home != folder:
        return replace(shard, dataset=_with_media_in(shard.home, shard.dataset or dataset))
    names = sorted(path.name for path in folder.iterdir() if path.is_dir())
    splits = list(filter(is_only_a_split, names))
    if len(splits) < 2 or TRAIN not in map(split_of, splits):
        return shard
    others = set(splits) - choose_split(splits, split, bool(dataset.split), folder)
    digest = fingerprint([shard.digest, sorted(others)])
    return replace(shard, digest=digest, records=partial(_outside, others, shard))


def _with_media_in(home: AnyPath, dataset: DatasetConfig) -> DatasetConfig:
    """Names start from the metadata file, even if the settings name a folder above it."""

    def unless_above(setting: str | list[str] | None) -> str | list[str] | None:
        above = (parent.resolve() for parent in home.absolute().parents)
        is_above = isinstance(setting, str) and as_path(setting).resolve() in above
        return None if is_above else setting

    return replace(
        dataset,
        image_folder=unless_above(dataset.image_folder),
        video_folder=unless_above(dataset.video_folder),
        audio_folder=unless_above(dataset.audio_folder),
    )


def _outside(folders: set[str], shard: DataShard) -> Iterator[RawRecord]:
    """Yield the records whose file lies in none of the folders."""
    for raw in shard.records():
        name = raw.value.get("file_name") if isinstance(raw.value, dict) else None
        if str(name).replace("\\", "/").removeprefix("./").partition("/")[0] not in folders:
            yield raw._replace(corrections=(*raw.corrections, OTHER_SPLITS_LEFT_OUT))
